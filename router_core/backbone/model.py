"""The frozen base model."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from safetensors import SafetensorError

from router_core.backbone.architecture import Architecture, read_architecture
from router_core.backbone.attention import using_attention
from router_core.backbone.config import BackboneConfig
from router_core.backbone.gpus import placement
from router_core.backbone.packing import Packing, packing_fault
from router_core.backbone.prompts import Prompter
from router_core.backbone.quantization import check_quantization, keep_trainable, loading_options
from router_core.backbone.resolve import hub_revision
from router_core.backbone.template import Template
from router_core.errors import InputError, Unavailable
from router_core.memory import release_memory

logger = logging.getLogger(__name__)

_PROBE = "Rivers carry sand to the sea, where 12 ships wait for calm weather."
_SAME_ROW = 0.1  # the distance between two output rows, as a share of a typical row's length
_ROWS_PER_PART = 2**13


@dataclass(frozen=True)
class Backbone:
    config: BackboneConfig
    architecture: Architecture
    prompter: Prompter
    model: Any
    packs: bool = True
    """False on the unpacked path, where batches are padded and run through the model's own attention."""

    @property
    def blocks(self) -> torch.nn.ModuleList:
        return self.model.get_submodule(self.architecture.blocks)

    def pack(self, sequences: Sequence[list[int]]) -> Packing:
        causal, device = self.architecture.causal, self.model.device
        if causal and self.packs:
            return Packing.tree(sequences, device)
        # Padding is masked, so any token will do.
        return Packing.padded(
            sequences, self.prompter.tokenizer.pad_token_id or 0, device, causal, not self.packs
        )

    def packed(self) -> AbstractContextManager[None]:
        """Inside this context the model takes the batches of `pack`. Outside it, the model is unmodified."""
        return using_attention(self.model) if self.packs else nullcontext()


_shared: dict[BackboneConfig, Backbone] = {}


def shared_backbone(config: BackboneConfig) -> Backbone:
    """Load the model once and keep it, so that consecutive stages in a process share it."""
    if _shared and config not in _shared:
        release_backbone()
    if not _shared:
        _shared[config] = load_backbone(config)
    return _shared[config]


def release_backbone() -> None:
    """Free the kept model's memory, to make room for another process or another copy."""
    _shared.clear()
    release_memory()


def load_backbone(
    config: BackboneConfig, template: Template | None = None, blocks: int | None = None
) -> Backbone:
    """Load the model. `config` must have been through `resolve_model`.

    With `blocks`, only that many are loaded. Such a model gives their states, but cannot generate.
    """
    architecture = read_architecture(config)
    check_quantization(config, architecture)
    loader = architecture.loader if blocks is None else _lower_part(architecture, blocks)
    try:
        model, report = loader.from_pretrained(
            config.model,
            revision=hub_revision(config),
            dtype=config.dtype,
            trust_remote_code=False,
            use_kernels=False,  # on a GPU, transformers would download code to replace some layers
            output_loading_info=True,
            **placement(config, 1.0 if blocks is None else blocks / architecture.depth),
            **loading_options(config, architecture),
        )
    except ImportError as error:  # its message names the package
        raise InputError(f"Cannot load {config.model!r}: {' '.join(str(error).split())}") from None
    except (OSError, SafetensorError) as error:
        raise Unavailable(f"Cannot load the weights of {config.model!r}: {error}") from None
    # transformers initialises missing weights randomly. That is harmless only for an encoder's pooler, which
    # is never run.
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
        raise InputError(f"The checkpoint of {config.model!r} lacks weights, such as {missing[0]}.")
    keep_trainable(model)
    if model.dtype == torch.float16:
        logger.warning(
            "%s runs in float16, as its quantisation requires. Its states may overflow.", config.model
        )
    if model.device.type == "cuda":
        # torch prefers cuDNN on an H100, which plans anew for each shape, and ours change with every step.
        torch.backends.cuda.enable_cudnn_sdp(False)
    prompter = Prompter(config, architecture, template)
    if architecture.causal:
        if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
            model.set_attn_implementation("eager")  # the fused kernel does not support soft-capping
        # transformers passes a slice of the states, which a CPU multiplies up to 400 times more slowly.
        model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    return with_checked_path(Backbone(config, architecture, prompter, model.eval().requires_grad_(False)))


def with_checked_path(backbone: Backbone) -> Backbone:
    """Take the packed path only if it passes the self-check, and say which path runs."""
    if not backbone.blocks:
        return backbone
    unpacked, fault = replace(backbone, packs=False), backbone.architecture.obstacle
    if fault is None:
        ids = backbone.prompter.tokenizer.encode(_PROBE)[:16]
        batches = (side.pack([ids, ids[:3] + ids[:6:-1]]) for side in (backbone, unpacked))
        fault = packing_fault(backbone.model, backbone.blocks, backbone.architecture.windowed, *batches)
    if fault:
        logger.info("%s runs on the slower, unpacked path, because %s.", backbone.config.model, fault)
        return unpacked
    logger.info("%s runs on the packed path.", backbone.config.model)
    return backbone


def _lower_part(architecture: Architecture, blocks: int) -> Any:
    """The model's class, without the later blocks. The config stays whole, as a block may depend on it."""
    whole: Any = architecture.loader

    def build(model: Any, settings: Any) -> None:
        whole.__init__(model, settings)
        del model.get_submodule(architecture.blocks)[blocks:]
        if not model.all_tied_weights_keys:
            model.set_output_embeddings(torch.nn.Identity())

    # transformers finds a model's abilities and its checkpoint's key names by the class's name and module.
    members = {"__init__": build, "__module__": whole.__module__, "_keys_to_ignore_on_load_unexpected": ["."]}
    return type(whole.__name__, (whole,), members)


@torch.no_grad()
def check_end_token(backbone: Backbone) -> None:
    """Tokens that training never saw all end up with the same output row.

    LoRA does not change those rows, so no adapter can make the model prefer one of them to the others.
    """
    prompter = backbone.prompter
    rows, end = backbone.model.get_output_embeddings().weight, prompter.end_of_turn
    parts = rows.split(_ROWS_PER_PART)
    distances = torch.cat([(part.float() - rows[end].float()).norm(dim=1) for part in parts])
    distances[[token for token in prompter.stops if token < len(rows)]] = torch.inf
    length = torch.cat([part.float().norm(dim=1) for part in parts]).median()
    if twins := int((distances <= _SAME_ROW * length).sum()):
        raise InputError(
            f"{backbone.config.model} has never learned {prompter.tokenizer.convert_ids_to_tokens(end)}, "
            f"which ends a reply in its chat template: it cannot tell it from {twins} other tokens. An "
            "expert's replies would not end. Use the model's instruction-tuned version."
        )
