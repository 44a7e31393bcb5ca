"""Draw a study's rows and split them 0.8/0.1/0.1.

Everything here is decided by hashing, never by position. So row order does not matter, and adding rows does
not move existing ones to another split. In return, the shares hold on average rather than exactly.
"""

import hashlib
import json
import logging
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from router_core.data.sample import Sample, Split, StudySample
from router_core.errors import InputError

logger = logging.getLogger(__name__)

# A group or a question that links rows. A unit is named after its smallest link. Groups sort before
# questions, and in natural order ("g9" before "g10"), so in a growing file the oldest group comes first.
_Link = tuple[bool, int, str]


def draw_samples(
    sources: Mapping[str, Sequence[Sample]], limits: Mapping[str, int | None], seed: int
) -> list[StudySample]:
    """Draw up to `limits[name]` rows per source, assign ids and splits, and shuffle them with `seed`."""
    rows = [
        (source, sample_id, sample)
        for source, samples in sources.items()
        for sample_id, sample in zip(sample_ids(source, samples), samples, strict=True)
    ]
    units = units_of([sample for _, _, sample in rows])

    stated: dict[str, tuple[Split, Sample]] = {}
    for (source, _, sample), unit in zip(rows, units, strict=True):
        if sample.split is None:
            continue
        split, other = stated.setdefault(unit, (sample.split, sample))
        if split != sample.split:
            raise InputError(
                f"{source}: {sample.question[:60]!r} is in the {sample.split} split, but it shares a group "
                f"or question with {other.question[:60]!r} in the {split} split. Put them in the same split, "
                "or set `columns: {split: null}` to split the rows automatically."
            )

    drawn: list[StudySample] = []
    taken: Counter[str] = Counter()
    for (source, sample_id, sample), unit in sorted(
        zip(rows, units, strict=True), key=lambda pair: _hash(seed, "order", pair[0][1])
    ):
        if taken[source] != limits.get(source):
            taken[source] += 1
            split = stated[unit][0] if unit in stated else _split(seed, unit)
            values = vars(replace(sample, split=split))
            drawn.append(StudySample(**values, sample_id=sample_id, source=source, unit=unit))
    for source, limit in limits.items():
        if limit and taken[source] < limit:
            logger.info("%s has %d rows, fewer than its limit of %d", source, taken[source], limit)
    return drawn


def _hash(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def _split(seed: int, unit: str) -> Split:
    share = int(_hash(seed, "split", unit), 16) / 16**16
    return "train" if share < 0.8 else "validation" if share < 0.9 else "test"


def sample_ids(source: str, samples: Sequence[Sample]) -> list[str]:
    """A unique id for each row of a source: the row's own id if that is unique, else a content hash."""
    ids = Counter(sample.id for sample in samples)
    # Labels are not part of the hash, so a relabelled file gives the same rows in the same order.
    contents = [_hash(s.question, s.answer, s.choices, s.history, s.tools) for s in samples]
    rows_by_name = defaultdict(list)
    for row, (sample, content) in enumerate(zip(samples, contents, strict=True)):
        own = sample.id
        rows_by_name[content if own is None else own if ids[own] == 1 else f"{own}~{content}"].append(row)

    names = [""] * len(samples)
    for name, rows in rows_by_name.items():
        rows.sort(key=lambda row: _hash(vars(samples[row])))
        for repeat, row in enumerate(rows):
            names[row] = f"{name}~{repeat}" if repeat else name
    return [f"{source}:{name}" for name in names]


def plain_form(question: str) -> str:
    """Normalise case, whitespace and Unicode form, so that repeats of a question compare equal."""
    return " ".join(unicodedata.normalize("NFKC", question).casefold().split())


def units_of(samples: Sequence[Sample]) -> list[str]:
    """Each row's unit: an id shared by all rows that are linked through groups or repeated questions."""
    parents: dict[_Link, _Link] = {}

    def root(link: _Link) -> _Link:
        while (parent := parents.get(link, link)) != link:
            parents[link] = parents.get(parent, parent)
            link = parent
        return link

    questions: list[_Link] = [(True, 0, plain_form(sample.question)) for sample in samples]
    for sample, question in zip(samples, questions, strict=True):
        if sample.group is not None:
            first, second = sorted([root((False, len(sample.group), sample.group)), root(question)])
            parents[second] = first
    return [_hash(root(question)) for question in questions]
