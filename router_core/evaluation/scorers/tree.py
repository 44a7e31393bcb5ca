"""Score a bracketed parse, such as [IN:SET_ALARM [SL:TIME at 7 ] ] or (set_alarm (time "7"))."""

import re
import unicodedata

from router_core.data.sample import Sample
from router_core.evaluation.replies import code_of, unfenced
from router_core.evaluation.scorers.exact import exact_match

_MAX_DEPTH = 200
_UNSPACED = r"\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese need no spaces
_TOKENS = {
    # In square brackets the words are the user's own, which may have a stray quote or parenthesis.
    "[]": re.compile(rf"[\[\]{_UNSPACED}]|[^\s\[\]{_UNSPACED}]+"),
    "()": re.compile(rf'"(?:[^"\\]|\\.){{0,1000}}+"|[(){_UNSPACED}]|[^\s(){_UNSPACED}]+'),
}
_OPENING = re.compile(
    r"""[(\[]\s*+
    (?: [^\W\d_]++[:_]\w                                          # a label such as IN:STOP or set_alarm
      | [^\s()\[\],]++ \s*+ (?:[^\W\d_]++\s*+)?                   # or any label, at most one plain word,
        (?:[^\s()\[\]]*[$:_.\d"][^\s()\[\]]*+\s*+(?:\w\s++)?){0,4}  # a few names or values,
        [(\[] )                                                   # and another bracket
    """,
    re.VERBOSE,
)


def tree_match(sample: Sample, answer: str) -> float:
    """1 if labels, words and nesting agree. A gold answer that is no tree must be matched exactly."""
    if (wanted := _read(unfenced(sample.answer))) is None:
        return exact_match(sample, answer)
    return float(wanted == _read(code_of(answer)))


def is_bracketed(sample: Sample) -> bool:
    return _read(unfenced(sample.answer)) is not None


def is_parse(sample: Sample) -> bool:
    """Unlike a remark in brackets, such as (see the manual)."""
    return bool(_OPENING.match(unfenced(sample.answer)[:200])) and is_bracketed(sample)


def _read(text: str) -> str | None:
    """One spelling for all that mean the same. Case counts only in quotes, and slots have no order."""
    text = unicodedata.normalize("NFKC", text)
    if (brackets := text[:1] + text[-1:]) not in _TOKENS:
        return None
    open_nodes: list[list[str]] = [[]]
    for token in _TOKENS[brackets].findall(text):
        if token == brackets[0] and len(open_nodes) <= _MAX_DEPTH:
            open_nodes.append([])
        elif token == brackets[0] or len(open_nodes) == 1:
            return None
        elif token == brackets[1]:
            parts = sorted(open_nodes.pop(), key=lambda part: part if part.startswith("sl:", 1) else "")
            open_nodes[-1].append(brackets[0] + " ".join(parts) + brackets[1])
        else:
            open_nodes[-1].append(token if token.startswith('"') else token.casefold())
    return " ".join(open_nodes[0]) if len(open_nodes) == 1 else None
