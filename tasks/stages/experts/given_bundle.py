"""Run a finished bundle on a run's samples, as it would be served."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self, TypeVar
from urllib.parse import quote, unquote

from router_core.backbone.batching import in_batches
from router_core.backbone.config import BackboneConfig
from router_core.backbone.model import release_backbone
from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import MANIFEST
from router_core.bundle.publishing import read_ngrams
from router_core.data.known_rows import prompt_part, row_hash
from router_core.data.sample import StudySample
from router_core.errors import InputError
from router_core.inference.loaded import LoadedBundle
from router_core.inference.router import Reply, Router
from router_core.memory import AdaptiveBatchSize
from router_core.progress import progress
from router_core.retraining.forgetting import finder_of, ngrams_of, vectors_of
from router_core.team import TEAM
from storage.tables import read_table, write_table
from storage.workspace import Workspace
from tasks.engine.step import Step
from tasks.stages.data.samples import Samples

T = TypeVar("T")


@dataclass(frozen=True)
class GivenBundle(Step):
    """A bundle that workers can open. It is copied into the workspace only for those on other machines."""

    stage = "given"
    version = 1
    label = "open bundle"

    fingerprint: str
    copied: bool
    folder: Path = field(compare=False)

    @classmethod
    def of(cls, bundle: Bundle, copied: bool) -> Self:
        return cls(bundle.fingerprint, copied, bundle.folder)

    def build(self, workspace: Workspace, out: Path) -> None:
        bundle = self._checked(self.folder)
        (out / MANIFEST).write_bytes((self.folder / MANIFEST).read_bytes())
        for name in bundle.manifest.file_names() if self.copied else ():
            (out / quote(name, safe="")).write_bytes(bundle.read(name))  # an artifact has no subfolders

    @contextmanager
    def loaded(
        self,
        workspace: Workspace,
        backbone: BackboneConfig,
        generates: bool,
        files: Mapping[str, bytes] | None = None,
    ) -> Iterator[LoadedBundle]:
        """The model that the run's other steps share is freed first, so that the device holds only one."""
        release_backbone()
        with workspace.scratch() as folder:
            if self.copied:
                for name in (artifact := self.artifact(workspace)).manifest()["files"]:
                    (folder / unquote(name)).parent.mkdir(parents=True, exist_ok=True)
                    (folder / unquote(name)).write_bytes(artifact.verified(name))
            bundle = self._checked(folder if self.copied else self.folder)
            place = backbone.model, backbone.device, backbone.dtype
            yield LoadedBundle(replace(bundle, unwritten=files or {}), *place, generates=generates)

    def _checked(self, folder: Path) -> Bundle:
        if (bundle := Bundle.open(folder)).fingerprint != self.fingerprint:
            raise InputError("The bundle changed during the run. Run it again.")
        return bundle


@dataclass(frozen=True)
class PrunedRouter(Step):
    """The router's files without the n-grams of few units, and without the rows that have left the data."""

    stage = "given"
    version = 1
    weight = "gpu"
    label = "prune the router"

    bundle: GivenBundle
    samples: Samples
    backbone: BackboneConfig
    rows_removed: bool
    known: set[str] = field(compare=False)
    """The prompts in the bundle's ledger, which follow from its fingerprint. Empty if it has none."""

    def build(self, workspace: Workspace, out: Path) -> None:
        rows = self.samples.load(workspace)
        rows = [row for row in rows if prompt_part(row_hash(row)) in self.known] or rows
        with self.bundle.loaded(workspace, self.backbone, generates=False) as loaded:
            files = ngrams_of(read_ngrams(loaded.bundle), rows)
            files |= finder_of(loaded.bundle, rows) | vectors_of(loaded, rows) if self.rows_removed else {}
        for name, content in files.items():
            (out / name).write_bytes(content)

    def load(self, workspace: Workspace) -> dict[str, bytes]:
        artifact = self.artifact(workspace)
        return {name: artifact.verified(name) for name in artifact.manifest()["files"]}

    def loaded(
        self, workspace: Workspace, backbone: BackboneConfig, generates: bool
    ) -> AbstractContextManager[LoadedBundle]:
        return self.bundle.loaded(workspace, backbone, generates, self.load(workspace))


