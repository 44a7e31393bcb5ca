"""Make sure that a bundle runs on the weights that it was trained on."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from transformers import AutoTokenizer

from router_core.backbone.architecture import read_architecture
from router_core.backbone.config import BackboneConfig, ModelConfig
from router_core.backbone.resolve import Config, hub_revision, resolve_model
from router_core.bundle.local_models import model_location
from router_core.bundle.manifest import Manifest, PinnedModel
from router_core.errors import InputError
from router_core.pooling.config import EncoderConfig


def pin(config: ModelConfig) -> PinnedModel:
    """Record a model that a study has resolved."""
    if resolve_model(config).revision != config.revision:
        raise InputError(
            f"{config.model!r} has changed since the study ran. Restore it, or run the study again."
        )
    return PinnedModel.parse(
        config.model_dump(include={"model", "revision", "dtype", "quantization"})
        | {"fingerprint": _fingerprint(config)}
    )


def base_config(manifest: Manifest, model: str | None, device: str, dtype: str) -> BackboneConfig:
    """The bundle's base model, or `model` if that is a copy of it."""
    settings = manifest.prompting.model_dump(exclude={"template"}) | {"device": device, "dtype": dtype}
    settings["quantization"] = manifest.base.quantization
    config = _checked(BackboneConfig, manifest.base, model, settings)
    deepest = max(manifest.routing.layer or 0, *(max(expert.layers) for expert in manifest.experts))
    if deepest >= read_architecture(config).depth:
        raise InputError(f"The bundle is damaged: it names block {deepest}, which {config.model!r} lacks.")
    return config


def encoder_config(pinned: PinnedModel, device: str, dtype: str) -> EncoderConfig:
    return _checked(EncoderConfig, pinned, None, {"device": device, "dtype": dtype})


def _checked(kind: type[Config], pinned: PinnedModel, model: str | None, settings: dict[str, Any]) -> Config:
    own = model in (None, pinned.model)
    location = model_location(model or pinned.model, is_base=kind is BackboneConfig)
    place = {"model": location, "revision": pinned.revision} if own else {"model": location}
    config = resolve_model(kind.parse(place | settings))
    if config.revision != pinned.revision and _fingerprint(config) != pinned.fingerprint:
        raise InputError(
            f"The bundle was trained on {pinned.model!r} at revision {pinned.revision[:19]}, but "
            f"{config.model!r} now has other weights or another vocabulary. Name a copy of that model."
        )
    return config


def _fingerprint(config: ModelConfig) -> str:
    """Hashes the vocabulary and the first row of every weight, rounded so that a bfloat16 copy matches."""
    revision = hub_revision(config)
    folder = (
        snapshot_download(config.model, revision=revision, allow_patterns="model*.safetensors")
        if revision
        else config.model
    )
    rows = {}
    try:
        for path in Path(folder).glob("model*.safetensors"):
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    tensor = file.get_slice(name)
                    if tensor.get_shape():
                        rows[name] = tensor[:1].flatten()[:1024].to(torch.bfloat16).float().tolist()
        vocabulary = AutoTokenizer.from_pretrained(config.model, revision=revision).get_vocab()
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"Cannot read {config.model!r}: {str(error).splitlines()[0]}") from None
    # Without safetensors files a copy cannot be recognised, so only this exact revision matches.
    return hashlib.sha256(
        json.dumps([rows or config.revision, vocabulary], sort_keys=True).encode()
    ).hexdigest()
