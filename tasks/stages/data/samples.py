"""Read the data files, and give each row an id and a split."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from router_core.data.languages import with_languages
from router_core.data.loading import Loaded, load_source
from router_core.data.sample import Split, StudySample
from router_core.data.source import SourceConfig
from router_core.data.splits import draw_samples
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

    @classmethod
    def of(cls, sources: Sequence[SourceConfig], seed: int) -> Self:
        return cls({s.name: s for s in sources}, {s.name: s.digest() for s in sources}, seed)

    @cached_property
    def loaded(self) -> dict[str, Loaded]:
        return {name: load_source(source) for name, source in self.sources.items()}

    @cached_property
    def rows(self) -> list[StudySample]:
        """Read from the data files, so that a study can be checked before anything is built."""
        limits = {name: source.limit for name, source in self.sources.items()}
        return draw_samples({name: loaded.samples for name, loaded in self.loaded.items()}, limits, self.seed)

    def __getstate__(self) -> dict[str, object]:
        """Send a worker only the recipe. It reads the rows from the workspace."""
        return {name: value for name, value in vars(self).items() if name not in ("loaded", "rows")}

    def build(self, workspace: Workspace, out: Path) -> None:
        write_samples(out, with_languages(self.rows))

    def load(self, workspace: Workspace) -> list[StudySample]:
        return read_samples(self.artifact(workspace))

    def of_split(self, workspace: Workspace, split: Split) -> list[StudySample]:
        return [row for row in self.load(workspace) if row.split == split]

    def ids(self, workspace: Workspace, split: Split) -> list[str]:
        return [row.sample_id for row in self.of_split(workspace, split)]
