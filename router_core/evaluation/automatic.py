"""Choose the scorers for one source, from its gold answers."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from router_core.data.calls import read_calls
from router_core.data.reasoning import split_reasoning
from router_core.data.sample import Format, Sample
from router_core.evaluation.scorers.exact import plain_label
from router_core.evaluation.scorers.number import is_number, is_sum

_MOST = 0.9  # a few odd rows do not change the kind of a source
_LABEL_WORDS, _LABEL_BYTES = 5, 64
_NUMBERED_CLASSES = 10  # more different numbers than this are results, not labels
_PADDED = re.compile(r"0\d+")  # as in a postcode, where 0123 is not 123


def choose_scorers(samples: Sequence[Sample]) -> dict[Format, str]:
    """The name of a built-in scorer for each format that occurs."""
    answers: dict[Format, list[str]] = defaultdict(list)
    for sample in samples:
        answers[sample.format].append(split_reasoning(sample.answer)[1])
    return {format: _choose(format, answers[format]) for format in sorted(answers)}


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
