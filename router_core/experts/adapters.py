"""Attach a LoRA adapter to the shared backbone, and always remove it afterwards."""

import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftModel, get_peft_model
from torch.nn import Dropout

from router_core.backbone.architecture import Architecture
from router_core.backbone.blocks import is_llama_like
from router_core.backbone.model import Backbone, check_end_token
from router_core.backbone.resolve import hub_revision
from router_core.errors import InputError
from router_core.experts.config import LoraSettings


def targeting(architecture: Architecture, paths: Iterable[str], layers: Iterable[int]) -> dict[str, Any]:
    """The `LoraConfig` arguments that select the modules with these paths within their blocks."""
    blocks, short = architecture.blocks, is_llama_like(architecture.linears)
    return {
        # In a mixture of experts, PEFT would take a bare `up_proj` for the routed experts' weights.
        "target_modules": sorted({path.rpartition(".")[2] if short else path for path in paths}),
        "layers_to_transform": list(layers),
        "exclude_modules": rf"(?!{re.escape(blocks)}\.).*",  # a vision tower's blocks have the same names
    }


@contextmanager
def new_adapter(backbone: Backbone, settings: LoraSettings, first_block: int) -> Iterator[PeftModel]:
    """A trainable adapter on the blocks from `first_block` up."""
    architecture, quantizer = backbone.architecture, getattr(backbone.model, "hf_quantizer", None)
    if quantizer and architecture.quantized_with != "mxfp4" and not quantizer.is_trainable:
        raise InputError(
            f"transformers cannot train through the {architecture.quantized_with} weights of "
            f"{backbone.config.model!r}. Use the unquantised model, with backbone.quantization=nf4 if needed."
        )
    check_end_token(backbone)
    paths = (path for own in architecture.targets[first_block:] for path in own)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        **targeting(architecture, paths, range(first_block, architecture.depth)),
    )
    with _removing(
        backbone, get_peft_model(backbone.model, config, revision=hub_revision(backbone.config))
    ) as model:
        yield model


@contextmanager
def branch_of(backbone: Backbone, trunk: Path, first_block: int) -> Iterator[PeftModel]:
    """The adapter in the folder `trunk`, trainable from `first_block` up."""
    with _loaded(backbone, trunk, is_trainable=True) as model:
        frozen = backbone.blocks[:first_block].requires_grad_(False)
        for name, module in frozen.named_modules():
            if "lora_dropout" in name and isinstance(module, Dropout):
                module.p = 0.0  # a branch must learn from the states that it will get when it is served
        yield model


def saved_adapter(backbone: Backbone, folder: Path) -> AbstractContextManager[PeftModel]:
    """The adapter in a PEFT folder, for inference."""
    return _loaded(backbone, folder, is_trainable=False)


def _loaded(backbone: Backbone, folder: Path, is_trainable: bool) -> AbstractContextManager[PeftModel]:
    """By default PEFT reads the file onto GPU 0, wherever the model is."""
    model = PeftModel.from_pretrained(backbone.model, folder, is_trainable=is_trainable, torch_device="cpu")
    return _removing(backbone, model)


def save_adapter(adapter: PeftModel, folder: Path) -> None:
    config: Any = adapter.active_peft_config
    if isinstance(config.target_modules, set):  # its order differs between processes, and so would the file
        config.target_modules = sorted(config.target_modules)
    adapter.save_pretrained(str(folder), save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank model card


@contextmanager
def _removing(backbone: Backbone, model: Any) -> Iterator[PeftModel]:
    try:
        yield model
    finally:
        model.unload()
        backbone.model.eval()
