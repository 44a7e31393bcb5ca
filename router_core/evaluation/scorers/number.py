"""Score a sum by its final number or expression."""

import math
import re
import unicodedata
from fractions import Fraction

from router_core.data.sample import Sample
from router_core.evaluation.replies import NEXT_QUESTION, last_boxed, unfenced
from router_core.evaluation.scorers.exact import exact_match

# An expression, such as x^2+1, is LaTeX.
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
        (r"\^\{(\d)\}(?!\d)", r"^\1"),
        (r"\\[dt]frac", r"\\frac"),
        (r"\\frac(\d)(\d)", r"\\frac{\1}{\2}"),
        (r"\\(?:left|right)(?![a-z])|\\[,;!]", ""),
        (r"π|(?<=\d)pi\b", r"\\pi "),
        (r"(?:√|(?<![\\A-Za-z])sqrt|\\sqrt(?=\d))(?:\(([^()]{1,99})\)|(\d{1,30}))", r"\\sqrt{\1\2}"),
        ("√", r"\\sqrt"),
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

_NAMED = r"\\(?:frac|sqrt|pi|infty|ln|log|(?:arc)?(?:sin|cos|tan))(?![A-Za-z])"
_TERM = (
    rf"{_NAMED}|\\(?:cdot|times|div|pm|theta)|[\d{{}}()^_+*/×-]|(?<=sqrt)\[\d\]|\.(?=\d)"
    r"|(?<![A-Za-z\\])[a-z](?![A-Za-z])| (?!\()|(?<=[+*/-]) "
)
_FORMULA = re.compile(rf"(?:{_TERM})++")
_STATEMENT = re.compile(rf"(?:{_TERM}|[ ,=<>|\[\]]|\\(?:[{{}}]|cup|[lg]eq?\b))++")
_SYMBOLIC = re.compile(rf"{_NAMED}|[\w)}}]\^|(?<![A-Za-z])[a-z] ?\+ ?\w|\w ?\+ ?\d*+[a-z]\b|\d[a-z] ?- ?\d")
_PAIR = re.compile(r"\( ?-?\d[^()]*,[^()]*[)\]]|\[ ?-?\d[^()]*,[^()]*\)")
_LAST_UNIT = re.compile(r"(?<=[\d}])\\? +(?:(?:[^\W\d_]{2,}+|m/s|m(?=\^))(?:\^[23])? *+)++$|(?<=\d)m\^[23]$")
_ASKED = re.compile(r"\n[^\n?]*+\?[ \t\r]*+(?=\n|$)")
_MAX_FORMULA = 200


def number_match(sample: Sample, answer: str) -> float:
    """1 if the final results agree. A gold answer without one must be matched exactly."""
    if (wanted := final_result(sample.answer)) is None:
        return exact_match(sample, answer)
    given = [final_result(answer)]
    if isinstance(wanted, str) and _stated(text := _own_part(answer)) is None:
        # Where an expression is wanted, 2x is not the number 2 with a unit.
        said = (_ANNOUNCED.findall(text) or [text])[-1]
        formulas = [found for found in _STATEMENT.findall(said[-_MAX_FORMULA:]) if re.search(r"\w", found)]
        given += [text, *map(_expression, formulas[-1:])]
    return float(any(_same(wanted, own) for own in given if own is not None))


def _same(wanted: Result, given: Result) -> bool:
    if isinstance(wanted, Fraction) and isinstance(given, Fraction):
        if wanted.denominator > 1:  # 0.333333 is a third
            return abs(wanted - given) < 1e-5 and math.isclose(wanted, given, rel_tol=1e-5)
        return wanted == given
    gold, own = str(wanted), str(given)
    if "=" not in gold and not re.search("=.*[,;].*=", own[:_MAX_FORMULA]):
        own = own.rpartition("=")[2].strip()
    elif "=" not in own and gold.count("=") == 1:
        gold = re.sub(r"^\w(?:\(\w\))? ?= ?", "", gold)
    if "".join(gold.split()) == "".join(own.split()):
        return True
    if (gold + own).isalpha():  # words, which as products would equal their anagrams
        return gold.lower() == own.lower()

    from router_core.evaluation.symbolic import constant, equivalent  # slow to import

    first = wanted if isinstance(wanted, Fraction) else constant(gold)
    second = given if isinstance(given, Fraction) else constant(own)
    return equivalent(gold, own) if first is None or second is None else _same(first, second)


