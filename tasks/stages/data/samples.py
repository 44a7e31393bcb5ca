"""Read the data files, and give each row an id and a split."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Self

from router_core.data.known_rows import KnownSplits, keep_splits
from router_core.data.languages import with_languages
from router_core.data.loading import Loaded, load_source
from router_core.data.sample import Split, StudySample
from router_core.data.source import SourceConfig
from router_core.data.splits import draw_samples, sample_ids
from router_core.data.units import SplitRule, short_hash
from router_core.settings import AddedLater
from storage.tables import read_samples, write_samples
from storage.workspace import Workspace
from tasks.engine.step import Step


@dataclass(frozen=True)
class Samples(Step):
    stage = "samples"
    version = 1
    label = "samples"

    sources: dict[str, SourceConfig]
    digests: dict[str, str]
    seed: int
    rule: Annotated[SplitRule, AddedLater("questions")]
    known_digest: Annotated[str | None, AddedLater(None)] = None
    known: KnownSplits | None = field(default=None, compare=False)
    """For `train --from`: the rows that must keep their split."""
    skipped: Annotated[list[str] | None, AddedLater(None)] = None
    """The ids of the rows that are left out, because their answers are too long to learn."""

    @classmethod
    def of(
        cls,
        sources: Sequence[SourceConfig],
        seed: int,
        rule: SplitRule = "conversations",
        known: KnownSplits | None = None,
    ) -> Self:
        digests, known_digest = {s.name: s.digest() for s in sources}, short_hash(known) if known else None
        return cls({s.name: s for s in sources}, digests, seed, rule, known_digest, known)

    @cached_property
    def loaded(self) -> dict[str, Loaded]:
        return {name: load_source(source) for name, source in self.sources.items()}

    @cached_property
    def rows(self) -> list[StudySample]:
        """Read from the data files, for planning. Unlike in `load`, no language is detected."""
        limits = {name: source.limit for name, source in self.sources.items()}
        sources = {name: loaded.samples for name, loaded in self.loaded.items()}
        rows = draw_samples(sources, limits, self.seed, self.rule)
        rows, skipped = keep_splits(rows, self.known) if self.known else rows, set(self.skipped or ())
        return [row for row in rows if row.sample_id not in skipped]

    def without(self, ids: list[str]) -> Self:
        """The other rows keep their splits."""
        if not ids:
            return self
        fewer = replace(self, skipped=sorted(ids))
        vars(fewer)["loaded"] = self.loaded  # so that the files are not read again
        return fewer

    def origins(self) -> dict[str, tuple[str, str]]:
        """Each sample's file, and its place in that file."""
        return {
            sample_id: origin
            for name, loaded in self.loaded.items()
            for sample_id, origin in zip(sample_ids(name, loaded.samples), loaded.origins, strict=True)
        }

    def __getstate__(self) -> dict[str, object]:
        """Send a worker only the key. It reads the rows from the workspace."""
        return {name: value for name, value in vars(self).items() if name not in ("loaded", "rows", "known")}

    def build(self, workspace: Workspace, out: Path) -> None:
        write_samples(out, with_languages(self.rows))

    def load(self, workspace: Workspace) -> list[StudySample]:
        return read_samples(self.artifact(workspace))

    def of_split(self, workspace: Workspace, split: Split) -> list[StudySample]:
        return [row for row in self.load(workspace) if row.split == split]

    def ids(self, workspace: Workspace, split: Split) -> list[str]:
        return [row.sample_id for row in self.of_split(workspace, split)]
