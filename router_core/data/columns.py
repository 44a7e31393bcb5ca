"""Which of a file's columns fills which field of a sample."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import fields
from itertools import takewhile
from string import ascii_lowercase

from router_core.data.sample import Sample
from router_core.errors import InputError

# Beside a sample's own: a whole chat, and a system prompt.
FIELDS = (*(field.name for field in fields(Sample)), "messages", "system")
JOINABLE = ("question", "choices")

# A field's own name wins. Of these others a file may have only one.
_OTHER_NAMES = {
    "question": ("prompt", "instruction", "query", "problem", "questions"),
    "answer": ("completion", "output", "response", "solution", "target", "correct answer", "answers"),
    "messages": ("conversations", "conversation"),
    "choices": ("options",),
    "system": ("system prompt",),
    "tools": ("functions",),
}
_OPTION_KEYS = (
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
    """Without letter case, spaces or separators."""
    return re.sub(r"[\s_\-().:\u200b\ufeff]", "", unicodedata.normalize("NFKC", column)).casefold()


def match_columns(found: Sequence[str], mapping: Mapping[str, list[str] | None]) -> dict[str, list[str]]:
    """The columns of each field: those of `mapping`, else those with a usual name."""
    matched = {
        field: [_mapped(field, name, found) for name in names] for field, names in mapping.items() if names
    }
    free = [column for column in found if not any(column in names for names in matched.values())]
    guessed = {
        field: _guess(field, free)
        for field in FIELDS
        if field not in mapping and field not in ("question", "answer")
    }
    matched = {field: names for field, names in (guessed | matched).items() if names}

    stated = {"question", "answer"} <= {*mapping, *map(plain_name, free)}
    if "messages" in matched and ("messages" in mapping or not (stated or "question" in mapping)):
        reply = matched.get("answer") or _named(["answer"], free)  # to a chat that ends with the user
        return matched | ({"answer": reply} if reply else {})
    matched.pop("messages", None)
    matched["question"] = matched.get("question") or _question(free)
    matched["answer"] = matched.get("answer") or _answer(free, "choices" in matched)
    for field in ("question", "answer"):
        if not matched[field]:
            raise _missing(field, field, found)
    return matched


def _guess(field: str, found: Sequence[str]) -> list[str]:
    named = _named([field], found) or _one_of(field, _OTHER_NAMES.get(field, ()), found)
    if named or field != "choices":
        return named
    names = set(map(plain_name, found))
    longest = max((list(takewhile(names.__contains__, series)) for series in _OPTION_SERIES), key=len)
    return _named(longest, found) if len(longest) > 1 else []


def _question(found: Sequence[str]) -> list[str]:
    """With the passage that it is about, and with its input."""
    asked = _guess("question", found) + _named(["input"], found)
    return asked and _named(_PASSAGES, found) + asked


def _answer(found: Sequence[str], has_choices: bool) -> list[str]:
    keys = _OPTION_KEYS if has_choices else ()
    return _named(["answer"], found) or _one_of("answer", keys, found) or _guess("answer", found)


def _one_of(field: str, names: Sequence[str], found: Sequence[str]) -> list[str]:
    if len(columns := _named(names, found)) > 1:
        raise InputError(f"any of {columns} may hold the {field}. Name one with {_how(field)}.")
    return columns


def _named(names: Sequence[str], found: Sequence[str]) -> list[str]:
    columns = []
    for name in map(plain_name, names):
        alike = [column for column in found if plain_name(column) == name]
        if len(alike) > 1:
            raise InputError(f"the columns {alike} differ only in case or spaces. Keep one of them.")
        columns += alike
    return columns


def _mapped(field: str, name: str, found: Sequence[str]) -> str:
    if not (columns := [name] if name in found else _named([name], found)):
        raise _missing(field, name, found)
    return columns[0]


class MissingColumn(InputError):
    """Any other fault in a line of names still shows that the line is the header."""


def _missing(field: str, name: str, found: Sequence[str]) -> MissingColumn:
    return MissingColumn(
        f"no column {name!r}; the file has {list(found)}. "
        f"Name the column that holds the {field} with {_how(field)}."
    )


def _how(field: str) -> str:
    return f"--column {field}=NAME, or in a config `columns: {{{field}: NAME}}`"