def final_result(text: str) -> Result | None:
    """The result after ####, in a box, or after "the answer is". Otherwise the last number or expression."""
    text = _own_part(text)
    if (stated := _stated(text)) is not None:
        return stated
    if _is_expression(text):
        return _result(text)
    results = [said.rpartition("=")[2].strip() for said in _ANNOUNCED.findall(text)]
    if results and re.fullmatch(r"-?\\(?:pi|infty)", results[-1]):  # these have no digit to find them by
        return results[-1]
    announced = (_NUMBER.search(result) for result in results if _LEAD_IN.match(result))
    numbers = [*filter(None, announced)] or [*_NUMBER.finditer(text)]
    return _around(numbers[-1]) if numbers else None


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(_plain(text).strip().removesuffix(".")))


def is_sum(gold: str) -> bool:
    """Whether a gold answer is a number, or marks its result. Text that only has a number in it is not."""
    last_line = _plain(gold).strip().rpartition("\n")[2]
    results = [*_ANNOUNCED.findall(last_line)[-1:], *re.findall(r"\d\)? ?=([^=]+)$", last_line)]
    ends_in_result = any(_amount(r) is not None or _is_expression(_expression(r)) for r in results)
    return is_number(unfenced(gold)) or is_mathematics(gold) or ends_in_result


def is_mathematics(gold: str) -> bool:
    """Whether a gold answer is an expression, or has its result after #### or in a box."""
    text = _own_part(gold)
    return _is_expression(text) or _stated(text) is not None


def _is_expression(text: str) -> bool:
    is_formula = len(text) <= _MAX_FORMULA and text.count("=") < 2 and _STATEMENT.fullmatch(text)
    return bool(is_formula and (_SYMBOLIC.search(_expression(text)) or _PAIR.fullmatch(text)))


def _own_part(reply: str) -> str:
    """The plain text, up to a question that the model makes up after it has given a result."""
    text = _plain(unfenced(reply)).strip()
    if (hashes := _HASHES.search(text)) and (asked := _ASKED.search(text, hashes.end())):
        text = text[: asked.start()]
    start = 0
    for question in NEXT_QUESTION.finditer(text):
        part, start = text[start : question.start()].rstrip(), question.start()
        if _stated(part) is not None or _ANNOUNCED.search(part) or re.search(r"\d\D{0,30}$", part[-31:]):
            text = text[:start].rstrip()
            break
    return text[2:-2].strip() if text[:2] + text[-2:] in (r"\(\)", r"\[\]") else text.removesuffix(".")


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
        return _around(number)
    return _result(boxed) if (boxed := last_boxed(text)) else None


def _result(text: str) -> Result:
    """The number that a formula ends in, unless it is part of an equation such as x + y = 1, or of a list."""
    left, _, right = text[-_MAX_FORMULA:].rpartition("=")
    is_equation = re.search(r"=.*[,;]|(?<![A-Za-z\\])[a-z] ?[-+^]|[-+\d] ?[a-z]\b", left)
    amount = None if is_equation or len(text) > _MAX_FORMULA else _amount(right)
    return _expression(text) if amount is None else amount


def _around(number: re.Match[str]) -> Result:
    r"""A number's value, or the expression that it is part of: the 6 of 6\pi is not the result."""
    start, end = max(0, number.start() - _MAX_FORMULA), number.end() + _MAX_FORMULA
    for formula in _FORMULA.finditer(number.string, start, end):
        if formula.start() < number.end() <= formula.end():
            text = _expression(re.sub(r"^ *[a-z] (?=\d)| a $", "", formula[0]))  # "a" and "y" are also words
            if _SYMBOLIC.search(text) and not text.startswith("^"):
                return text
    return _value(number)


def _expression(text: str) -> str:
    text = text.strip(" ,.")
    return _LAST_UNIT.sub("", text) if len(text) <= _MAX_FORMULA else text


def _value(number: re.Match[str]) -> Fraction:
    if number["above"]:
        value = int(number["whole"] or 0) + Fraction(int(number["above"]), int(number["below"]))
    elif number["commas"]:
        value = Fraction(number["commas"].replace(",", ""))
    else:
        digits = (number["dots"] or "").replace(".", "") or number["spaces"] or number["plain"]
        value = Fraction(digits.replace(" ", "").replace(",", "."))
    return -value if number["minus"] else value
