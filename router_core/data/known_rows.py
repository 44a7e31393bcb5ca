"""Recognise the rows of an earlier run by their hashes, whichever file or position they now have."""

import logging
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace

from router_core.data.sample import SPLITS, Sample, Split, StudySample
from router_core.data.units import short_hash

logger = logging.getLogger(__name__)

_PROMPT_DIGITS, _ANSWER_DIGITS = 14, 6
KnownSplits = Mapping[Split, Sequence[str]]  # each split's row hashes


def row_hash(sample: Sample) -> str:
    """A hash of the prompt, then one of the answer. So a corrected row differs only in its end."""
    prompt = short_hash(sample.history, sample.question, sample.choices, sample.tools, sample.tool_turns)
    return prompt[:_PROMPT_DIGITS] + short_hash(sample.answer, sample.message)[:_ANSWER_DIGITS]


def prompt_part(row: str) -> str:
    return row[:_PROMPT_DIGITS]


def has_answer(row: str) -> bool:
    return len(row) > _PROMPT_DIGITS


def prompts_of(rows: Iterable[str]) -> set[str]:
    return set(map(prompt_part, rows))


def new_rows_in_train(
    rows: Sequence[StudySample], known: KnownSplits, pinned: Container[str]
) -> list[StudySample]:
    """All units with a new prompt, except those of the `pinned` ids, whose files state a split."""
    prompts = prompts_of(name for own in known.values() for name in own)
    units = {row.unit for row in rows if prompt_part(row_hash(row)) not in prompts}
    units -= {row.unit for row in rows if row.sample_id in pinned}
    return [replace(row, split="train") if row.unit in units else row for row in rows]


def keep_splits(rows: Sequence[StudySample], known: KnownSplits) -> list[StudySample]:
    """A known prompt keeps its split. A new row joins the known rows of its unit, held-out ones first.

    A stock opening such as "Hi" occurs in many units and splits. It decides nothing, and follows its chat.
    """
    hashes, splits, units = [*map(row_hash, rows)], defaultdict(set), defaultdict(set)
    for known_split in SPLITS:
        for name in known[known_split]:
            for key in (name, prompt_part(name)):
                splits[key].add(known_split)
    for row, name in zip(rows, hashes, strict=True):
        for key in (name, prompt_part(name)):
            units[key].add(row.unit)

    def old_split(key: str) -> Split | None:
        return next(iter(splits[key])) if len(splits[key]) == len(units[key]) == 1 else None

    own = [old_split(name) or old_split(prompt_part(name)) for name in hashes]
    of_unit: dict[str, Split] = {}
    for row, split in zip(rows, own, strict=True):
        if split:
            of_unit[row.unit] = max(split, of_unit.get(row.unit, split), key=SPLITS.index)
    kept = [
        replace(row, split=split or of_unit.get(row.unit, row.split))
        for row, split in zip(rows, own, strict=True)
    ]
    if moved := [new for old, new in zip(rows, kept, strict=True) if old.split != new.split]:
        logger.info(
            "%d rows get the split that they, or a repeat of them, had before. One is %r, in %s.",
            len(moved),
            moved[0].question[:60],
            moved[0].split,
        )
    return kept
