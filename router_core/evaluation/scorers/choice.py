"""Score a multiple-choice answer."""

import re
import unicodedata
from collections.abc import Sequence

from router_core.data.sample import LETTERS, Sample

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


def choice_match(sample: Sample, answer: str) -> float:
    return float(chosen_option(answer, sample.choices) == sample.answer)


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
