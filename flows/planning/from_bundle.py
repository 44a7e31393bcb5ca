"""The bundle that a run builds on, and the settings that it decides."""

import logging

from prefect.runtime import deployment

from flows.config import StudyConfig
from router_core.backbone.architecture import read_architecture
from router_core.backbone.prompts import Prompter
from router_core.bundle.folder import Bundle
from router_core.bundle.hub import locate_source
from router_core.bundle.identity import base_config, encoder_config
from router_core.errors import InputError

logger = logging.getLogger(__name__)


def open_source(place: str, out: str) -> Bundle:
    return Bundle.open(locate_source(place, out, unattended=deployment.id is not None))


def with_bundle_settings(config: StudyConfig, bundle: Bundle) -> StudyConfig:
    """The bundle decides which model reads the prompts, how they are rendered, and at which layer.

    Its router reads no answer, so that limit may grow with the data, unless answers are meant to be cut.
    """
    manifest, routing, wanted = bundle.manifest, bundle.manifest.routing, config.backbone
    pinned = base_config(manifest, wanted.model, wanted.device, wanted.dtype)
    backbone = pinned.model_copy(update=wanted.model_dump(include=set(wanted.operational)))
    if wanted.max_answer_tokens or wanted.max_cut_rows < 1:
        backbone = backbone.model_copy(update={"max_answer_tokens": wanted.max_answer_tokens})
    given = {
        key
        for key in wanted.model_fields_set - {"dtype", "revision", "chat_format"}
        if config.given(f"backbone.{key}")
    }
    if fixed := sorted(key for key in given if getattr(wanted, key) != getattr(backbone, key)):
        logger.warning("The bundle decides backbone.%s, so your value is ignored.", ", backbone.".join(fixed))
    if Prompter(backbone, read_architecture(backbone)).template != manifest.prompting.template:
        raise InputError(f"{wanted.model!r} has another chat template than the bundle. Name an exact copy.")
    turns = config.routing.turns or (routing.turns if backbone.span == "user" else 1)
    decided = {
        "backbone": backbone,
        "layers": [routing.layer or 0],
        "routing.turns": turns,
        "representations": ["encoder" if routing.encoder else "average"],
        "experts.regimes": ["all_layers"],
        "experts.representations": None,
    }
    if routing.encoder:
        decided["encoder"] = encoder_config(routing.encoder, config.encoder.device, config.encoder.dtype)
    return config.changed(decided)
