"""Run the backbone on the samples and store its hidden states, in shards.

One forward pass writes a shard for every layer that is needed.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Self

import pyarrow as pa
import pyarrow.compute as pc
import torch

from router_core.backbone.architecture import read_architecture
from router_core.backbone.config import BackboneConfig
from router_core.backbone.model import shared_backbone
from router_core.backbone.prompts import Prompter
from router_core.backbone.states import read_states
from router_core.data.sample import SPLITS
from router_core.extensions import Extension
from router_core.memory import AdaptiveBatchSize
from router_core.pooling.config import FunnelConfig
from router_core.pooling.finder import find_questions, question_shares
from router_core.pooling.pooler import reads_attention
from router_core.pooling.wrapping import varied
from router_core.progress import progress
from router_core.settings import AddedLater
from storage.artifacts import Artifact
from storage.shards import STAGE, Shards, has_answers, has_attention, write_shard, write_turns
from storage.tables import to_samples, write_table
from storage.workspace import Workspace
from tasks.engine.sinks import KeyedBySinks
from tasks.engine.step import BatchedStep, Step
from tasks.stages.data.samples import Samples
from tasks.stages.pooling.finder import FinderStep, TrainedFinder, load_finder
from tasks.stages.trunk import with_adapter

_IGNORED = frozenset({"max_answer_tokens"})  # planning has already made room for it in max_tokens


def hidden_states(
    samples: Samples,
    backbone: BackboneConfig,
    trunk: Step | None,
    finders: Mapping[int, FinderStep | None],
    config: FunnelConfig,
    turns: int,
    poolers: Sequence[Extension],
) -> "list[States]":
    """`finders` has an entry for each layer."""
    answers, attention = config.recipe != "distilled", any(map(reads_attention, poolers))
    return [
        States(samples, backbone, layer, trunk, answers, finder, turns, attention)
        for layer, finder in finders.items()
    ]


@dataclass(frozen=True)
class States(KeyedBySinks, BatchedStep):
    """One layer's hidden states. Its own artifact is only the index of the shards."""

    stage = "states"
    version = 1
    ignores = _IGNORED
    evictable = True

    samples: Samples
    backbone: BackboneConfig
    layer: int
    trunk: Annotated[Step | None, AddedLater(None)] = None
    """The adapter that the backbone runs with, because it will when the prompts are served."""
    answers: bool = field(default=False, compare=False)
    """Whether the answers' states are needed too. A shard that lacks them is then built again."""
    finder: Annotated[FinderStep | None, AddedLater(None)] = None
    """With one, only the question in a turn is stored, and training questions are `varied`."""
    turns: Annotated[int, AddedLater(1)] = 1
    attention: bool = field(default=False, compare=False)
    """The same as `answers`, for the attention that each of a question's tokens receives."""

    def stores_answers(self, split: str) -> bool:
        """Only a scorer may read a test row's answer, and it needs no states."""
        return self.answers and split != "test"

    @property
    def label(self) -> str:
        return f"index L{self.layer}"

    @property
    def passes_on(self) -> list[Step]:
        return [step for step in (self.trunk, self.finder) if step]

    @property
    def batch(self) -> str:
        return _at_any_layer(self)

    @classmethod
    def build_together(cls, workspace: Workspace, outs: Sequence[tuple[Self, Path]]) -> None:
        ranges = list(outs[0][0]._ranges(workspace))
        for step, out in outs:
            write_table(out, "shard_index", (part | {"key": step._shard(part, 0).key} for part in ranges))

    def _ranges(self, workspace: Workspace) -> Iterator[dict[str, Any]]:
        """Each shard's rows and size. The rows are the same with or without the answers' states."""
        architecture = read_architecture(self.backbone)
        prompter, splits = Prompter(self.backbone, architecture), _splits(self, workspace)
        bytes_per_token = architecture.width * getattr(torch, self.backbone.dtype).itemsize
        with progress("tokens", sum(map(len, splits.values())), "row") as bar:
            for split, table in splits.items():
                part: dict[str, Any] = {"split": split, "start": 0, "bytes": 0, "question_bytes": 0}
                rows = (sample for batch in table.to_batches(1000) for sample in to_samples(batch))
                for row, sample in enumerate(rows):
                    question, answer = (
                        n * bytes_per_token for n in prompter.pooled_tokens(sample, self.turns)
                    )
                    if part["bytes"] and part["bytes"] + question + answer > self.backbone.shard_mb * 1e6:
                        yield part | {"stop": row}
                        part |= {"start": row, "bytes": 0, "question_bytes": 0}
                    part["bytes"] += question + answer
                    part["question_bytes"] += question
                    bar.update()
                if part["bytes"]:
                    yield part | {"stop": len(table)}

    def parts(self, workspace: Workspace) -> list[Step]:
        return [self._shard(part, number) for number, part in enumerate(self.load(workspace).listed)]

    def _shard(self, part: dict[str, Any], number: int) -> "Shard":
        answers = self.stores_answers(part["split"])
        size = part["bytes"] if answers else part.get("question_bytes", part["bytes"])
        place = self.samples, self.backbone, self.layer, part["split"], part["start"], part["stop"]
        return Shard(*place, size, number, self.trunk, answers, self.finder, self.turns, self.attention)

    def load(self, workspace: Workspace) -> Shards:
        return Shards(self.artifact(workspace))


