"""Match a file's columns to the fields of a sample."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from itertools import takewhile
from string import ascii_lowercase

from router_core.data.cells import folded_name, named
from router_core.data.contents import Contents
from router_core.data.flag_columns import drop_columns, keep_columns
from router_core.data.media import holds_media, is_media_name
from router_core.data.sample import Sample
from router_core.errors import InputError

# The fields of `Sample`, and the other things that a column can hold.
FIELDS = (
    *(field.name for field in fields(Sample)),
    *("messages", "system", "context", "reasoning", "rejected", "keep", "drop", "media"),
)
JOINABLE = ("question", "choices", "context", "keep", "drop", "media")
# For these fields, a column's name is enough.
_BY_NAME = (
    *("format", "id", "choices", "history", "tools", "language", "topic", "group", "split", "metadata"),
    *("tool_turns", "messages", "system"),
)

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
MAYBE_PASSAGES = (
    *("article", "body", "question body", "question details", "details", "description", "stem", "text"),
    *("story", "background", "scenario", "case", "premise", "facts", "document", "contexts", "passages"),
)
_MAYBE_CHATS = ("chat", "dialog", "dialogue", "segments", "text")
_CHOSEN = ("chosen", "chosen response", "response chosen", "preferred output", "preferred completion")
_REJECTED = (
    *("rejected", "rejected response", "response rejected"),
    *("non preferred output", "non preferred completion"),
)
REPLIES = ("answer", "completion", "response", "output", "chosen", "reference answer")
REASONING = (
    "reasoning content",
    "reasoning",
    "thinking",
    "thought",
    "chain of thought",
    "cot",
    "complex cot",
)
_OPTION_SERIES = [
    [f"{prefix}{mark}" for mark in marks]
    for prefixes, marks in (
        (("", "op", "option", "choice", "answer"), ascii_lowercase),
        (("option", "choice", "answer"), range(1, 27)),
        (("option", "choice"), range(26)),
    )
    for prefix in prefixes
]


def match_columns(
    found: Sequence[str],
    mapping: Mapping[str, list[str] | None],
    contents: Contents | None = None,
    answered: bool = True,
) -> dict[str, list[str]]:
    """Return the columns for each field: those given in `mapping`, or else those with a common name.

    Some names have several meanings. Those columns are used only if their `contents` fit. Unless the
    rows must be `answered`, only the columns of a prompt are looked for.
    """
    contents = contents or Contents([])
    matched = {
        field: [_mapped(field, name, found) for name in names] for field, names in mapping.items() if names
    }

    def unused() -> list[str]:
        return [column for column in found if not any(column in names for names in matched.values())]

    def guess(field: str, columns: list[str]) -> None:
        if field not in mapping and field not in matched and columns:
            matched[field] = columns

    stated = {"question", "answer"} <= {*mapping, *map(folded_name, unused())}
    for field in _BY_NAME:
        guess(field, [] if field in mapping else _guess(field, unused()))
    chosen, rejected = named(_CHOSEN, unused())[:1], named(_REJECTED, unused())[:1]
    has_answer = "answer" in mapping or named(["answer", *_ALIASES["answer"]], unused())
    are_flags = has_answer and all(map(contents.is_flag, chosen + rejected))
    if (chosen or "answer" in mapping) and (rejected or "rejected" in mapping) and not are_flags:
        guess("answer", chosen)
        guess("rejected", rejected)

    if "messages" not in mapping and (stated or "question" in mapping):
        matched.pop("messages", None)
    elif "answer" not in mapping and not named(["question", "input", *_ALIASES["question"]], unused()):
        guess("messages", [*filter(contents.is_chat, named(_MAYBE_CHATS, unused()))][:1])
    if "messages" in matched:  # a chat that ends with a user turn has its reply in another column
        guess("answer", _reply(matched["messages"][0], unused(), contents))
    else:
        if "question" not in mapping and (asked := _question(unused())):
            matched["question"] = asked
            guess("context", named(_PASSAGES, unused()))
            guess("context", [*filter(contents.is_prose, named(["article", "body"], unused()))])
        if answered and "answer" not in matched:
            guess("answer", _answer(unused(), matched.get("choices", []), contents))
        guess("question", [*filter(contents.is_chat, named(["chosen"], unused()))])
        if "question" not in matched and not (answered and _includes_prompt(matched, unused(), contents)):
            raise _missing("question", "question", found)
        if answered and "answer" not in matched:
            raise _missing("answer", "answer", found)
        if "question" in matched:
            matched["question"] = matched.pop("context", []) + matched["question"]

    guess("message", [*filter(contents.is_chat, named(["message"], unused()))])
    guess("reasoning", [*filter(contents.is_thinking, named(REASONING, unused()))][:1])
    guess("media", _media(unused(), matched, contents))
    guess("drop", drop_columns(unused(), contents))
    if answered and "keep" not in mapping:
        guess("keep", keep_columns(unused(), matched, contents))
    return {field: matched[field] for field in FIELDS if field in matched}


def _includes_prompt(matched: dict[str, list[str]], unused: list[str], contents: Contents) -> bool:
    """Whether the answer's column also holds the question."""
    if "answer" not in matched:
        return False
    implicit = "rejected" in matched and not any(map(contents.is_prose, unused))
    return implicit or contents.is_whole_chat(matched["answer"][0])


