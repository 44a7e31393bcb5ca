"""List every row that a study skips or truncates, with its file and line."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from router_core.backbone.architecture import read_architecture
from router_core.backbone.config import BackboneConfig
from router_core.backbone.limits import Lengths, long_answer
from router_core.backbone.prompts import Prompter
from router_core.data.omissions import Omission
from router_core.data.splits import sample_ids
from router_core.errors import error_context
from storage.tables import read_table, write_table
from storage.workspace import Workspace
from tasks.engine.step import Step
from tasks.stages.data.samples import Samples


@dataclass(frozen=True)
class Omissions(Step):
    """It runs in the flow's own process, which has read the files."""

    stage = label = "omissions"
    version = 1

    samples: Samples
    files: list[str]
    """The files' names. They are in no other step's key."""
    backbone: BackboneConfig
    replies: bool
    """Whether experts are trained. If not, long answers do not matter."""

    @classmethod
    def of(cls, samples: Samples, backbone: BackboneConfig, replies: bool) -> Self:
        files = dict.fromkeys(file for loaded in samples.loaded.values() for file, _ in loaded.origins)
        return cls(samples, list(files), backbone, replies)

    def build(self, workspace: Workspace, out: Path) -> None:
        write_table(out, "omissions", (vars(omission) | about for omission, about in self._find()))

    def load(self, workspace: Workspace) -> list[Omission]:
        rows = read_table(self.artifact(workspace), "omissions")
        return [Omission(row["file"], row["place"], row["kind"], row["reason"]) for row in rows]

    def _find(self) -> Iterator[tuple[Omission, dict[str, Any]]]:
        prompter = Prompter(self.backbone, read_architecture(self.backbone))
        drawn, skipped = {row.sample_id for row in self.samples.rows}, set(self.samples.skipped or ())
        for source, loaded in self.samples.loaded.items():
            yield from ((omission, {"source": source}) for omission in loaded.omissions)
            for name, sample, origin in zip(
                sample_ids(source, loaded.samples), loaded.samples, loaded.origins, strict=True
            ):
                if name in skipped:
                    yield Omission(*origin, "skipped", long_answer(prompter)), {"source": source}
                if name not in drawn:
                    continue
                about = {"source": source, "sample_id": name}
                with error_context(": ".join(origin)):
                    lengths = Lengths.of(prompter, sample, self.replies)
                for reason in lengths.truncations(prompter):
                    yield Omission(*origin, "truncated", reason), about
