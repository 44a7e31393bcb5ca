"""A row's raw values as the fields of a sample."""

import json
import math
from typing import Any

from router_core.data.calls import endpoints, is_call
from router_core.data.choices import Marked
from router_core.data.sample import LETTERS, SPLITS, Format, Sample, Split
from router_core.errors import InputError

_SPLIT_NAMES: dict[str, Split] = {split: split for split in SPLITS}
_SPLIT_NAMES |= {"dev": "validation", "val": "validation", "valid": "validation"}

# A row's values: by field, then by the columns that fill it.
Cells = dict[str, dict[str, Any]]


def parse_row(where: str, cells: Cells, defaults: dict[str, str | None]) -> tuple[Sample, Marked | None]:
    """The sample in a row and, for multiple choice, its answer still to be matched with an option."""

    def value(field: str) -> Any:
        return next(iter(cells.get(field, {}).values()), None)

    def label(field: str) -> str | None:
        return _text(value(field)).strip() or defaults.get(field)

    question = "\n\n".join(text for text in map(_text, cells["question"].values()) if text.strip())
    answer = _text(value("answer"))
    for field, text in (("question", question), ("answer", answer)):
        if not text.strip():
            raise InputError(f"the {field} is empty. Fill it in or remove the row.")
    if any(isinstance(part, list | dict) for part in cells["question"].values()):
        raise InputError("the question must be text. Earlier turns of a chat belong in `history`.")

    options = _options(cells.get("choices", {}))
    sample = Sample(
        question=question,
        answer=answer,
        format=_format(label("format"), answer, options),
        id=label("id"),
        choices=list(options.values()),
        history=_history(value("history")),
        tools=_objects("tools", value("tools")),
        language=label("language"),
        topic=label("topic"),
        group=label("group"),
        split=_split(label("split")),
        metadata=_nested("metadata", value("metadata"), dict),
    )
    try:
        _json(vars(sample)).encode()
    except UnicodeEncodeError:
        raise InputError("the text holds half of a surrogate pair, such as a cut emoji. Remove it.") from None
    return sample, Marked(where, options, answer) if sample.format == "mcq" else None


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _text(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bytes):
        raise InputError("a column holds bytes. Store it as text.")
    return _json(value) if isinstance(value, bool | list | dict) else str(value)


def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _nested(field: str, value: Any, *kinds: type) -> Any:
    """A list or an object, which a flat file holds as JSON text."""
    text = _text(value)
    decoded = _decoded(text) if text.strip() else kinds[0]()
    if not isinstance(decoded, kinds):
        expected = " or ".join("an array" if kind is list else "an object" for kind in kinds)
        raise InputError(f"{field} must be {expected} in JSON, not {text[:80]!r}.")
    return decoded


def _objects(field: str, value: Any) -> list[dict[str, Any]]:
    items = _nested(field, value, list)
    if not all(isinstance(item, dict) for item in items):
        raise InputError(f"each item of {field} must be an object.")
    return items


def _history(value: Any) -> list[dict[str, Any]]:
    turns = _objects("history", value)
    for turn in turns:
        if turn.get("tool_calls") and turn.get("content") is None:
            turn["content"] = ""
        if not isinstance(turn.get("role"), str) or not isinstance(turn.get("content"), str):
            raise InputError("each turn of history needs a `role` and a `content`, both text.")
    return turns


def _options(columns: dict[str, Any]) -> dict[str, str]:
    found: Any = columns
    if len(columns) == 1:
        (found,) = columns.values()
        if not isinstance(found, list | dict):
            found = _nested("choices", found, list, dict)
    if len(found) > len(LETTERS):
        raise InputError(f"{len(found)} choices are more than the {len(LETTERS)} letters that name them.")
    labelled = found if isinstance(found, dict) else dict(zip(LETTERS, found, strict=False))
    if any(isinstance(option, list | dict) for option in labelled.values()):
        raise InputError("each choice must be text.")
    options = {str(label): _text(option) for label, option in labelled.items()}
    # Only the last options may be unused: dropping an earlier one would shift letters and numbers.
    while options and not options[next(reversed(options))].strip():
        options.popitem()
    return options


def _format(stated: str | None, answer: str, options: dict[str, str]) -> Format:
    match stated and stated.lower():
        case None if options:
            return "mcq"
        case None:
            return "call" if is_call(_decoded(answer)) else "qa"
        case "qa":
            return "qa"
        case "mcq" if options:
            return "mcq"
        case "mcq":
            raise InputError("the format is mcq, but there are no choices.")
        case "call" if endpoints(_decoded(answer)):
            return "call"
        case "call":
            raise InputError("the format is call, but the answer is not a JSON call with a `name`.")
    raise InputError(
        f"the format {stated!r} is none of qa, mcq, call. "
        "To ignore the column, set `columns: {format: null}`."
    )


def _split(stated: str | None) -> Split | None:
    if stated is not None and stated.lower() not in _SPLIT_NAMES:
        raise InputError(
            f"the split {stated!r} is none of {', '.join(SPLITS)}. "
            "To ignore the column, set `columns: {split: null}`."
        )
    return _SPLIT_NAMES[stated.lower()] if stated else None
