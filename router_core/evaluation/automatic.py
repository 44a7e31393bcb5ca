"""Choose the scorers for one source, from its gold answers."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from router_core.data.calls import read_calls
from router_core.data.reasoning import split_reasoning
from router_core.data.sample import Format, Sample
from router_core.evaluation.replies import unfenced
from router_core.evaluation.scorers.exact import plain_label
from router_core.evaluation.scorers.json_value import is_json
from router_core.evaluation.scorers.number import is_mathematics, is_number, is_sum
from router_core.evaluation.scorers.option import is_option
from router_core.evaluation.scorers.tree import is_bracketed, is_parse

_MOST = 0.9  # a few odd rows do not change the kind of a source
_LABEL_WORDS, _LABEL_BYTES = 5, 64
_NUMBERED_CLASSES = 10  # more different numbers than this are results, not labels
_PADDED = re.compile(r"0\d+")  # as in a postcode, where 0123 is not 123
_SQL_OPENING = re.compile(
    r"(?:--[^\n]*+\s*+|/\*.*?\*/\s*+)*+\(?(?:select|with|insert|update|delete|merge|create|alter|drop)\s",
    re.I,
)


class _Structure(NamedTuple):
    shows: Callable[[Sample], bool]
    """Whether a row is beyond doubt of this kind."""
    fits: Callable[[Sample], bool]
    """Whether a row is of this kind, in a source where another row shows it."""


def _shows_sql(sample: Sample) -> bool:
    if not _SQL_OPENING.match(unfenced(sample.answer)):
        return False
    from router_core.evaluation.scorers.sql import is_sql  # slow to import

    return is_sql(sample)


def _fits_sql(sample: Sample) -> bool:
    from router_core.evaluation.scorers.sql import is_statement

    return bool(_SQL_OPENING.match(unfenced(sample.answer))) and is_statement(sample)


_STRUCTURES = {
    "option": _Structure(is_option, is_option),
    "json": _Structure(is_json, is_json),
    "sql": _Structure(_shows_sql, _fits_sql),
    "number": _Structure(lambda row: is_mathematics(row.answer), lambda row: is_sum(row.answer)),
    "tree": _Structure(is_parse, is_bracketed),
}


@dataclass(frozen=True)
class ScorerChoice:
    """Which built-in scorer each row of one source gets."""

    structures: tuple[str, ...]
    """The scorers of the structured answers among the source's text rows. The first that fits counts."""
    others: dict[Format, str]
    """For all other rows, by format."""

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> Self:
        rows: dict[Format, list[Sample]] = defaultdict(list)
        for sample in samples:
            rows[sample.format].append(_without_thinking(sample))
        texts = rows.get("qa", [])
        structures = [name for name, own in _STRUCTURES.items() if any(map(own.shows, texts))]
        others = {}
        for format, own in sorted(rows.items()):
            # Numbers stay in, because the whole source decides whether they are results or labels.
            plain = [row.answer for row in own if _structure(row, structures) in (None, "number")]
            others[format] = _choose(format, plain or [row.answer for row in own])
        if others.get("qa") == "chrf" and not _most(lambda text: not is_sum(text), [r.answer for r in texts]):
            structures = [name for name in _STRUCTURES if name in (*structures, "number")]
        return cls(tuple(structures), others)

    def name(self, sample: Sample) -> str:
        return _structure(_without_thinking(sample), self.structures) or self.others[sample.format]


def count_scorers(samples: Sequence[Sample]) -> dict[Format, Counter[str]]:
    """For each format that occurs, how many of its rows get each built-in scorer."""
    choice = ScorerChoice.of(samples)
    return {
        format: Counter(choice.name(s) for s in samples if s.format == format) for format in choice.others
    }


def choose_scorers(samples: Sequence[Sample]) -> dict[Format, str]:
    """For each format that occurs, the name of the built-in scorer that most of its rows get."""
    return {format: max(sorted(own), key=own.__getitem__) for format, own in count_scorers(samples).items()}


def _without_thinking(sample: Sample) -> Sample:
    return replace(sample, answer=split_reasoning(sample.answer)[1])


def _structure(row: Sample, names: Sequence[str]) -> str | None:
    return next((name for name in names if row.format == "qa" and _STRUCTURES[name].fits(row)), None)


def _choose(format: Format, answers: Sequence[str]) -> str:
    if format == "mcq":
        return "choice"
    if format == "call":
        has_arguments = any(call.arguments for answer in answers for call in read_calls(answer))
        return "call" if has_arguments else "endpoint"
    counts = Counter(map(plain_label, answers))
    repeats = sum(count for count in counts.values() if count > 1)
    are_labels = 2 * repeats > len(answers) and _most(_is_short, answers)
    are_classes = are_labels and len(counts) <= _NUMBERED_CLASSES and _most(is_number, answers)
    are_padded = _most(str.isdecimal, answers) and any(map(_PADDED.fullmatch, answers))
    if _most(is_sum, answers) and not are_classes and not are_padded:
        return "number"
    return "exact" if are_labels or _most(_is_code, answers) else "chrf"


def _is_code(answer: str) -> bool:
    """Such as E11.9, 2.4.1 or card_lost."""
    return _is_short(answer) and answer.isascii() and " " not in answer and bool(re.search(r"[\d_]", answer))


def _is_short(answer: str) -> bool:
    return len(answer.split()) <= _LABEL_WORDS and len(answer.encode(errors="replace")) <= _LABEL_BYTES


def _most(test: Callable[[str], bool], answers: Sequence[str]) -> bool:
    return sum(map(test, answers)) >= _MOST * len(answers)
