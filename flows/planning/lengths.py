"""A sample of a run's token sequences, for the memory estimate."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

from router_core.backbone.batching import in_batches
from router_core.backbone.prompts import Prompter
from router_core.data.sample import Sample, StudySample
from router_core.experts.examples import Example, examples_of, training_items

T = TypeVar("T")
_RANDOM, _LONGEST = 256, 8  # rows. They are in a seeded random order, so the first ones are a fair sample


@dataclass(frozen=True)
class Sequences:
    prompts: list[list[int]]
    asked: list[list[int]]
    """The prompts that are answered."""
    items: list[list[Example]]
    """What a training batch counts. Empty if nothing is trained."""
    pooled: int
    """The most pooled tokens of a question."""
    answer: int
    """The most tokens of an answer."""

    @classmethod
    def of(cls, prompter: Prompter, rows: Sequence[StudySample], trains: bool) -> Self:
        sample, train = _some(rows, _characters), [row for row in rows if row.split == "train"]
        prompts = [prompter.question(row) for row in sample]
        asked = _some([row for row in rows if row.split != "train"], _characters)
        items = _some(training_items(prompter.config, train), lambda item: _characters(item[0]))
        return cls(
            [prompt.ids for prompt in prompts],
            [prompter.question(row).ids for row in asked or sample],
            [[*examples_of(prompter, item)] for item in items] if trains else [],
            max(len(prompt.ids[prompt.span]) for prompt in prompts),
            max(len(prompter.encode_text(row.answer)) for row in sample),
        )

    @classmethod
    def at_limits(cls, prompt: int, answer: int) -> Self:
        """For data that is unavailable: rows that fill both limits, and share no prefix."""
        prompts = [[row] * prompt for row in range(_RANDOM)]
        learned = list(range(prompt, prompt + answer))
        items = [[Example(ids + ids[:1] * answer, learned)] for ids in prompts]
        return cls(prompts, prompts, items, prompt, answer)

    def batches(self, size: int) -> list[list[Example]]:
        items = random.Random(0).sample(self.items, len(self.items))
        return [[example for item in batch for example in item] for batch in in_batches(items, size)]

    def median(self) -> Self:
        """Only one row of each kind, which any run is sure to exceed."""
        prompt, asked = (sorted(own, key=len)[(len(own) - 1) // 2] for own in (self.prompts, self.asked))
        examples = sorted((example for item in self.items for example in item), key=lambda e: len(e.ids))
        items = [[examples[(len(examples) - 1) // 2]]] if examples else []
        return type(self)([prompt], [asked], items, 1, 1)


def _some(rows: Sequence[T], size: Callable[[T], int]) -> list[T]:
    return [*rows[:_RANDOM], *sorted(rows[_RANDOM:], key=size)[-_LONGEST:]]


def _characters(row: Sample) -> int:
    return sum(len(turn["content"]) for turn in row.turns)
