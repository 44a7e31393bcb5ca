"""Convert a row's raw values into the fields of a sample."""

import json
import math
from dataclasses import dataclass, replace
from typing import Any

from router_core.data.calls import endpoints, is_call
from router_core.data.chats import Exchange, Turn, exchanges, read_turn
from router_core.data.choices import Marked, without_letter
from router_core.data.columns import plain_name
from router_core.data.json_files import decoded
from router_core.data.rows import NoSample
from router_core.data.sample import LETTERS, SPLITS, Format, Sample, Split
from router_core.errors import InputError

_SPLIT_NAMES: dict[str, Split] = {split: split for split in SPLITS}
_SPLIT_NAMES |= {"dev": "validation", "val": "validation", "valid": "validation"}

_TURN_KEYS = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})

# A row's values, as {field: {column: value}}. Several columns can fill one field.
Cells = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Parsed:
    sample: Sample
    marked: Marked | None
    """For multiple choice: the answer, which still has to be matched to an option."""
    cut: str | None
    """If the end of the row was left out of the sample, the reason to report."""


def parse_row(
    where: str, cells: Cells, defaults: dict[str, str | None], every_turn: bool = False
) -> list[Parsed]:
    """Parse a row into one sample or, with `every_turn`, into one sample per exchange of a chat."""

    def value(field: str) -> Any:
        return next(iter(cells.get(field, {}).values()), None)

    def label(field: str) -> str | None:
        return _text(value(field)).strip() or defaults.get(field)

    system = [{"role": "system", "content": _text(value("system"))}] if label("system") else []
    earlier, turns = system + _turns("history", value("history")), _chat(cells)
    found = [_plain_exchange(cells, earlier)] if turns is None else list(exchanges(earlier + turns))
    if not found:
        raise NoSample("no user turn has an assistant's reply.")
    unused = len(earlier + turns) - found[-1].end if turns else 0
    found = found if every_turn else found[-1:]
    options = _options(cells.get("choices", {}))
    shared = Sample(
        question="",
        answer="",
        id=label("id"),
        choices=list(options.values()),
        tools=_objects("tools", value("tools")),
        language=label("language"),
        topic=label("topic"),
        group=label("group") or (f"chat {found[0].question}" if len(found) > 1 else None),
        split=_split(label("split")),
        metadata=_nested("metadata", value("metadata"), dict),
    )
    parsed = []
    for one in found:
        format = _format(label("format") or ("call" if one.is_call else None), one.answer, options)
        sample = replace(shared, question=one.question, answer=one.answer, history=one.history, format=format)
        try:
            _json(vars(sample)).encode()
        except UnicodeEncodeError:
            raise InputError(
                "the text holds half of a surrogate pair, such as a cut emoji. Remove it."
            ) from None
        cut = (
            "the turns after its last reply to a user are not used." if unused and one is found[-1] else None
        )
        parsed.append(Parsed(sample, Marked(where, options, one.answer) if format == "mcq" else None, cut))
    return parsed


def _chat(cells: Cells) -> list[Turn] | None:
    """A row's turns, or None if it is not a chat. A chat is one column, or a prompt and a completion."""
    answer = next(iter(cells.get("answer", {}).values()), None)
    reply = _as_turns("the answer", answer)
    if "messages" in cells:
        asked = _turns("messages", *cells["messages"].values())
        if not asked or asked[-1]["role"] != "user":
            return asked
    else:
        parts = [part for part in cells["question"].values() if _text(part).strip()]
        asked = _as_turns("the question", parts[0]) if len(parts) == 1 else []
    if not (asked or reply):
        return None
    asked = asked or [{"role": "user", "content": _question(cells)}]
    return asked + (reply or [{"role": "assistant", "content": _text(answer)}])


def _as_turns(field: str, value: Any) -> list[Turn]:
    """Parse a turn or a list of turns. Any other value gives an empty list."""
    items = found if isinstance(found := decoded(value), list) else [found]
    all_turns = all(
        isinstance(item, dict) and any(keys <= item.keys() for keys in _TURN_KEYS) for item in items
    )
    return _turns(field, items) if all_turns else []


def _question(cells: Cells) -> str:
    texts: list[str] = []
    for column, value in cells["question"].items():
        passages = value if isinstance(value, list) else [value]
        if any(isinstance(passage, list | dict) for passage in passages):
            raise InputError(
                f"{column!r} is neither text nor a chat. "
                "Name the question's columns with --column question=NAME."
            )
        texts += map(_text, passages)
    return "\n\n".join(text for text in texts if text.strip())


