"""Split work into batches."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise
from typing import TypeVar

from router_core.data.prefixes import shared_length

T = TypeVar("T")
LONG_PREFIX = 96  # tokens. Sharing a shorter one saves less than it costs to treat each sequence by itself
_ATTENTION_SHARE = 1 / 8  # of a token's memory. Attention needs it for each sequence, even in a shared prefix


def in_batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yield lists of up to `size` items, in order."""
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def batches_by_length(lengths: Sequence[int], max_tokens: int) -> Iterator[list[int]]:
    """Yield batches of indices that fit in `max_tokens` when padded.

    The longest sequences come first, so that an out-of-memory error happens right away.
    """
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        size = max(1, max_tokens // lengths[order[start]])
        yield order[start : start + size]
        start += size


def batches_by_prefix(
    sequences: Sequence[list[int]], max_tokens: int, size: int | None = None
) -> Iterator[list[int]]:
    """Yield batches of up to `size` indices, with about `max_tokens` once common prefixes count only once."""
    batch: list[int] = []
    slots = longest = 0
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):  # neighbours share the most
        ids = sequences[index]
        added = len(ids) - (shared_length(sequences[batch[-1]], ids) if batch else 0)
        padded = (len(batch) + 1) * max(longest, len(ids))
        if batch and (len(batch) == size or slots + added + _ATTENTION_SHARE * padded > max_tokens):
            yield batch
            batch, slots, longest, added = [], 0, 0, len(ids)
        batch.append(index)
        slots, longest = slots + added, max(longest, len(ids))
    if batch:
        yield batch


def causal_batches(sequences: Sequence[list[int]], max_tokens: int) -> Iterator[list[int]]:
    """By prefix where long ones are shared, as by the turns of a chat. Elsewhere by length."""
    sharing = _share_long_prefixes(sequences)
    for group in batches_by_prefix(sequences, max_tokens) if sharing else [list(range(len(sequences)))]:
        own = [sequences[index] for index in group]
        if sharing and _share_long_prefixes(own):
            yield group
        else:  # attention runs on these padded
            yield from (
                [group[n] for n in batch] for batch in batches_by_length([*map(len, own)], max_tokens)
            )


def _share_long_prefixes(sequences: Sequence[list[int]]) -> bool:
    return sum(shared_length(*pair) for pair in pairwise(sorted(sequences))) > LONG_PREFIX * len(sequences)