@dataclass(frozen=True)
class Shard(KeyedBySinks, BatchedStep):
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
    trunk: Annotated[Step | None, AddedLater(None)] = None
    answers: bool = field(default=False, compare=False)
    finder: Annotated[FinderStep | None, AddedLater(None)] = None
    turns: Annotated[int, AddedLater(1)] = 1
    attention: bool = field(default=False, compare=False)

    def is_final(self, workspace: Workspace) -> bool:
        stored = self.artifact(workspace)
        return (not self.answers or has_answers(stored)) and (not self.attention or has_attention(stored))

    def _keeping_stored(self, workspace: Workspace) -> Self:
        """Otherwise two runs that need different columns would undo each other's work."""
        if not (stored := self.artifact(workspace)).has_expected_sizes():
            return self
        answers, attention = self.answers or has_answers(stored), self.attention or has_attention(stored)
        return replace(self, answers=answers, attention=attention)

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
        return _at_any_layer(self)

    @property
    def task_group(self) -> str:
        index = States(self.samples, self.backbone, 0, self.trunk)
        return f"{index.key} {self.number // self.backbone.shards_a_task}"

    @classmethod
    def build_together(cls, workspace: Workspace, outs: Sequence[tuple[Self, Path]]) -> None:
        outs = [(step._keeping_stored(workspace), out) for step, out in outs]
        first, layers = outs[0][0], [step.layer for step, _ in outs]
        backbone, tokens = (
            shared_backbone(first.backbone),
            AdaptiveBatchSize(first.backbone.batch_tokens, "tokens"),
        )
        samples = to_samples(_splits(first, workspace)[first.split][first.start : first.stop])
        samples = [*map(varied, samples)] if first.finder and first.split == "train" else samples
        chats = [backbone.prompter.routed(sample, first.turns) for sample in samples]
        prompts = [turn for chat in chats for turn in chat.by_turn()]
        replies = [*map(backbone.prompter.answer, samples)] if any(step.answers for step, _ in outs) else []
        with (
            with_adapter(backbone, first.trunk, workspace),
            progress("hidden states", len(prompts) + len(replies), "text") as bar,
        ):
            read = partial(read_states, backbone, prompts, layers, bar.update)
            asked = tokens.run(partial(read, attention=any(step.attention for step, _ in outs)))
            answered = (
                tokens.run(partial(read_states, backbone, replies, layers, bar.update)) if replies else {}
            )
        sample_ids = [sample.sample_id for sample in samples]
        for step, out in outs:
            finder = load_finder(step.finder, workspace) if step.finder else None
            states = iter(asked[step.layer])
            found = [find_questions(finder, [*islice(states, len(c.earlier) + 1)], c.turns) for c in chats]
            answers = answered[step.layer] if step.answers else None
            write_shard(out, sample_ids, [own[-1] for own in found], answers, step.attention)
            if deciding := [
                (name, own[turn], share)
                for name, own in zip(sample_ids, found, strict=True)
                if len(own) > 1
                for turn, share in question_shares(own, trained_on_chats=True).items()
            ]:
                write_turns(out, deciding, step.attention)


def _at_any_layer(step: States | Shard) -> str:
    finder = replace(step.finder, layer=0) if isinstance(step.finder, TrainedFinder) else step.finder
    return replace(step, layer=0, finder=finder).key


def _splits(step: States | Shard, workspace: Workspace) -> dict[str, pa.Table]:
    artifact = step.samples.artifact(workspace)
    return _read_splits(artifact, artifact.digest(), by_unit=step.turns > 1)


@lru_cache(maxsize=1)
def _read_splits(artifact: Artifact, digest: str, by_unit: bool) -> dict[str, pa.Table]:
    """Read once for all of a task's shards. `by_unit` keeps a chat in one shard, so that it runs once."""
    table = artifact.table("samples.parquet")
    if by_unit:  # the units are numbered as they first occur, so their order is still random
        table = table.take(pc.sort_indices(table["unit"].combine_chunks().dictionary_encode().indices))
    return {split: table.filter(pc.field("split") == split) for split in SPLITS}
