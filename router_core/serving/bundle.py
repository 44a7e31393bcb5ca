"""The bundle: one relocatable folder of safetensors and JSON, described by `bundle.json`."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from router_core.errors import InputError, suggest
from router_core.pooling.config import Representation
from router_core.serving.job import Route
from router_core.settings import Settings

FORMAT_VERSION = 1
MANIFEST, HEAD, FUNNEL = "bundle.json", "head.safetensors", "funnel.safetensors"
GATES, REFERENCE = "gates.safetensors", "reference.safetensors"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
AUTO, BASE = "auto", "base"


class PinnedModel(Settings):
    model: str
    revision: str
    fingerprint: str
    """Of the weights and the vocabulary; it recognises a copy under another name."""
    dtype: Literal["float32", "bfloat16"]
    """In training."""


class Prompting(Settings):
    template: str | dict[str, str]
    span: Literal["user", "all"]
    max_tokens: PositiveInt
    max_answer_tokens: PositiveInt


class Routing(Settings):
    representation: Representation
    layer: NonNegativeInt | None
    encoder: PinnedModel | None
    head: Literal["neighbors"]
    clusters: list[str] = Field(min_length=1)
    """The id of each cluster's expert."""
    fallback: str
    """An expert's id, or `base`."""
    added: list[str] = Field(default_factory=list)
    """The id of each gate's expert."""


class Expert(Settings):
    id: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]*$")
    name: str = Field(min_length=1)
    rank: PositiveInt
    layers: list[NonNegativeInt] = Field(min_length=1)
    examples: list[str] = Field(default_factory=list)


class Manifest(Settings):
    format_version: int
    base: PinnedModel
    prompting: Prompting
    routing: Routing
    experts: list[Expert] = Field(min_length=1)
    files: dict[str, str]
    """The SHA-256 of every other file."""

    def file_names(self) -> list[str]:
        names = [HEAD, FUNNEL] if self.routing.representation == "funnel" else [HEAD]
        names += [GATES] * bool(self.routing.added) + [REFERENCE] * (REFERENCE in self.files)
        return names + [f"experts/{expert.id}/{name}" for expert in self.experts for name in ADAPTER_FILES]

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        labels = [AUTO, BASE, *(label for expert in self.experts for label in {expert.id, expert.name})]
        if repeated := [label for label in labels if labels.count(label) > 1]:
            raise ValueError(f"the id or name {repeated[0]!r} is reserved, or used twice")
        known = {BASE, *(expert.id for expert in self.experts)}
        if unknown := {*self.routing.clusters, *self.routing.added, self.routing.fallback} - known:
            raise ValueError(f"routing names the expert {min(unknown)!r}, which experts lacks")
        if (self.routing.representation == "encoder") != (self.routing.layer is None) or (
            self.routing.layer is None and self.routing.encoder is None
        ):
            raise ValueError("routing needs either a layer or an encoder")
        return self


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """Read a bundle and check each of its files."""
        bundle = cls(Path(path).absolute(), read_manifest(Path(path)))
        bundle.check()
        return bundle

    def check(self) -> None:
        for name in self.manifest.file_names():
            self.read(name)

    def read(self, name: str) -> bytes:
        """A file as the manifest knows it: a newer export may since have taken the folder's place."""
        try:
            content = (self.folder / name).read_bytes()
        except OSError as error:
            raise self.damaged(f"{name} is missing or unreadable ({error.strerror})") from None
        if hashlib.sha256(content).hexdigest() != self.manifest.files.get(name):
            raise self.damaged(f"{name} is not as it was written")
        return content

    def damaged(self, fault: str) -> InputError:
        return InputError(
            f"The bundle {str(self.folder)!r} is damaged, or was replaced while in use: {fault}."
        )

    @property
    def single_prefill(self) -> bool:
        """Whether no adapter touches what the router reads, so that routing fits inside the prefill."""
        layer = self.manifest.routing.layer
        return layer is not None and all(min(expert.layers) > layer for expert in self.manifest.experts)

    @property
    def names(self) -> dict[str, str]:
        """Of everyone who can answer, by id."""
        return {**{expert.id: expert.name for expert in self.manifest.experts}, BASE: BASE}

    def adapter_folders(self) -> dict[str, Path]:
        return {expert.id: self.folder / "experts" / expert.id for expert in self.manifest.experts}

    def forced(self, expert: str) -> Route | None:
        """The route to an expert given by name or id; None for `auto`."""
        if expert == AUTO:
            return None
        for expert_id, name in self.names.items():
            if expert in (expert_id, name):
                return Route(name, expert_id, 1.0, fallback=False)
        raise InputError(f"There is no expert {expert!r}. {suggest(expert, [AUTO, *self.names.values()])}")


def read_manifest(folder: Path) -> Manifest:
    try:
        values = json.loads((folder / MANIFEST).read_bytes())
        version = int(values["format_version"])
        if version <= FORMAT_VERSION:
            return Manifest.parse(values)
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{str(folder)!r} is not a bundle: it has no {MANIFEST}.") from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"The bundle {str(folder)!r} is damaged: {MANIFEST} cannot be read ({error})."
        ) from None
    raise InputError(
        f"The bundle {str(folder)!r} has format version {version}, but this release reads only up to "
        f"{FORMAT_VERSION}. Upgrade funnel-router."
    )


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def adapter_digest(folder: Path) -> str:
    return hashlib.sha256("".join(file_digest(folder / name) for name in ADAPTER_FILES).encode()).hexdigest()
