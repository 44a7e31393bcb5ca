"""Run the backbone on the samples and store its hidden states, in shards.

One forward pass writes a shard for every layer that is needed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc
import torch

from router_core.backbone.architecture import read_architecture
from router_core.backbone.config import BackboneConfig
from router_core.backbone.model import shared_backbone
from router_core.backbone.prompts import Prompter
from router_core.backbone.states import read_states
from router_core.data.sample import SPLITS
from router_core.memory import AdaptiveBatchSize
from router_core.progress import progress
from storage.artifacts import Artifact
from storage.shards import STAGE, Shards, write_shard
from storage.tables import to_samples, write_table
from storage.workspace import Workspace
from tasks.engine.step import BatchedStep, Step
from tasks.stages.data.samples import Samples

_IGNORED = frozenset({"max_answer_tokens"})  # planning has already made room for it in max_tokens


def hidden_states(samples: Samples, backbone: BackboneConfig, layers: Sequence[int]) -> "list[States]":
    return [States(samples, backbone, layer) for layer in layers]


@dataclass(frozen=True)
class States(BatchedStep):
    """One layer's hidden states. Its own artifact is only the index of the shards."""

    stage = "states"
    version = 1
    ignores = _IGNORED
    evictable = True

    samples: Samples
    backbone: BackboneConfig
    layer: int

    @property
    def label(self) -> str:
        return f"index L{self.layer}"

    @property
    def batch(self) -> str:
        return replace(self, layer=0).key

    @classmethod
    def build_together(cls, workspace: Workspace, outs: Sequence[tuple[Self, Path]]) -> None:
        ranges = list(outs[0][0]._ranges(workspace))
        for step, out in outs:
            shards = [Shard(step.samples, step.backbone, step.layer, *part, 0) for part in ranges]
            write_table(out, "shard_index", ({**vars(shard), "key": shard.key} for shard in shards))

    def _ranges(self, workspace: Workspace) -> Iterator[tuple[str, int, int, int]]:
        """For each shard: its split, its first row, the row after its last, and its size in bytes."""
        architecture = read_architecture(self.backbone)
        prompter, splits = Prompter(self.backbone, architecture), _splits(self.samples, workspace)
        bytes_per_token = architecture.width * getattr(torch, self.backbone.dtype).itemsize
        with progress("tokens", sum(map(len, splits.values())), "row") as bar:
            for split, table in splits.items():
                start = filled = 0
                rows = (sample for batch in table.to_batches(1000) for sample in to_samples(batch))
                for row, sample in enumerate(rows):
                    size = prompter.pooled_tokens(sample) * bytes_per_token
                    if filled and filled + size > self.backbone.shard_mb * 1e6:
                        yield split, start, row, filled
                        start, filled = row, 0
                    filled += size
                    bar.update()
                if filled:
                    yield split, start, len(table), filled

    def parts(self, workspace: Workspace) -> list[Step]:
        return [
            Shard(
                self.samples, self.backbone, self.layer, s["split"], s["start"], s["stop"], s["bytes"], number
            )
            for number, s in enumerate(self.load(workspace).listed)
        ]

    def load(self, workspace: Workspace) -> Shards:
        return Shards(self.artifact(workspace))


@dataclass(frozen=True)
class Shard(BatchedStep):
    stage = STAGE
    version = 1
    ignores = _IGNORED
    weight = "gpu"

    samples: Samples
    backbone: BackboneConfig
    layer: int
    split: str
    start: int
    stop: int
    bytes: int = field(compare=False)
    number: int = field(compare=False)

    @property
    def label(self) -> str:
        return self.title([self])

    @classmethod
    def title(cls, steps: Sequence[Self]) -> str:
        layers, numbers = sorted({step.layer for step in steps}), [step.number for step in steps]
        return f"states {' '.join(f'L{layer}' for layer in layers)} shards {min(numbers)}-{max(numbers)}"

    @property
    def size(self) -> int:
        return self.bytes

    @property
    def batch(self) -> str:
        return replace(self, layer=0).key

    @property
    def task_group(self) -> str:
        return f"{States(self.samples, self.backbone, 0).key} {self.number // self.backbone.shards_a_task}"

    @classmethod
    def build_together(cls, workspace: Workspace, outs: Sequence[tuple[Self, Path]]) -> None:
        first, layers = outs[0][0], [step.layer for step, _ in outs]
        backbone, tokens = (
            shared_backbone(first.backbone),
            AdaptiveBatchSize(first.backbone.batch_tokens, "tokens"),
        )
        samples = to_samples(_splits(first.samples, workspace)[first.split][first.start : first.stop])
        with progress("hidden states", 2 * len(samples), "text") as bar:
            asked, answered = (
                tokens.run(partial(read_states, backbone, list(map(render, samples)), layers, bar.update))
                for render in (backbone.prompter.question, backbone.prompter.answer)
            )
        for step, out in outs:
            write_shard(
                out, [sample.sample_id for sample in samples], asked[step.layer], answered[step.layer]
            )


def _splits(samples: Samples, workspace: Workspace) -> dict[str, pa.Table]:
    artifact = samples.artifact(workspace)
    return _read_splits(artifact, artifact.digest())


@lru_cache(maxsize=1)
def _read_splits(artifact: Artifact, digest: str) -> dict[str, pa.Table]:
    """Read once for all of a task's shards."""
    table = artifact.table("samples.parquet")
    return {split: table.filter(pc.field("split") == split) for split in SPLITS}