def _reply(chats: str, found: Sequence[str], contents: Contents) -> list[str]:
    """The column with the chats' replies. One that mostly stands beside whole chats has another use."""
    for column in named(REPLIES, found):
        lacking, other = contents.reply_counts(chats, column)
        if lacking > (0 if folded_name(column) == "answer" else other):
            return [column]
    return []


def _media(found: Sequence[str], matched: dict[str, list[str]], contents: Contents) -> list[str]:
    def has_media(column: str) -> bool:
        rows = zip(contents.rows, contents.prompts(matched), strict=True)
        return any(holds_media(column, row.get(column), prompt) for row, prompt in rows)

    return [column for column in found if is_media_name(column) and has_media(column)]


def _guess(field: str, found: Sequence[str]) -> list[str]:
    own = named([field], found) or _one_of(field, _ALIASES.get(field, ()), found)
    if own or field != "choices":
        return own
    names = set(map(folded_name, found))
    longest = max((list(takewhile(names.__contains__, series)) for series in _OPTION_SERIES), key=len)
    return named(longest, found) if len(longest) > 1 else []


def _question(found: Sequence[str]) -> list[str]:
    """The question column, with any `input` column after it."""
    return _guess("question", found) + named(["input"], found)


def _answer(found: Sequence[str], choices: list[str], contents: Contents) -> list[str]:
    """The answer's column. A second column serves the rows in which the first is empty."""
    keys = [*_CORRECT_OPTION_COLUMNS] if choices else []
    if keys and named(["answer", *_ALIASES["answer"]], found):  # true and false then rate that answer
        marks = [c for c in named(["label", "correct"], found) if contents.says_true_or_false(c)]
        found = [c for c in found if c not in marks or contents.names_options(c, choices)]
    if own := named(["answer"], found):
        if contents.is_empty(own[0]):
            return named([*keys, *_ALIASES["answer"], "label"], found)[:1] or own
        return own + (named(keys, found)[:1] if contents.has_blanks(own[0]) else [])
    rare = named(["completions", "generation"], found)
    rare += [c for c in named(_CHOSEN, found) if contents.is_prose(c) or contents.is_chat(c)]
    return _one_of("answer", keys, found) or _guess("answer", found) or rare[:1]


def _one_of(field: str, names: Sequence[str], found: Sequence[str]) -> list[str]:
    if len(columns := named(names, found)) > 1:
        raise InputError(f"any of {columns} may hold the {field}. Choose one with {_mapping_hint(field)}.")
    return columns


def _mapped(field: str, name: str, found: Sequence[str]) -> str:
    if not (columns := [name] if name in found else named([name], found)):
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
