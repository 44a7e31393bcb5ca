"""Samples to token states: an artifact a layer, all layers in one pass."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from router_core.backbone.config import BackboneConfig
from router_core.backbone.model import Backbone, shared_backbone
from router_core.backbone.prompts import Prompt
from router_core.backbone.states import read_states
from router_core.data.sample import SPLITS, StudySample
from router_core.progress import progress
from storage.shards import Shards, write_shard
from storage.workspace import Workspace
from tasks.samples import Samples
from tasks.step import Step

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class States(Step):
    stage = "states"
    version = 1
    ignores = frozenset({"max_answer_tokens"})  # planning has already made room for it in max_tokens
    evictable = True

    samples: Samples
    backbone: BackboneConfig
    layer: int

    @property
    def label(self) -> str:
        return f"states L{self.layer}"

    @property
    def batch(self) -> str:
        return replace(self, layer=0).key

    def build(self, workspace: Workspace, out: Path) -> None:
        self.build_together(workspace, [(self, out)])

    @classmethod
    def build_together(cls, workspace: Workspace, outs: Sequence[tuple[Self, Path]]) -> None:
        backbone, samples = shared_backbone(outs[0][0].backbone), outs[0][0].samples.load(workspace)
        layers = [step.layer for step, _ in outs]
        cut_prompts = cut_answers = 0
        with progress("hidden states", 2 * len(samples), "text") as bar:
            for split in SPLITS:
                for number, shard in enumerate(_shards(backbone, [s for s in samples if s.split == split])):
                    ids, questions, answers = zip(*shard, strict=True)
                    asked = read_states(backbone, questions, layers, bar.update)
                    answered = read_states(backbone, answers, layers, bar.update)
                    for step, out in outs:
                        write_shard(out, split, number, ids, asked[step.layer], answered[step.layer])
                    cut_prompts += sum(prompt.truncated for prompt in questions)
                    cut_answers += sum(prompt.truncated for prompt in answers)
        if cut_prompts or cut_answers:
            logger.warning(
                "Of %d samples, %d prompts and %d answers were cut to the %d tokens that the backbone reads "
                "(backbone.max_tokens).",
                *(len(samples), cut_prompts, cut_answers, backbone.prompter.max_tokens),
            )

    def load(self, workspace: Workspace) -> Shards:
        return Shards(self.artifact(workspace))


def _shards(backbone: Backbone, samples: Sequence[StudySample]) -> Iterator[list[tuple[str, Prompt, Prompt]]]:
    """Runs of samples whose states fill one shard."""
    room = backbone.config.shard_mb * 1e6 / (backbone.architecture.width * backbone.model.dtype.itemsize)
    shard: list[tuple[str, Prompt, Prompt]] = []
    filled = 0
    for sample in samples:
        question, answer = backbone.prompter.question(sample), backbone.prompter.answer(sample)
        tokens = len(question.ids[question.span]) + len(answer.ids[answer.span])
        if shard and filled + tokens > room:
            yield shard
            shard, filled = [], 0
        shard.append((sample.sample_id, question, answer))
        filled += tokens
    if shard:
        yield shard
