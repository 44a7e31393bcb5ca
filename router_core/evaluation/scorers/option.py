"""Score a choice among options that the question itself lists."""

import re

from router_core.data.sample import LETTERS, Sample
from router_core.evaluation.replies import before_next_question, code_of, unfenced
from router_core.evaluation.scorers.choice import chosen_option
from router_core.evaluation.scorers.exact import exact_match, plain_label

_MARKER = re.compile(
    r"(?<![^\s:：?？。])(?:[(\[（]([A-Za-z])[)\]）]|([A-Za-z])(?:[)、．：]|[.:](?=\s|[^\x00-\x7f])))"
)
_LETTER = re.compile(r"[(\[]?([a-z])(?:[)\].:、] ?(.*))?")
_CONCLUSION = re.compile(r"(?i:answer is:?|answer:|####|答案[是为：:]+) ?\(?([A-Z])\)?[.。]?$")


def option_match(sample: Sample, answer: str) -> float:
    """1 if the answer picks the gold answer's option. One that names no option must be matched exactly."""
    options = sample.choices or _options(sample.question)
    if (wanted := sample.answer if sample.choices else _named(sample.answer, options)) is None:
        return exact_match(sample, answer)
    answer = before_next_question(answer)
    given = _named(answer, options) or chosen_option(answer, options) or _named(code_of(answer), options)
    return float(given == wanted)


def is_option(sample: Sample) -> bool:
    return _named(sample.answer, _options(sample.question)) is not None


def _options(question: str) -> list[str]:
    """The last list that runs from A. An option ends at the next one, or with its line."""
    lists: list[list[re.Match[str]]] = []
    for marker in _MARKER.finditer(question):
        letter = marker[1] or marker[2]
        if letter in "Aa":
            lists.append([])
        # The marks must agree, so that the "E." of "(D) E. coli" starts no option.
        for markers in reversed(lists[-2:]):
            first = markers[0] if markers else marker
            own = first[1] or first[2]
            if len(markers) < len(LETTERS) and marker[0] == first[0].replace(
                own, chr(ord(own) + len(markers))
            ):
                markers.append(marker)
                break
    markers = next((found for found in reversed(lists) if len(found) > 1), [])
    ends = [*(marker.start() for marker in markers[1:]), len(question)]
    texts = (question[marker.end() : end].strip() for marker, end in zip(markers, ends, strict=False))
    return [text.partition("\n")[0].strip(" ,;\r") for text in texts]


def _named(text: str, options: list[str]) -> str | None:
    """The option that a text is, or concludes with. Prose that only mentions one names none."""
    if not options:
        return None
    label = plain_label(text := unfenced(text))
    by_letter = dict(zip(LETTERS.lower(), options, strict=False))
    lettered = _LETTER.fullmatch(label)
    option = by_letter.get(lettered[1]) if lettered else None
    if lettered and option and plain_label(lettered[2] or option) == plain_label(option):
        return option
    if conclusion := _CONCLUSION.search(text):
        return by_letter.get(conclusion[1].lower())
    same = [option for option in options if plain_label(option) == label]
    return text if text in same else next(iter(same), None)
