"""What every conversion needs: the chosen experts, the base model's prompts as trained, and a new folder."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, GenerationConfig

from router_core.backbone.architecture import read_architecture
from router_core.backbone.prompts import Prompter
from router_core.backbone.resolve import hub_revision
from router_core.bundle.folder import Bundle
from router_core.bundle.identity import base_config
from router_core.bundle.manifest import BASE, Expert
from router_core.errors import InputError, suggest
from router_core.output_files import writing_to

logger = logging.getLogger(__name__)

_FILES = ["*.json", "*.model", "merges.txt", "model*.safetensors"]


def chosen_experts(bundle: Bundle, label: str | None) -> list[Expert]:
    experts = bundle.manifest.experts
    if label is None:
        return experts
    if (found := bundle.manifest.resolve(label)) in (None, BASE):
        raise InputError(f"There is no expert {label!r}. {suggest(label, [own.name for own in experts])}")
    return [own for own in experts if own.id == found]


def base_prompter(bundle: Bundle, model: str | None) -> Prompter:
    """Its config is that of the unquantised model, on the CPU."""
    manifest = bundle.manifest
    config = base_config(manifest, model, "cpu", manifest.base.dtype)
    if method := (architecture := read_architecture(config)).quantized_with:
        raise InputError(f"{config.model} is quantised ({method}), so its weights cannot be converted.")
    if config.quantization != "none":
        logger.warning(
            "The experts were trained on the model in 4 bits, and now get its original weights. So some "
            "answers change. `evaluate --quantization none` gives their score."
        )
    return Prompter(
        config.model_copy(update={"quantization": "none"}), architecture, manifest.prompting.template
    )


def copy_base(prompter: Prompter, folder: Path, with_weights: bool) -> None:
    """With the chat template and the end tokens of training, and greedy decoding. Weights are linked."""
    config, revision = prompter.config, hub_revision(prompter.config)
    source = Path(
        snapshot_download(config.model, revision=revision, allow_patterns=_FILES)
        if revision
        else config.model
    )
    for path in (path for pattern in _FILES for path in source.glob(pattern)):
        if ".safetensors" not in path.name:
            shutil.copyfile(path, folder / path.name)
        elif with_weights:
            (folder / path.name).symlink_to(path.resolve())
    (folder / "chat_template.json").unlink(missing_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(config.model, revision=revision)
    tokenizer.chat_template = prompter.chats.as_trained()
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(prompter.end_of_turn)
    tokenizer.save_pretrained(folder)
    ends = {"eos_token_id": prompter.stops, "pad_token_id": tokenizer.pad_token_id}
    GenerationConfig(max_new_tokens=prompter.max_answer_tokens, **ends).save_pretrained(folder)


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Yield an empty folder, which becomes `out` if the block succeeds."""
    with writing_to(out, kept=None):
        if os.path.lexists(out) and (not out.is_dir() or any(out.iterdir())):
            raise InputError(f"{out} exists already. Remove it, or choose another --out.")
        (place := out.resolve()).parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=f".{place.name}-", dir=place.parent) as scratch:
            (draft := Path(scratch) / place.name).mkdir()
            if place.exists():
                shutil.copymode(place, draft)
            yield draft
            draft.rename(place)  # which fails if that has any file by now
