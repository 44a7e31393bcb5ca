"""Read one cell as a column's name, text, a list, an object, or true or false, however it is stored."""

import ast
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from router_core.data.json_files import decoded
from router_core.data.rows import within_limits
from router_core.errors import InputError

# A row's values, as {field: {column: value}}. Several columns can fill one field.
Cells = dict[str, dict[str, Any]]

_PAIRS = (
    "true/false t/f yes/no y/n 1/0 +1/-1 1.0/0.0 +1.0/-1.0 good/bad desirable/undesirable chosen/rejected "
    "correct/incorrect right/wrong pass/fail like/dislike up/down thumbs_up/thumbs_down 👍/👎 ✓/✗ 是/否 "
    "wahr/falsch vrai/faux verdadero/falso"  # as Excel saves them in German, French and Spanish
)
_BOOLEANS = {word: word == pair.split("/")[0] for pair in _PAIRS.split() for word in pair.split("/")}
_MISSING = ("null", "none", "nan", "na", "n/a", "#n/a", "<na>")
_PYTHON_LITERAL = re.compile(r"\s*[\[{][\[{(\s]*(?:['\"]|True|False)")
# NumPy prints an array without commas, and Python would join its texts into one.
_NUMPY = re.compile(
    r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\]}])(\s+(?=['"\[{]|array\())?|array(?=\()|,\s*dtype=[^)]*"""
)


def value_of(cells: Cells, field: str) -> Any:
    """The first of a field's cells that is filled."""
    return next((value for value in cells.get(field, {}).values() if not is_blank(value)), None)


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_missing(value: Any) -> bool:
    """Whether a cell is blank, or has a word such as NaN for a value. Not for answers: NA may be one."""
    return is_blank(value) or (isinstance(value, str) and value.strip().lower() in _MISSING)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        raise InputError("a column holds bytes. Store it as text.")
    return "" if is_blank(value) else as_json(value) if isinstance(value, bool | list | dict) else str(value)


def as_boolean(value: Any) -> bool | None:
    """None if the value is no usual spelling of true or false."""
    return _BOOLEANS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def as_number(value: Any) -> float | None:
    """A decimal comma is read as a point."""
    try:
        return float(str(value).replace(",", "."))
    except ValueError:
        return None


def unquoted(value: Any) -> str | None:
    """The text inside a JSON string that was encoded once more. None for any other value."""
    if not (isinstance(value, str) and value.lstrip().startswith('"')):
        return None
    try:
        return str(json.loads(value))
    except ValueError:
        return None


def structure(value: Any) -> Any:
    """Parse a list or an object from text: JSON, JSON encoded twice, or a literal of Python or NumPy.

    Any other value is returned unchanged.
    """
    if not (isinstance(value, str) and value.lstrip().startswith(('"', "[", "{"))):
        return value
    text = unquoted(value) or value
    if not isinstance(found := decoded(text), str):
        return found
    if not _PYTHON_LITERAL.match(text):
        return value
    try:
        with warnings.catch_warnings(action="ignore"):  # about unknown escapes
            found = json.loads(json.dumps(ast.literal_eval(_NUMPY.sub(_with_comma, text).strip())))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value
    return within_limits(found, "a cell's list or object")


def _with_comma(found: re.Match[str]) -> str:
    return (found[1] or "") + ("," if found[2] else "")


def nested(field: str, value: Any, *kinds: type) -> Any:
    """Parse a cell that must hold a list or an object."""
    empty = is_blank(value) or (isinstance(value, str) and value.strip() == "null")
    found = kinds[0]() if empty else structure(value)
    if not isinstance(found, kinds):
        expected = " or ".join("an array" if kind is list else "an object" for kind in kinds)
        raise InputError(
            f"{field} must be {expected} in JSON, not {as_text(value)[:80]!r}. {ignore_hint(field)}"
        )
    return found


def without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all rows, so a call would get every other call's arguments."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def ignore_hint(field: str) -> str:
    return f"To ignore the column, pass --column {field}= or set `columns: {{{field}: null}}`."


@lru_cache(maxsize=4096)
def folded_name(column: str) -> str:
    """Normalise a column name: ignore letter case, spaces and separators."""
    return re.sub(r"[\s_\-().:\u200b\ufeff]", "", unicodedata.normalize("NFKC", column)).casefold()


def named(names: Sequence[str], found: Sequence[str]) -> list[str]:
    columns = []
    for name in map(folded_name, names):
        matches = [column for column in found if folded_name(column) == name]
        if len(matches) > 1:
            raise InputError(f"the columns {matches} differ only in case or spaces. Keep one of them.")
        columns += matches
    return columns
