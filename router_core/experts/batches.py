"""Which rows an adapter trains on, and in which order."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count, cycle, islice, pairwise
from typing import TypeVar

from router_core.data.sample import StudySample

T = TypeVar("T")


def repeat_shuffled(rows: Sequence[T], seed: int) -> Iterator[T]:
    """Repeat the rows forever, reshuffled per epoch, so that a small cluster can fill as many steps."""
    shuffle = random.Random(seed)
    while True:
        yield from shuffle.sample(rows, len(rows))


def mix_in(own: Iterator[T], others: Iterator[T], share: float) -> Iterator[T]:
    """Take `share` of the rows from `others`, evenly spaced."""
    for number in count():
        yield next(others if math.floor((number + 1) * share) > math.floor(number * share) else own)


def balance_sources(samples: Sequence[StudySample]) -> list[StudySample]:
    """Repeat each source to the size of the largest, so that batches draw uniformly from them (A.4)."""
    sizes = Counter(sample.source for sample in samples)
    repeated = (cycle([sample for sample in samples if sample.source == source]) for source in sizes)
    return [sample for rows in repeated for sample in islice(rows, max(sizes.values()))]


def share_steps(steps: int, sizes: Sequence[int]) -> list[int]:
    """Divide the steps among clusters of these sizes, in proportion. The parts add up exactly."""
    ends = [round(steps * sum(sizes[:number]) / sum(sizes)) for number in range(len(sizes) + 1)]
    return [end - start for start, end in pairwise(ends)]
