"""Score a sum by its final number."""

import math
import re
import unicodedata
from fractions import Fraction

from router_core.data.sample import Sample
from router_core.evaluation.boxed import last_boxed
from router_core.evaluation.scorers.exact import exact_match

# An expression in a box, such as x^2+1, stays text.
Result = Fraction | str

_SPELLINGS = [
    (re.compile(pattern), plain)
    for pattern, plain in (
        (r"(?<=\d)(?:[\u00a0\u2009\u202f'\u2019]|\\,|\{,\}|,\\!)(?=\d{3}(?!\d))", ""),
        (r"[\u00bc-\u00be\u2150-\u215e]", r" \g<0>"),  # or one and a half would become 11/2
        ("²", "^2"),
        ("³", "^3"),
        (r"\^\{?\\circ\}?|\\?[$€£¥₹₩%]|\*\*", ""),
        (r"[\u2212\u2013]", "-"),
        (r"(?<=\d)(?=\\[dt]?frac)", " "),
        (r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2"),
    )
]
_NUMBER = re.compile(
    r"""(?P<minus>(?<![A-Za-z\d)\]])-)? (?<![A-Za-z\d^])
    (?: (?:(?P<whole>\d{1,30})\ )? (?P<above>\d{1,30}) [/\u2044] (?P<below>[1-9]\d{0,30}) (?![.,]?\d)
      | (?P<commas>[1-9]\d{0,2} (?:,\d{2}){0,9} (?:,\d{3}){1,9} (?:\.\d{1,30})?) (?!\d)
      | (?P<dots>[1-9]\d{0,2} (?:(?:\.\d{3}){1,9},\d{1,30} | (?:\.\d{3}){2,9})) (?!\d)
      | (?P<spaces>[1-9]\d{0,2} (?:\ \d{3}){1,9} (?:[.,]\d{1,30})?) (?!\d)
      | (?P<plain>(?:\d{1,99} (?:\.\d{1,99} | (?<!,\d),\d{1,9}(?!,?\d))? | (?<![\w.])\.\d{1,99})
                  (?:[eE][+-]?\d{1,2})?) (?!\d)
    )""",
    re.VERBOSE,
)
_HASHES = re.compile(r"(?<!#)#### *+(?!\d+[.):] +\w)(-?\.?\d.*)")  # "#### 1. Add" is a heading
_ANNOUNCED = re.compile(
    r"(?:answer|antwort|réponse|respuesta|resposta|risposta|ответ|đáp án|答案|答え|정답|답)"
    r"(?:(?: finale?)? ?(?:is|ist|lautet|est|es|é|è|là)\b|[\"']? ?[:>是为は은])[:\s]*+"
    r"((?:[^\n.。]|\.(?=\d)){1,200})",
    re.IGNORECASE,
)
_UNIT = re.compile(r"(?:\\? +[^\W\d_]{2,}(?:\^[23])?)*[ .]*")
_LEAD_IN = re.compile(r"\W*+(?:[^\W\d]++\W*+)?\d")  # "Answer: about 7", but not a worked solution


def number_match(sample: Sample, answer: str) -> float:
    """1 if the final numbers agree. A gold answer without a number must be matched exactly."""
    wanted, given = final_result(sample.answer), final_result(answer)
    if wanted is None:
        return exact_match(sample, answer)
    if isinstance(wanted, str):
        return float(wanted in (given, _expression(_plain(answer))))
    if isinstance(given, Fraction) and wanted.denominator > 1:  # 0.333333 is a third
        return float(math.isclose(wanted, given, rel_tol=1e-5) and abs(wanted - given) < 1e-5)
    return float(wanted == given)


def final_result(text: str) -> Result | None:
    """The result after ####, in a box, or after "the answer is". Otherwise the last number."""
    text = _plain(text)
    if (stated := _stated(text)) is not None:
        return stated
    results = (said.rpartition("=")[2] for said in _ANNOUNCED.findall(text))
    announced = (_NUMBER.search(result) for result in results if _LEAD_IN.match(result))
    numbers = [*filter(None, announced)] or [*_NUMBER.finditer(text)]
    return _value(numbers[-1]) if numbers else None


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(_plain(text).strip().removesuffix(".")))


def is_sum(gold: str) -> bool:
    """Whether a gold answer is a number, or marks its result. Text that only has a number in it is not."""
    text = _plain(gold).strip()
    last_line = text.rpartition("\n")[2]
    results = [*_ANNOUNCED.findall(last_line)[-1:], *re.findall(r"\d\)? ?=([^=]+)$", last_line)]
    return is_number(gold) or _stated(text) is not None or any(_amount(r) is not None for r in results)


def _amount(text: str) -> Fraction | None:
    """The value of a number that has at most a unit after it."""
    number = _NUMBER.match(text := text.strip())
    return _value(number) if number and _UNIT.fullmatch(text, number.end()) else None


def _plain(text: str) -> str:
    for pattern, plain in _SPELLINGS:
        text = pattern.sub(plain, text)
    return unicodedata.normalize("NFKC", text)


def _stated(text: str) -> Result | None:
    if (lines := _HASHES.findall(text)) and (number := _NUMBER.match(lines[-1])):
        return _value(number)
    if boxed := last_boxed(text):
        amount = None if re.search("=.*[,;].*=", boxed) else _amount(boxed.rpartition("=")[2])
        return _expression(boxed) if amount is None else amount
    return None


def _expression(text: str) -> str:
    return re.sub(r"\s|\\left|\\right|\\[,!]", "", text).replace("\\dfrac", "\\frac")


def _value(number: re.Match[str]) -> Fraction:
    if number["above"]:
        value = int(number["whole"] or 0) + Fraction(int(number["above"]), int(number["below"]))
    elif number["commas"]:
        value = Fraction(number["commas"].replace(",", ""))
    else:
        digits = (number["dots"] or "").replace(".", "") or number["spaces"] or number["plain"]
        value = Fraction(digits.replace(" ", "").replace(",", "."))
    return -value if number["minus"] else value
