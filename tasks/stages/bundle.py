"""Assemble a bundle from a workspace's artifacts. `train`, `export`, `adopt` and `latency` all use this."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from router_core.backbone.architecture import read_architecture
from router_core.backbone.config import BackboneConfig
from router_core.backbone.prompts import Prompter
from router_core.bundle.identity import pin
from router_core.bundle.manifest import (
    HEAD,
    NGRAMS,
    PROJECTION,
    REFERENCE,
    Manifest,
    Prompting,
    Routing,
    Trunk,
    pooler_file,
)
from router_core.bundle.naming import Clusters
from router_core.bundle.profile import Profiles
from router_core.bundle.writing import ExpertFolder, write_bundle
from router_core.data.follow_ups import DEFAULT_TURNS
from router_core.data.sample import StudySample
from router_core.errors import InputError
from router_core.evaluation.profiles import typical_first
from router_core.pooling.config import EncoderConfig
from storage.adapters import write_whole
from storage.artifacts import Artifact
from storage.tables import read_vectors
from tasks.stages.pooling.training import WEIGHTS
from tasks.stages.pooling.turns import has_turns


@dataclass(frozen=True)
class BundleRouter:
    """Everything in a bundle except the experts."""

    backbone: BackboneConfig
    encoder: EncoderConfig
    head: Artifact
    representation: str
    layer: int | None
    clusters: list[str]
    """The id of each cluster's expert."""
    fallback: str
    trunk: Trunk | None = None
    turns: int = DEFAULT_TURNS


@dataclass(frozen=True)
class BundleExpert:
    id: str
    title: str
    adapter: Artifact | Path
    examples: Sequence[str] = ()

    def folder(self) -> ExpertFolder:
        """The form that `write_bundle` and `derive_bundle` take."""
        source = self.adapter
        adapter = source if isinstance(source, Path) else partial(write_whole, intact(source))
        return ExpertFolder(self.id, self.title, adapter, self.examples)


def assemble_bundle(
    out: Path,
    router: BundleRouter,
    experts: Sequence[BundleExpert],
    extra_files: Mapping[str, bytes] | None = None,
    profiles: Profiles | None = None,
) -> Manifest:
    backbone = router.backbone
    prompting = Prompting(
        template=Prompter(backbone, read_architecture(backbone)).template,
        **backbone.model_dump(include={"span", "max_tokens", "max_answer_tokens", "chat_format"}),
        thinking=bool(backbone.thinking),
    )
    # The weights come from the head's own recipe, so they are the ones that the head was fitted on.
    vectors = input_of(intact(router.head), "vectors")
    routing = Routing(
        representation=router.representation,
        layer=router.layer,
        encoder=pin(router.encoder) if router.layer is None else None,
        head="neighbors",
        clusters=router.clusters,
        fallback=router.fallback,
        turns=router.turns,
        trained_on_chats=vectors is not None and has_turns(vectors),
    )
    with ExitStack() as stack:

        def folder(source: Artifact) -> Path:
            return stack.enter_context(intact(source).on_disk())

        head = folder(router.head)
        files: dict[str, Path | bytes] = {**(extra_files or {})}
        files |= {name: head / name for name in (HEAD, REFERENCE) if (head / name).exists()}
        # A recipe lists any pooler's weights under "funnel".
        if weights := vectors and input_of(vectors, "funnel"):
            files[pooler_file(router.representation)] = folder(weights) / WEIGHTS
        for name in (PROJECTION, NGRAMS):
            if vectors and name in vectors.manifest()["files"]:
                files[name] = folder(vectors) / name
        folders = [expert.folder() for expert in experts]
        return write_bundle(
            out, pin(backbone), prompting, routing, files, folders, trunk=router.trunk, profiles=profiles
        )


def with_typical_first(clusters: Clusters, head: Artifact, count: int = 0) -> dict[str, list[StudySample]]:
    """Order each cluster's rows by `typical_first`, with the vectors that the head routes by."""
    source = input_of(head, "vectors")
    if source is None:
        raise InputError(f"{head.name} does not name its vectors. Run the study again.")
    vectors = read_vectors(source, [row.sample_id for rows in clusters.values() for row in rows])
    ordered = {}
    for expert_id, rows in clusters.items():
        own, vectors = vectors[: len(rows)], vectors[len(rows) :]
        ordered[expert_id] = typical_first(rows, own, count) if rows else []
    return ordered


def intact(artifact: Artifact) -> Artifact:
    if not artifact.is_intact():
        raise InputError(f"{artifact.name} is missing or damaged. Run the study again to restore it.")
    return artifact


def input_of(artifact: Artifact, argument: str) -> Artifact | None:
    """The artifact that this one was built from, by the name that it has in the recipe."""
    if (name := artifact.manifest()["arguments"].get(argument)) is None:
        return None
    found = Artifact(artifact.workspace, *name.split("/"))
    check_built_from(artifact, intact(found))
    return found


def check_built_from(artifact: Artifact, source: Artifact) -> None:
    """A later run may have rebuilt `source` under the same key, with other content, and then stopped."""
    if artifact.manifest()["inputs"].get(source.key) not in (None, source.digest()):
        raise InputError(
            f"{source.name} was rebuilt after {artifact.name} was made from it. Run the study again."
        )
