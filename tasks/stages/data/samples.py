"""Read the data files, and give each row an id and a split."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Self

from router_core.bundle.ledger import Ledger
from router_core.data.corrections import Revision, revise, varied_prompts
from router_core.data.known_rows import keep_splits, new_rows_in_train, row_hash
from router_core.data.languages import with_languages
from router_core.data.loading import Loaded, load_source
from router_core.data.sample import Sample, Split, StudySample
from router_core.data.source import SourceConfig
from router_core.data.splits import draw_samples, sample_ids
from router_core.data.units import SplitRule, short_hash
from router_core.errors import InputError
from router_core.settings import AddedLater
from storage.tables import read_samples, write_samples
from storage.workspace import Workspace
from tasks.engine.step import Step

# Which of a split's rows: the first so many, those with these ids, or all.
Limit = int | tuple[str, ...] | None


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
    known: Ledger | None = field(default=None, compare=False)
    """For `train --from`: the bundle's rows, which keep their split."""
    skipped: Annotated[list[str] | None, AddedLater(None)] = None
    """The ids of the rows that are left out, because their answers are too long to learn."""

    @classmethod
    def of(cls, sources: Sequence[SourceConfig], seed: int, known: Ledger | None = None) -> Self:
        named, digests = {s.name: s for s in sources}, {s.name: s.digest() for s in sources}
        if known is None:
            return cls(named, digests, seed, "conversations")
        known_digest = short_hash(known.splits, known.varied, [*named])  # their order says what is later
        return cls(named, digests, seed, known.recipe.split_rule, known_digest, known)

    @cached_property
    def loaded(self) -> dict[str, Loaded]:
        return {name: load_source(source) for name, source in self.sources.items()}

    @cached_property
    def revision(self) -> Revision:
        """A fresh run learns all the answers that the files give to a prompt. A retraining takes the last."""
        limits = {name: source.limit for name, source in self.sources.items()}
        sources = {name: loaded.samples for name, loaded in self.loaded.items()}
        rows = draw_samples(sources, limits, self.seed, self.rule)
        given: dict[str, Sample] = {}
        for name, samples in sources.items():
            given.update(zip(sample_ids(name, samples), samples, strict=True))
        if self.known is None:
            return revise(rows, [*given], varied_prompts(rows))

        pinned = {name for name, sample in given.items() if sample.split}
        kept = keep_splits(new_rows_in_train(rows, self.known.splits, pinned), self.known.splits)
        # The bundle may list no rows, so that none is known to be new. Or its test rows may be gone.
        if not any(self.known.splits.values()) or all(row.split != "test" for row in kept):
            kept = keep_splits(rows, self.known.splits)
        if (varied := self.known.varied) is None:
            varied = [p for name in sources for p in varied_prompts(r for r in rows if r.source == name)]
        return revise(kept, [*given], {*varied}).with_corrections_in_train(pinned)

    @cached_property
    def rows(self) -> list[StudySample]:
        """Read from the data files, for planning. Unlike in `load`, no language is detected."""
        skipped = set(self.skipped or ())
        return [row for row in self.revision.rows if row.sample_id not in skipped]

    def without(self, ids: list[str]) -> Self:
        """The other rows keep their splits."""
        if not ids:
            return self
        fewer = replace(self, skipped=sorted(ids))
        vars(fewer).update(loaded=self.loaded, revision=self.revision)  # so the files are not read again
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
        local = "loaded", "revision", "rows", "known"
        return {name: value for name, value in vars(self).items() if name not in local}

    def build(self, workspace: Workspace, out: Path) -> None:
        write_samples(out, with_languages(self.rows))

    def check_stored(self, workspace: Workspace) -> None:
        """Building them again would change the earlier runs that have this artifact."""
        if {*map(row_hash, self.load(workspace))} != {*map(row_hash, self.rows)}:
            raise InputError(
                "The workspace has these files as an earlier release read them, and some rows were wrong. "
                "Give another --workspace. The runs in this one stay as they are."
            )

    def load(self, workspace: Workspace) -> list[StudySample]:
        return read_samples(self.artifact(workspace))

    def of_split(self, workspace: Workspace, split: Split, limit: Limit = None) -> list[StudySample]:
        rows = [row for row in self.load(workspace) if row.split == split]
        return [row for row in rows if row.sample_id in limit] if isinstance(limit, tuple) else rows[:limit]

    def ids(self, workspace: Workspace, split: Split, limit: Limit = None) -> list[str]:
        return [row.sample_id for row in self.of_split(workspace, split, limit)]
