"""Choose the scorers for one source, from its gold answers."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from router_core.data.calls import read_calls
from router_core.data.reasoning import split_reasoning
from router_core.data.sample import Format, Sample
from router_core.evaluation.scorers.exact import plain_label
from router_core.evaluation.scorers.number import is_number, is_sum

_MOST = 0.9  # a few odd rows do not change the kind of a source
_LABEL_WORDS, _LABEL_BYTES = 5, 64
_NUMBERED_CLASSES = 10  # more different numbers than this are results, not labels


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
    distinct = len(set(map(plain_label, answers)))
    are_labels = 2 * distinct <= len(answers) and _most(_is_short, answers)
    are_classes = are_labels and distinct <= _NUMBERED_CLASSES and _most(is_number, answers)
    if _most(is_sum, answers) and not are_classes:
        return "number"
    return "exact" if are_labels else "chrf"


def _is_short(answer: str) -> bool:
    return len(answer.split()) <= _LABEL_WORDS and len(answer.encode(errors="replace")) <= _LABEL_BYTES


def _most(test: Callable[[str], bool], answers: Sequence[str]) -> bool:
    return sum(map(test, answers)) >= _MOST * len(answers)
