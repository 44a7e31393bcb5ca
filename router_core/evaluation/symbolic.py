"""Compare results in LaTeX with math-verify, in bounded work and without a clock.

Its timeouts use `signal.alarm`, which works only in the main thread and makes a score depend on the machine.
So they are off. Instead it parses only small expressions, and compares them with numbers in place of their
variables, which leaves it nothing to simplify or solve. Its reader of plain text uses `eval`, so it is off.
"""

import logging
import math
import re
import threading
import zlib
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

from router_core.evaluation.replies import nesting

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its timeouts are off

_LOCK = threading.Lock()  # the parser's tables and mpmath's precision are global
_LATEX = LatexExtractionConfig(
    boxed_match_priority=0,
    # Its units include letters, so that 2t would equal 2.
    normalization_config=LatexNormalizationConfig(units=False, malformed_operators=True, boxed="last"),
)
_MAX_LENGTH, _MAX_NESTING, _MAX_POWER, _MAX_VALUE = 160, 4, 1000, 10**300
# Every integer up to _MAX_VALUE stays exact, and the spare digits take the rounding errors.
_DIGITS, _WORKING_DIGITS = 310, 350

# The parser computes others, such as \binom and \det, as it reads them.
_COMMANDS = re.compile(
    r"\\(?:(?:begin|end)\{[pb]?matrix\}|sqrt\[\d\]|\\|(?:frac|sqrt(?! *\[)|pi|infty|cdot|times|div|pm"
    r"|ln|log|(?:arc)?(?:sin|cos|tan)|cot|sec|csc|cup|cap|in|[lgn]eq?|[lg]t|emptyset"
    r"|alpha|beta|theta|phi|lambda|mu|sigma|omega)(?![A-Za-z]))"
)
_SMALL_POWER = re.compile(r"(?<![A-Za-z\\])[a-df-z]\^(?:\d|\{\d\})(?![\d.])")
_EXPONENT = re.compile(r"\^ ?(\{(?:[^{}^!]|\{[^{}^!]*\})*\}|\([^()^!]*\)|[\d.]+|[a-z]|\\pi)(?! *[!^])")
_FACTORIAL = re.compile(r"(?:[\da-z]|\([\w +-]*\))!")
_UNREAD = re.compile(r"\\[A-Za-z]|[A-Za-z]{4}|\d{31}|[\d.][eE][+-]?\d{3}|\| *[_^]|(?:\|.*){5}|([-+] *){3}")


def constant(latex: str) -> Fraction | None:
    """The value of an expression that is one real number."""
    with _LOCK:
        tree = _parse(latex)
        if not isinstance(tree, sympy.Expr) or tree.is_Matrix or tree.free_symbols:
            return None
        value = _numeric(tree, 1)
        return Fraction(value.p, value.q) if isinstance(value, sympy.Rational) else None


def equivalent(wanted: str, given: str) -> bool:
    """Whether two expressions, equations, sets, intervals, tuples or matrices agree."""
    with _LOCK:
        trees = _parse(wanted), _parse(given)
        for sign in (1, -1):  # x and |x| agree on positive numbers
            gold, own = (_numeric(tree, sign) for tree in trees)
            if gold is None or own is None or not verify(gold, own, timeout_seconds=None):
                return False
        return True


@lru_cache(maxsize=1024)
def _parse(latex: str) -> Any:
    if not _is_small(latex):
        return None
    found = parse(f"\\boxed{{{latex}}}", [_LATEX], "no_fallback", "first_match", parsing_timeout=None)
    return found[0] if found else None


def _is_small(latex: str) -> bool:
    """The parser orders the ends of an interval and the members of a set, and computes them for that."""
    if len(latex) > _MAX_LENGTH or nesting(latex) > _MAX_NESTING or _UNREAD.search(_COMMANDS.sub(" ", latex)):
        return False
    latex = _SMALL_POWER.sub("x", latex)
    exponents = _EXPONENT.findall(latex)
    numbers = re.findall(r"[\d.]+", " ".join(exponents))
    power = math.prod(10 ** len(number) if "." in number else max(int(number), 1) for number in numbers)
    has_tower = len(exponents) < latex.count("^") or len(_FACTORIAL.findall(latex)) < latex.count("!")
    return not has_tower and power <= _MAX_POWER


def _numeric(tree: Any, sign: int) -> Any:
    """The tree with a rational or complex number for each expression. None if one has no such value."""
    try:
        return _with_numbers(tree, sign)
    except (ArithmeticError, AttributeError, TypeError, ValueError):
        return None


def _with_numbers(node: Any, sign: int) -> Any:
    if isinstance(node, sympy.MatrixBase):
        return node.applyfunc(lambda entry: _with_numbers(entry, sign))
    if isinstance(node, sympy.Expr):
        real, imaginary = map(_rounded, _value(node, sign).as_real_imag())
        return real + imaginary * sympy.I if imaginary else real
    if isinstance(node, sympy.Rel):
        return _relation(node, sign)
    # The parser's sets and chains of relations remember the order in which they were written.
    parts = getattr(node, "_unsorted_args", node.args)
    return node.func(*(_with_numbers(part, sign) for part in parts)) if parts else node


def _relation(node: Any, sign: int) -> Any:
    """A variable against a constant stays, as in x < 2. Other relations count by their sides' difference."""
    for own in (node, node.reversed):
        if own.lhs.is_Symbol and not own.rhs.free_symbols:
            return own.func(own.lhs, _with_numbers(own.rhs, sign), evaluate=False)
    node = node.reversed if node.rel_op in (">", ">=") else node
    gap = _value(node.lhs, sign) - _value(node.rhs, sign)
    gap = abs(gap) if node.rel_op in ("==", "!=") else gap
    return sympy.Eq(
        sympy.Symbol(node.rel_op), _with_numbers(gap.evalf(_WORKING_DIGITS), sign), evaluate=False
    )


def _value(node: Any, sign: int) -> Any:
    """In floating point and from the leaves up, so that no step gets a huge argument."""
    if node.is_Symbol:
        spread = sympy.Rational(zlib.crc32(node.name.encode()), 2**32)
        node = {"i": sympy.I, "e": sympy.E}.get(node.name, sign * (1 + spread))
    elif node.is_Float:
        node = sympy.Rational(str(node))  # 0.1 is a tenth, not the nearest binary fraction
    elif node.args:
        node = node.func(*(_value(part, sign) for part in node.args))
    value = node.evalf(_WORKING_DIGITS)
    if value not in (sympy.oo, -sympy.oo) and not abs(value) <= _MAX_VALUE:
        raise OverflowError
    return value


def _rounded(value: Any) -> Any:
    if value.is_infinite:
        return value
    return sympy.Rational(str(value.evalf(_DIGITS))) if abs(value) * _MAX_VALUE > 1 else sympy.S.Zero
