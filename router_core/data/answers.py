"""Take answers out of the lists, objects and quotes that some files wrap them in."""

import re
from collections.abc import Callable
from typing import Any

from router_core.data.calls import is_call
from router_core.data.cells import as_text, folded_name, is_blank, structure, unquoted
from router_core.data.contents import Contents
from router_core.data.json_files import decoded
from router_core.data.turns import is_chat, joined
from router_core.errors import InputError

_TEXT_KEYS = ("text", "answer", "content", "value", "response", "output")
_NOTE_KEYS = {"answer_start", "answer_end", "rank", "model"}
_ASKS_FOR_JSON = re.compile(r"json", re.IGNORECASE)
_ASKS_FOR_LIST = re.compile(r"json|\b(list|array|extract)\b", re.IGNORECASE)


def unwrapper(
    columns: dict[str, list[str]], contents: Contents, unwrap: bool | None
) -> Callable[[Any], Any] | None:
    """The function that unwraps a table's answers, or None if they are meant as they are.

    One row cannot decide it: ["Paris"] is a wrapper in one file, and the cities of a text in another.
    """
    column = columns["answer"][0]
    if folded_name(column) == "completions" and "labels" in map(folded_name, columns.get("keep", ())):
        return _joined_steps
    answers = contents.filled(column)
    if unwrap is False:
        return None
    if _all_quoted(answers) and (unwrap or not may_be_quotations(answers)):
        return lambda value: _inner(text) if _is_wrapper(structure(text := unquoted(value))) else text
    if unwrap:
        return _inner
    rows = [(row, found) for row in contents.rows if _is_data(found := structure(row.get(column)))]
    if folded_name(column) != "answers" or (rows and all(_is_numbers(found) for _, found in rows)):
        return _inferred(columns, rows, answers)
    # A real list in `answers` holds the accepted answers. One written as text may be the answer itself.
    of_text = _inferred(
        columns, [(row, found) for row, found in rows if isinstance(row[column], str)], answers
    )
    return lambda value: _inner(value) if not isinstance(value, str) else of_text(value) if of_text else value


def _inferred(
    columns: dict[str, list[str]], rows: list[tuple[dict[str, Any], Any]], answers: list[Any]
) -> Callable[[Any], Any] | None:
    """`rows` are those whose answer is a list or an object, each with that value."""
    column = columns["answer"][0]
    if not rows:
        return _decoded_once if any(map(unquoted, answers)) else None

    if "choices" in columns:
        singles = all(_is_wrapper(found) or _is_index(found) for _, found in rows)
        return _inner if singles and len(rows) == len(answers) else _decoded_once
    lists = [row[column] for row, found in rows if isinstance(found, list)]
    # Among ordinary answers, a text that happens to be a list is the answer to a question about code.
    by_chance = 2 * len(rows) <= len(answers) and any(isinstance(value, str) for value in lists)
    asked = _mostly_asks(columns, rows)
    # "Extract the city" may want ["Paris"] or Paris. Only JSON by name, or a longer list, settles that.
    singles = all(isinstance(found, list) and _is_wrapper(found) for _, found in rows)
    in_doubt = asked and singles and not _mostly_asks(columns, rows, _ASKS_FOR_JSON)
    if by_chance or (asked and not in_doubt):
        return _decoded_once
    accepted = folded_name(column) == "answers"
    if not in_doubt and all(_is_wrapper(found) or (accepted and _is_annotated(found)) for _, found in rows):
        return _inner
    texts = (
        isinstance(found, list) and (found or accepted) and all(map(_is_text, found)) for _, found in rows
    )
    if all(texts) or (accepted and any(isinstance(value, list) for value in lists)):
        raise InputError(
            f"{column!r} holds lists, such as {as_text(max((found for _, found in rows), key=len))[:80]}. "
            "If the first item is the answer, pass --unwrap or set `unwrap: true`. "
            "To learn each list as JSON, pass --no-unwrap or set `unwrap: false`."
        )
    return _decoded_once


