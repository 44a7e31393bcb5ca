"""Match a file's columns to the fields of a sample."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import fields
from itertools import takewhile
from string import ascii_lowercase

from router_core.data.sample import Sample
from router_core.errors import InputError

# The fields of `Sample`, plus a whole chat (`messages`) and a system prompt (`system`).
FIELDS = (*(field.name for field in fields(Sample)), "messages", "system")
JOINABLE = ("question", "choices")

# A column with the field's own name takes priority. Otherwise a file may have only one of these aliases.
_ALIASES = {
    "question": ("prompt", "instruction", "query", "problem", "questions"),
    "answer": ("completion", "output", "response", "solution", "target", "correct answer", "answers"),
    "messages": ("conversations", "conversation"),
    "choices": ("options",),
    "system": ("system prompt",),
    "tools": ("functions",),
}
_CORRECT_OPTION_COLUMNS = (
    "answer key",
    "answer idx",
    "answer index",
    "correct",
    "correct option",
    "correct answer",
    "label",
)
_PASSAGES = ("context", "passage", "paragraph")
_OPTION_SERIES = [
    [f"{prefix}{mark}" for mark in marks]
    for prefixes, marks in (
        (("", "op", "option", "choice", "answer"), ascii_lowercase),
        (("option", "choice", "answer"), range(1, 27)),
        (("option", "choice"), range(26)),
    )
    for prefix in prefixes
]


def plain_name(column: str) -> str:
    """Normalise a column name: ignore letter case, spaces and separators."""
    return re.sub(r"[\s_\-().:\u200b\ufeff]", "", unicodedata.normalize("NFKC", column)).casefold()


def match_columns(found: Sequence[str], mapping: Mapping[str, list[str] | None]) -> dict[str, list[str]]:
    """Return the columns for each field: those given in `mapping`, or else those with a common name."""
    matched = {
        field: [_mapped(field, name, found) for name in names] for field, names in mapping.items() if names
    }
    unmapped = [column for column in found if not any(column in names for names in matched.values())]
    guessed = {
        field: _guess(field, unmapped)
        for field in FIELDS
        if field not in mapping and field not in ("question", "answer")
    }
    matched = {field: names for field, names in (guessed | matched).items() if names}

    stated = {"question", "answer"} <= {*mapping, *map(plain_name, unmapped)}
    if "messages" in matched and ("messages" in mapping or not (stated or "question" in mapping)):
        reply = matched.get("answer") or _named(["answer"], unmapped)  # for a chat that ends with a user turn
        return matched | ({"answer": reply} if reply else {})
    matched.pop("messages", None)
    matched["question"] = matched.get("question") or _question(unmapped)
    matched["answer"] = matched.get("answer") or _answer(unmapped, "choices" in matched)
    for field in ("question", "answer"):
        if not matched[field]:
            raise _missing(field, field, found)
    return matched


def _guess(field: str, found: Sequence[str]) -> list[str]:
    named = _named([field], found) or _one_of(field, _ALIASES.get(field, ()), found)
    if named or field != "choices":
        return named
    names = set(map(plain_name, found))
    longest = max((list(takewhile(names.__contains__, series)) for series in _OPTION_SERIES), key=len)
    return _named(longest, found) if len(longest) > 1 else []


def _question(found: Sequence[str]) -> list[str]:
    """The question column, with any passage columns before it and any `input` column after it."""
    asked = _guess("question", found) + _named(["input"], found)
    return asked and _named(_PASSAGES, found) + asked


def _answer(found: Sequence[str], has_choices: bool) -> list[str]:
    keys = _CORRECT_OPTION_COLUMNS if has_choices else ()
    return _named(["answer"], found) or _one_of("answer", keys, found) or _guess("answer", found)


def _one_of(field: str, names: Sequence[str], found: Sequence[str]) -> list[str]:
    if len(columns := _named(names, found)) > 1:
        raise InputError(f"any of {columns} may hold the {field}. Choose one with {_mapping_hint(field)}.")
    return columns


def _named(names: Sequence[str], found: Sequence[str]) -> list[str]:
    columns = []
    for name in map(plain_name, names):
        matches = [column for column in found if plain_name(column) == name]
        if len(matches) > 1:
            raise InputError(f"the columns {matches} differ only in case or spaces. Keep one of them.")
        columns += matches
    return columns


def _mapped(field: str, name: str, found: Sequence[str]) -> str:
    if not (columns := [name] if name in found else _named([name], found)):
        raise _missing(field, name, found)
    return columns[0]


class MissingColumn(InputError):
    """A required column is missing. A line that causes any other error is still accepted as the header."""


def _missing(field: str, name: str, found: Sequence[str]) -> MissingColumn:
    return MissingColumn(
        f"no column {name!r}; the file has {list(found)}. "
        f"Name the column that holds the {field} with {_mapping_hint(field)}."
    )


def _mapping_hint(field: str) -> str:
    return f"--column {field}=NAME, or in a config `columns: {{{field}: NAME}}`"
