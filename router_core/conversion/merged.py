"""Write a plain transformers model, whose weights have one expert added to them."""

import logging
from pathlib import Path

from peft import PeftModel

from router_core.backbone.model import load_backbone
from router_core.bundle.folder import Bundle
from router_core.conversion.base import base_prompter, chosen_experts, copy_base, new_folder
from router_core.errors import InputError

logger = logging.getLogger(__name__)


def write_merged(bundle: Bundle, out: Path, label: str | None, model: str | None) -> None:
    """In the dtype of training. The whole model is in main memory."""
    expert, *others = chosen_experts(bundle, label)
    if others:
        names = ", ".join(own.name for own in (expert, *others))
        raise InputError(f"A merged model has one expert. Choose it with --expert: {names}.")
    with new_folder(out) as folder:
        prompter = base_prompter(bundle, model)
        base = load_backbone(prompter.config, prompter.template).model
        merged = PeftModel.from_pretrained(base, bundle.adapter_folders()[expert.id], torch_device="cpu")
        merged = merged.merge_and_unload()
        bundle.check()  # PEFT has read the files by itself
        copy_base(prompter, folder, with_weights=False)
        merged.generation_config = type(merged.generation_config).from_pretrained(folder)
        merged.save_pretrained(folder)
    logger.info("Wrote the model with the expert %s to %s.", expert.name, out)