def _mostly_asks(
    columns: dict[str, list[str]],
    rows: list[tuple[dict[str, Any], Any]],
    pattern: re.Pattern[str] | None = None,
) -> bool:
    """Whether most of the rows' prompts ask for such an answer."""
    pattern = pattern or (
        _ASKS_FOR_LIST if any(isinstance(found, list) for _, found in rows) else _ASKS_FOR_JSON
    )
    asking = columns.get("question", []) + columns.get("system", []) + columns.get("messages", [])
    return 2 * sum(any(pattern.search(str(row.get(name))) for name in asking) for row, _ in rows) > len(rows)


def unasked_json(
    columns: dict[str, list[str]], contents: Contents, unwrap: Callable[[Any], Any] | None
) -> str | None:
    """An answer that is learned as a list or an object, unless the prompts ask for those."""
    values = ((row, row.get(columns["answer"][0])) for row in contents.rows if "choices" not in columns)
    rows = [(r, found) for r, v in values if _is_data(found := structure(unwrap(v) if unwrap else v))]
    return as_text(rows[0][1]) if rows and not _mostly_asks(columns, rows) else None


def may_be_quotations(answers: list[Any]) -> bool:
    """Whether all answers are in quotes, and none has the escapes that encoding it twice would leave."""
    return _all_quoted(answers) and not any("\\" in answer for answer in answers)


def _all_quoted(answers: list[Any]) -> bool:
    return bool(answers) and all(unquoted(answer) is not None for answer in answers)


def _is_annotated(value: Any) -> bool:
    """Whether a value is empty, or has its texts in objects, as SQuAD's and ranked answers do."""
    return all(map(_is_wrapper, value)) if isinstance(value, list) else "text" in value or _is_wrapper(value)


def _is_numbers(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 1 and all(isinstance(item, int | float) for item in value)


def _is_data(value: Any) -> bool:
    return isinstance(value, list | dict) and not is_chat(value) and not is_call(value)


def _is_text(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, dict) and _is_wrapper(value))


def _is_index(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 1 and isinstance(value[0], int)


def _is_wrapper(value: Any) -> bool:
    if isinstance(value, list):
        return len(value) == 1 and _is_text(value[0])
    if not isinstance(value, dict):
        return False
    if {"value", "aliases"} <= value.keys():  # TriviaQA
        return True
    keys = [
        k
        for k, item in value.items()
        if k not in _NOTE_KEYS and item is not None and (k, item) != ("type", "text")
    ]
    if len(keys) != 1 or keys[0] not in _TEXT_KEYS:
        return False
    return _is_text(inner := value[keys[0]]) or _is_wrapper(inner) or "answer_start" in value


def _inner(value: Any) -> Any:
    """The first of several accepted answers, or the best ranked one, without its wrappers."""
    found = structure(value)
    if not _is_data(found):
        return _decoded_once(value)
    if isinstance(found, list):
        if found and all(
            isinstance(item, dict) and isinstance(item.get("rank"), int | float) for item in found
        ):
            return _inner(min(found, key=lambda item: item["rank"]))
        inner = next(iter(found), None)
    elif key := next((key for key in _TEXT_KEYS if key in found), None):
        inner = found[key]
    else:
        return _decoded_once(value)
    return (
        _inner(inner)
        if _is_wrapper(inner) or (isinstance(inner, list) and isinstance(found, dict))
        else inner
    )


def _decoded_once(value: Any) -> Any:
    """JSON that was encoded twice becomes plain JSON text."""
    text = unquoted(value)
    return text if text and "\\" in value and not isinstance(decoded(text), str) else value


def _joined_steps(value: Any) -> Any:
    steps = structure(value)
    return (
        joined(*(as_text(step) for step in steps if not is_blank(step))) if isinstance(steps, list) else value
    )
