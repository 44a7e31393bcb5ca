"""Import an existing PEFT adapter, and convert it to the one form that every engine can serve.

That form has a single rank, the LoRA scale folded into the weights, and the same modules in every adapted
block that has them.
"""

import json
import re
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Self

import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig
from peft.utils.other import get_pattern_key
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional as F

from router_core.backbone.architecture import Architecture
from router_core.errors import InputError, Unavailable
from router_core.experts.adapters import targeting
from router_core.experts.files import ADAPTER_CONFIG, ADAPTER_FILES, ADAPTER_WEIGHTS, adapter_digest

_UNSUPPORTED_OPTIONS = (
    "use_dora",
    "use_qalora",
    "alora_invocation_tokens",
    "layer_replication",
    "arrow_config",
)
# PiSSA and similar initialisations also change the base model's weights.
_SUPPORTED_INITS = (True, False, "gaussian", "eva", "orthogonal")
_TEXT_BLOCKS = ("model.language_model.layers", "language_model.model.layers", "model.layers")
_UNSEEN = re.compile(r"\.(vision_tower|vision_model|visual|audio_tower)\..*\.lora_[AB]\.")  # by any text


@dataclass(frozen=True)
class ImportedLora:
    architecture: Architecture
    pairs: dict[tuple[int, str], tuple[Tensor, Tensor]]
    """Maps (block, module name) to the LoRA matrices: A, and B multiplied by the scale."""
    base_model: str | None
    digest: str

    @property
    def rank(self) -> int:
        return max(len(down) for down, _ in self.pairs.values())

    @property
    def layers(self) -> list[int]:
        return sorted({layer for layer, _ in self.pairs})

    @classmethod
    def read(cls, place: str, architecture: Architecture) -> Self:
        """Read from a folder or a Hub id. Rejects anything but a plain LoRA on this model's projections."""
        folder = _folder(place)
        try:
            config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
            _check_kind(config)
            pairs = _pairs(load_file(folder / ADAPTER_WEIGHTS), config, architecture)
        except InputError as error:
            raise InputError(f"The adapter {place!r} {error}") from None
        except FileNotFoundError:
            raise InputError(
                f"{place!r} is not a PEFT adapter: it needs {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}."
            ) from None
        except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
            raise InputError(f"The adapter {place!r} is damaged ({error!r}).") from None
        return cls(architecture, pairs, config.get("base_model_name_or_path"), adapter_digest(folder))

    def save(self, out: Path, base_model: str) -> None:
        modules, weights, rank = sorted({module for _, module in self.pairs}), {}, self.rank
        for layer, module in product(self.layers, modules):
            if not (size := self.architecture.linears[layer].get(module)):
                continue
            down, up = self.pairs.get((layer, module)) or (torch.zeros(0, size[0]), torch.zeros(size[1], 0))
            name = f"base_model.model.{self.architecture.blocks}.{layer}.{module}"
            weights[f"{name}.lora_A.weight"] = F.pad(down, (0, 0, 0, rank - len(down)))
            weights[f"{name}.lora_B.weight"] = F.pad(up, (0, rank - len(down)))
        save_file(weights, out / ADAPTER_WEIGHTS, metadata={"format": "pt"})
        LoraConfig(
            task_type="CAUSAL_LM",
            base_model_name_or_path=base_model,
            r=rank,
            lora_alpha=rank,
            **targeting(self.architecture, modules, self.layers),
        ).save_pretrained(str(out))


def _folder(place: str) -> Path:
    if Path(place).is_dir():
        return Path(place)
    try:
        return Path(snapshot_download(place, allow_patterns=list(ADAPTER_FILES)))
    except (OSError, ValueError) as error:
        raise Unavailable(
            f"The adapter {place!r} is not a local folder, and the download from the Hugging Face Hub failed "
            f"({type(error).__name__}). Check the name, the network and HF_TOKEN."
        ) from None


def _check_kind(config: dict[str, Any]) -> None:
    if config.get("peft_type") != "LORA":
        raise InputError(f"is of the kind {config.get('peft_type')}, and only LoRA can be served.")
    unsupported = [name for name in _UNSUPPORTED_OPTIONS if config.get(name)]
    if unsupported or config.get("init_lora_weights", True) not in _SUPPORTED_INITS:
        raise InputError(
            f"is not a plain LoRA: it sets {unsupported[0] if unsupported else 'init_lora_weights'}."
        )


def _pairs(
    weights: dict[str, Tensor], config: dict[str, Any], architecture: Architecture
) -> dict[tuple[int, str], tuple[Tensor, Tensor]]:
    # A multimodal model's blocks had another path before transformers 4.52, and have a third without vision.
    others = _TEXT_BLOCKS if architecture.blocks == _TEXT_BLOCKS[0] else ()
    blocks = "|".join(map(re.escape, (architecture.blocks, *others)))
    pattern = re.compile(rf"base_model\.model\.((?:{blocks})\.(\d+)\.(.+))\.lora_[AB]\.weight")
    alphas, pairs = config.get("alpha_pattern") or {}, {}
    adaptable = {path for linears in architecture.linears for path in linears}
    for key in weights:
        if _UNSEEN.search(key):
            continue
        if not (found := pattern.fullmatch(key)) or found[3] not in adaptable:
            names = ", ".join(sorted({path.rpartition(".")[2] for path in adaptable}))
            raise InputError(f"has {key}, but only LoRA weights on {names} can be served.")
        name, layer, module = found.groups()
        down, up = (weights[f"base_model.model.{name}.lora_{side}.weight"].float() for side in "AB")
        size = architecture.linears[int(layer)].get(module) if int(layer) < architecture.depth else None
        if size != (down.shape[1], len(up)) or len(down) != up.shape[1]:
            raise InputError(f"was made for another model: its {name} does not fit this one.")
        alpha: Any = alphas.get(get_pattern_key(list(alphas), name), config["lora_alpha"])
        pairs[int(layer), module] = down, up * alpha / len(down) ** (0.5 if config.get("use_rslora") else 1)
    if not pairs:
        raise InputError("has no weights.")
    return pairs
