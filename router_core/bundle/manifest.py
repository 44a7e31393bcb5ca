"""`bundle.json`, which describes a bundle, and the names of the files beside it."""

import json
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from router_core.backbone.config import Quantization
from router_core.data.follow_ups import DEFAULT_TURNS
from router_core.errors import InputError
from router_core.experts.files import ADAPTER_FILES
from router_core.pooling.config import BUILT_IN_REPRESENTATIONS
from router_core.settings import Settings

FORMAT_VERSION = 5  # what this release writes. It reads all earlier ones too
MANIFEST, HEAD = "bundle.json", "head.safetensors"
GATES, REFERENCE = "gates.safetensors", "reference.safetensors"
PROJECTION, NGRAMS, FINDER = "encoder.safetensors", "ngrams.safetensors", "finder.safetensors"
LEDGER, PROFILE, CONFIDENCE = "ledger.json", "profile.json", "confidence.json"
AUTO, BASE = "auto", "base"


class PinnedModel(Settings):
    model: str
    revision: str
    fingerprint: str
    """A hash of the weights and the vocabulary, which identifies a copy under another name."""
    dtype: Literal["float32", "bfloat16"]
    """The dtype that was used in training."""
    quantization: Quantization = "none"
    """With `dtype`, how the states that the router learned from were computed."""


class Prompting(Settings):
    template: str | dict[str, str]
    span: Literal["user", "all"]
    max_tokens: PositiveInt
    max_answer_tokens: PositiveInt
    chat_format: Literal["model", "plain"] = "plain"
    thinking: bool = False


class Routing(Settings):
    representation: str
    """Always a built-in name, never a reference: loading a bundle must not run code that it names."""
    layer: NonNegativeInt | None
    encoder: PinnedModel | None
    head: Literal["neighbors"]
    clusters: list[str] = Field(min_length=1)
    """The id of each cluster's expert. Merged clusters have the same id, and an id may be `dropped`."""
    fallback: str
    """An expert's id, or `base`."""
    added: list[str] = Field(default_factory=list)
    """The ids of the experts that were added later, in the order of their gates."""
    turns: PositiveInt = DEFAULT_TURNS
    """The most turns of the user that a route depends on."""
    trained_on_chats: bool = False
    """Whether the head was fitted on conversations, and not only on single questions."""
    dropped: list[str] = Field(default_factory=list)
    """The ids, names and aliases of the experts that were dropped. They all lead to the fallback."""


class Expert(Settings):
    id: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]*$")
    name: str = Field(min_length=1)
    rank: PositiveInt
    layers: list[NonNegativeInt] = Field(min_length=1)
    examples: list[str] = Field(default_factory=list)
    aliases: list[str] = Field(default_factory=list)
    """Its earlier names, and the ids and names of the experts that were merged into it."""

    @property
    def labels(self) -> list[str]:
        """Everything that it can be called."""
        return list(dict.fromkeys([self.id, self.name, *self.aliases]))


class Trunk(Settings):
    """The adapter that a prompt runs with until it is routed."""

    expert: str
    """The id of the expert that holds the trunk's weights."""
    first_branch_block: NonNegativeInt
    """The lowest block that an added expert trains."""
    shared_by: list[str] = Field(default_factory=list)
    """The experts that equal the trunk up to the routing layer. Any other needs a second prefill."""


class Manifest(Settings):
    format_version: int
    base: PinnedModel
    prompting: Prompting
    routing: Routing
    trunk: Trunk | None = None
    experts: list[Expert] = Field(min_length=1)
    files: dict[str, str]
    """The SHA-256 of every other file."""

    def file_names(self) -> list[str]:
        weights = pooler_file(self.routing.representation)  # for the encoder, this is PROJECTION
        names = (
            [HEAD, weights] if weights in self.files or self.routing.representation == "funnel" else [HEAD]
        )
        names += [GATES] * bool(self.routing.added)
        names += [
            name for name in (REFERENCE, NGRAMS, FINDER, LEDGER, PROFILE, CONFIDENCE) if name in self.files
        ]
        return names + [f"experts/{expert.id}/{name}" for expert in self.experts for name in ADAPTER_FILES]

    def resolve(self, label: str) -> str | None:
        """The id of the expert that answers to this id, name or alias, or `base`. None if there is none.

        A dropped expert's labels give the fallback. They are in `routing.dropped`.
        """
        if label in self.routing.dropped:
            return self.routing.fallback
        found = (expert.id for expert in self.experts if label in expert.labels)
        return next(found, BASE if label == BASE else None)

    @property
    def labels(self) -> list[str]:
        """Every id, name and alias that is in use or reserved."""
        return [AUTO, BASE, *self.routing.dropped, *(label for e in self.experts for label in e.labels)]

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        labels = self.labels
        if repeated := [label for label in labels if labels.count(label) > 1]:
            raise ValueError(f"the id or name {repeated[0]!r} is reserved, or used twice")
        known = {BASE, *(expert.id for expert in self.experts)}
        routed = {*self.routing.clusters, *self.routing.added} - {*self.routing.dropped}
        if unknown := {*routed, self.routing.fallback} - known:
            raise ValueError(f"routing names the expert {min(unknown)!r}, which experts lacks")
        if self.trunk and (unknown := {self.trunk.expert, *self.trunk.shared_by} - (known - {BASE})):
            raise ValueError(f"trunk names the expert {min(unknown)!r}, which experts lacks")
        if self.routing.representation not in BUILT_IN_REPRESENTATIONS:
            raise ValueError(f"this release has no pooler {self.routing.representation!r}")
        if (self.routing.representation == "encoder") != (self.routing.layer is None) or (
            self.routing.layer is None and self.routing.encoder is None
        ):
            raise ValueError("routing needs either a layer or an encoder")
        return self


def pooler_file(representation: str) -> str:
    """The file that holds a pooler's weights, if it has any."""
    return f"{representation}.safetensors"


def read_manifest(folder: Path) -> Manifest:
    try:
        values = json.loads((folder / MANIFEST).read_bytes())
        version = int(values["format_version"])
        if version <= FORMAT_VERSION:
            return Manifest.parse(values)
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"There is no bundle at {folder}: it has no {MANIFEST}.") from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"The bundle {str(folder)!r} is damaged: {MANIFEST} cannot be read ({error})."
        ) from None
    raise InputError(
        f"The bundle {str(folder)!r} has format version {version}, but this release reads only up to "
        f"{FORMAT_VERSION}. Upgrade funnel-router."
    )