@dataclass(frozen=True)
class BundleRoutes(Step):
    """Each sample's expert. A training prompt that an expert has already learned stays with it."""

    stage = "bundle_routes"
    version = 2
    weight = "gpu"
    divisible = 1.0
    label = "route the new rows"

    bundle: GivenBundle | PrunedRouter
    samples: Samples
    backbone: BackboneConfig
    ledger_digest: str
    known: Mapping[str, str] = field(compare=False)
    """From that ledger: the expert of each learned row, by its hash and by that of its prompt."""

    def build(self, workspace: Workspace, out: Path) -> None:
        rows, waiting = [], []
        for sample in self.samples.load(workspace):
            name = row_hash(sample)
            if sample.split == "train" and (
                expert := self.known.get(name) or self.known.get(prompt_part(name))
            ):
                rows.append({"sample_id": sample.sample_id, "expert": expert, "fallback": False})
            else:
                waiting.append(sample)
        with self.bundle.loaded(workspace, self.backbone, generates=False) as loaded:
            routes = _in_team(Router(loaded).route, waiting, self.label)
        for sample, route in zip(waiting, routes, strict=True):
            rows.append({**vars(route), "sample_id": sample.sample_id, "expert": route.expert_id})
        write_table(out, "bundle_routes", rows)

    def load(self, workspace: Workspace) -> dict[str, tuple[str, bool]]:
        """By sample id: the expert's id, and whether it got the prompt as the fallback."""
        rows = read_table(self.artifact(workspace), "bundle_routes")
        return {row["sample_id"]: (row["expert"], row["fallback"]) for row in rows}


@dataclass(frozen=True)
class BundleSubset:
    """The samples of one of a bundle's experts, or with None of all of them."""

    routes: BundleRoutes
    expert_id: str | None
    partition = cluster = None

    @property
    def samples(self) -> Samples:
        return self.routes.samples

    @property
    def share(self) -> float:
        return 1 / len(set(self.routes.known.values()) or [None]) if self.expert_id else 1.0

    def load(self, workspace: Workspace) -> list[StudySample]:
        routes = self.routes.load(workspace)
        rows = self.samples.load(workspace)
        return [row for row in rows if self.expert_id in (None, routes[row.sample_id][0])]


@dataclass(frozen=True)
class BundleAnswers(Step):
    """The bundle's answers to the test questions, each from the expert that it routes to."""

    stage = "answers"
    version = 1
    weight = "gpu"
    divisible = 1.0
    label = "answers previous bundle"
    table = "routed_answers"
    adapter = None

    bundle: GivenBundle | PrunedRouter
    samples: Samples
    backbone: BackboneConfig
    batch_size: int = field(compare=False)
    limit: int | None = None

    def build(self, workspace: Workspace, out: Path) -> None:
        samples, rows = self.samples.of_split(workspace, "test", self.limit), []
        size = AdaptiveBatchSize(self.batch_size, "prompts")
        with self.bundle.loaded(workspace, self.backbone, generates=True) as loaded:

            def answer(batch: list[StudySample]) -> list[Reply]:
                return size.run(lambda at_once: Router(loaded, at_once).generate(batch))

            replies = _in_team(answer, samples, self.label)
        for sample, reply in zip(samples, replies, strict=True):
            said = {"expert": reply.route.expert_id, "answer": reply.text.strip(), "logprob": reply.logprob}
            rows.append({"sample_id": sample.sample_id, **said})
        write_table(out, self.table, rows)


def _in_team(ask: Callable[[list[StudySample]], list[T]], samples: list[StudySample], label: str) -> list[T]:
    def work(own: list[StudySample]) -> list[T]:
        found = []
        with progress(label, len(own), "prompt") as bar:
            for batch in in_batches(own, 256):
                found += ask(batch)
                bar.update(len(batch))
        return found

    return TEAM.get().map(work, samples, [len(sample.question) + 1 for sample in samples])
