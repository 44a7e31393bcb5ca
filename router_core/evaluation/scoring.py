"""Score one answer against its sample, from 0 to 1."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence

from sacrebleu.metrics import CHRF

from router_core.data.calls import called_endpoints
from router_core.data.sample import LETTERS, Format, Sample

# A letter that opens the answer needs punctuation or a line end after it: "A patient ..." chooses nothing.
_OPENING_LETTER = re.compile(r"[\s*(\[]*([A-Z])(?:[*)\]:、。]|\.(?!\w\.)|[ \t]*(?:\n|$))")
_THEN_LETTER = (
    r"(?i:\s+(?:is|ist|est|es)|[是为은])?[\s:*(\[]*([A-Z])(?![A-Za-z0-9'-])"
    r"(?!(?<=[AI]) (?!is\b|because\b|since\b)[a-z])"
)
# "Option A is wrong. The answer is B." chooses B, so these are tried in this order.
_ANNOUNCEMENTS = [
    re.compile(rf"(?i:{words}){_THEN_LETTER}")
    for words in ("answer|antwort|réponse|respuesta|答案|정답|답", "option|choice|选项|选择|选")
]
_CHRF = CHRF()


def chosen_option(answer: str, choices: Sequence[str]) -> str | None:
    """The option that an answer names by its letter, or by quoting that option and no other."""
    text = unicodedata.normalize("NFKC", answer).strip()
    by_letter = dict(zip(LETTERS, choices, strict=False))
    by_text = {unicodedata.normalize("NFKC", c).strip().casefold().rstrip(".。"): c for c in choices}
    if text not in by_letter and (whole := by_text.get(text.casefold().rstrip(".。"))):
        return whole  # before the letters: "E. coli" is not option E
    echoes_options = sum(bool(_OPENING_LETTER.match(line)) for line in text.splitlines()) > 1
    announced = (match for pattern in _ANNOUNCEMENTS for match in pattern.finditer(text))
    for match in (None if echoes_options else _OPENING_LETTER.match(text), *announced):
        if match and match[1] in by_letter:
            return by_letter[match[1]]
    # Longest first, so that "red wine" does not also quote "red".
    options = "|".join(map(re.escape, sorted(filter(None, by_text), key=len, reverse=True)))
    quoted = set(re.findall(rf"(?<![a-z0-9])(?<!\d\.)(?:{options})(?![a-z0-9]|\.\d)", text.casefold()))
    return by_text.get(quoted.pop()) if len(quoted) == 1 else None


def _endpoint(sample: Sample, answer: str) -> float:
    return float(called_endpoints(answer) == called_endpoints(sample.answer))


def _choice(sample: Sample, answer: str) -> float:
    return float(chosen_option(answer, sample.choices) == sample.answer)


def _chrf(sample: Sample, answer: str) -> float:
    return _CHRF.sentence_score(answer, [sample.answer]).score / 100


SCORERS: dict[Format, tuple[str, Callable[[Sample, str], float]]] = {
    "call": ("endpoint", _endpoint),
    "mcq": ("choice", _choice),
    "qa": ("chrf", _chrf),
}


def score_answer(sample: Sample, answer: str) -> tuple[str, float]:
    """The name of the sample's scorer, and the score."""
    name, scorer = SCORERS[sample.format]
    return name, scorer(sample, answer)


def majority_answer(samples: Sequence[Sample]) -> str:
    """The best blind guess for samples of one format: the commonest endpoint, letter or text."""

    def guess(sample: Sample) -> str:
        if sample.format == "call":
            return json.dumps(
                [{"name": name} for name in called_endpoints(sample.answer)], ensure_ascii=False
            )
        return sample.reply[0] if sample.format == "mcq" else sample.answer

    return Counter(sorted(map(guess, samples))).most_common(1)[0][0] if samples else ""