def _plain_exchange(cells: Cells, history: list[Turn]) -> Exchange:
    ((column, value),) = cells["answer"].items()
    if plain_name(column) == "answers":  # a list of accepted answers, as in SQuAD
        value = value.get("text", value) if isinstance(value, dict) else value
        value = next(iter(value), None) if isinstance(value, list) else value
    question, answer = _question(cells), _text(value)
    for field, text in (("question", question), ("answer", answer)):
        if not text.strip():
            raise NoSample(f"the {field} is empty.")
    return Exchange(history, question, answer, is_call=False, end=0)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _text(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bytes):
        raise InputError("a column holds bytes. Store it as text.")
    return _json(value) if isinstance(value, bool | list | dict) else str(value)


def _nested(field: str, value: Any, *kinds: type) -> Any:
    """Parse a list or an object. Flat files such as CSV store these as JSON text."""
    found = decoded(value) if _text(value).strip() not in ("", "null") else kinds[0]()
    if not isinstance(found, kinds):
        expected = " or ".join("an array" if kind is list else "an object" for kind in kinds)
        raise InputError(
            f"{field} must be {expected} in JSON, not {_text(value)[:80]!r}. {_ignore_hint(field)}"
        )
    return found


def _ignore_hint(field: str) -> str:
    return f"To ignore the column, pass --column {field}= or set `columns: {{{field}: null}}`."


def _objects(field: str, value: Any) -> list[dict[str, Any]]:
    items = _nested(field, value, list)
    if not all(isinstance(item, dict) for item in items):
        raise InputError(f"each item of {field} must be an object.")
    return items


def _turns(field: str, value: Any) -> list[Turn]:
    """Parse a list of turns. An item may also be a [question, answer] pair, as in Alpaca's histories."""
    turns = []
    for item in _nested(field, value, list):
        pair = isinstance(item, list) and len(item) == 2
        turns += (
            [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
            if pair
            else [item]
        )
    return [turn for turn in map(read_turn, turns) if turn["role"] != "system" or turn["content"].strip()]


def _options(columns: dict[str, Any]) -> dict[str, str]:
    found: Any = columns
    if len(columns) == 1:
        found = _by_label(_nested("choices", next(iter(columns.values())), list, dict))
    if len(found) > len(LETTERS):
        raise InputError(f"{len(found)} choices are more than the {len(LETTERS)} letters that name them.")
    labelled = found if isinstance(found, dict) else dict(zip(LETTERS, found, strict=False))
    if any(isinstance(option, list | dict) for option in labelled.values()):
        raise InputError("each choice must be text.")
    options = {str(label): _text(option) for label, option in labelled.items()}
    # Drop only trailing empty options: dropping an earlier one would shift the letters and numbers.
    while options and not options[next(reversed(options))].strip():
        options.popitem()
    # If every option starts with its own letter, strip it, or the prompt would show the letter twice.
    lettered = [without_letter(text, letter) for letter, text in zip(LETTERS, options.values(), strict=False)]
    return options if None in lettered else dict(zip(options, map(str, lettered), strict=True))


def _by_label(choices: Any) -> Any:
    """Parse options that come with labels, as in ARC: two parallel lists, or one object per option."""
    match choices:
        case {"label": list(labels), "text": list(texts)} if len(labels) == len(texts):
            return dict(zip(map(str, labels), texts, strict=True))
        case [{"label": _, "text": _}, *_] if all(isinstance(option, dict) for option in choices):
            return {str(option.get("label")): option.get("text") for option in choices}
    return choices


def _format(stated: str | None, answer: str, options: dict[str, str]) -> Format:
    match stated and stated.lower():
        case None if options:
            return "mcq"
        case None:
            return "call" if is_call(decoded(answer)) else "qa"
        case "qa":
            return "qa"
        case "mcq" if options:
            return "mcq"
        case "mcq":
            raise InputError("the format is mcq, but there are no choices.")
        case "call" if endpoints(decoded(answer)):
            return "call"
        case "call":
            raise InputError("the format is call, but the answer is not a JSON call with a `name`.")
    raise InputError(f"the format {stated!r} is none of qa, mcq, call. {_ignore_hint('format')}")


def _split(stated: str | None) -> Split | None:
    if stated is not None and stated.lower() not in _SPLIT_NAMES:
        raise InputError(f"the split {stated!r} is none of {', '.join(SPLITS)}. {_ignore_hint('split')}")
    return _SPLIT_NAMES[stated.lower()] if stated else None
