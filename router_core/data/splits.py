"""Draw a study's rows and split them 0.8/0.1/0.1.

Everything here is decided by hashing, never by position. So row order does not matter, and adding rows does
not move existing ones to another split. In return, the shares hold on average rather than exactly.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from router_core.data.sample import SPLITS, Sample, Split, StudySample
from router_core.data.units import SplitRule, short_hash, units_of
from router_core.errors import InputError

logger = logging.getLogger(__name__)

_MIN_HELD_OUT = 0.05  # of the units, in each of the two held-out splits


def draw_samples(
    sources: Mapping[str, Sequence[Sample]],
    limits: Mapping[str, int | None],
    seed: int,
    rule: SplitRule = "conversations",
) -> list[StudySample]:
    """Draw up to `limits[name]` rows per source, assign ids and splits, and shuffle them with `seed`."""
    rows = [
        (source, sample_id, sample)
        for source, samples in sources.items()
        for sample_id, sample in zip(sample_ids(source, samples), samples, strict=True)
    ]
    units = units_of([sample for _, _, sample in rows], rule)
    stated = _stated_splits([(source, sample) for source, _, sample in rows], units, rule)

    drawn = []
    taken: Counter[str] = Counter()
    for row, unit in sorted(zip(rows, units, strict=True), key=lambda p: short_hash(seed, "order", p[0][1])):
        if taken[row[0]] != limits.get(row[0]):
            taken[row[0]] += 1
            drawn.append((*row, unit))
    for source, limit in limits.items():
        if limit and taken[source] < limit:
            logger.info("%s has %d rows, fewer than its limit of %d", source, taken[source], limit)

    splits = stated | _hashed_splits({unit for *_, unit in drawn} - stated.keys(), seed)
    if rule == "conversations" and not stated:
        splits |= _fill_held_out(splits)
    return [
        StudySample(
            **vars(replace(sample, split=splits[unit])), sample_id=sample_id, source=source, unit=unit
        )
        for source, sample_id, sample, unit in drawn
    ]


def _stated_splits(
    rows: Sequence[tuple[str, Sample]], units: Sequence[str], rule: SplitRule
) -> dict[str, Split]:
    """The splits that the files give. A repeat of a held-out question is held out too."""
    splits: dict[str, Split] = {}
    firsts: dict[str | None, Sample] = {}  # of the rows whose splits must agree
    for (source, sample), unit in zip(rows, units, strict=True):
        if sample.split is None:
            continue
        splits[unit] = max(sample.split, splits.get(unit, "train"), key=SPLITS.index)
        tie = unit if rule == "questions" else sample.group
        if tie is not None and (other := firsts.setdefault(tie, sample)).split != sample.split:
            raise InputError(
                f"{source}: {sample.question[:60]!r} is in the {sample.split} split, but it shares a group "
                f"or question with {other.question[:60]!r} in the {other.split} split. Put them in the same "
                "split, or set `columns: {split: null}` to split the rows automatically."
            )
    moved = [s for (_, s), unit in zip(rows, units, strict=True) if s.split not in (None, splits.get(unit))]
    if moved:
        logger.warning(
            "%d rows repeat a question of the validation or test split, so they join it there. One is %r.",
            len(moved),
            min(sample.question for sample in moved)[:60],
        )
    return splits


def _hashed_splits(units: set[str], seed: int) -> dict[str, Split]:
    """Ordered by their hash, so the training units come first."""
    shares = sorted((int(short_hash(seed, "split", unit), 16) / 16**16, unit) for unit in units)
    return {unit: SPLITS[(share >= 0.8) + (share >= 0.9)] for share, unit in shares}


def _fill_held_out(splits: dict[str, Split]) -> dict[str, Split]:
    """In a small file, chance can leave a split almost empty. It then takes units from the largest one."""
    units = {split: [unit for unit in splits if splits[unit] == split] for split in SPLITS}
    moved = {}
    for split in SPLITS if len(splits) >= len(SPLITS) else ():
        while len(units[split]) < max(1, int(_MIN_HELD_OUT * len(splits))):
            units[split].append(max(units.values(), key=len).pop())
            moved[units[split][-1]] = split
    return moved


def sample_ids(source: str, samples: Sequence[Sample]) -> list[str]:
    """A unique id for each row of a source: the row's own id if that is unique, else a content hash."""
    ids = Counter(sample.id for sample in samples)
    # Labels are not part of the hash, so a relabelled file gives the same rows in the same order.
    contents = [
        short_hash(s.question, s.answer, s.choices, s.history, s.tools, *s.tool_turns) for s in samples
    ]
    rows_by_name = defaultdict(list)
    for row, (sample, content) in enumerate(zip(samples, contents, strict=True)):
        own = sample.id
        rows_by_name[content if own is None else own if ids[own] == 1 else f"{own}~{content}"].append(row)

    names = [""] * len(samples)
    for name, rows in rows_by_name.items():
        if len(rows) > 1:
            rows.sort(key=lambda row: short_hash(_labelled_content(samples[row])))
        for repeat, row in enumerate(rows):
            names[row] = f"{name}~{repeat}" if repeat else name
    return [f"{source}:{name}" for name in names]


def _labelled_content(sample: Sample) -> dict[str, object]:
    """`tool_turns` and `message` count only if they are filled. The ids in stored runs depend on that."""
    return {
        name: value for name, value in vars(sample).items() if value or name not in ("tool_turns", "message")
    }
