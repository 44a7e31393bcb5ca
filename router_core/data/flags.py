"""Recognise the marks that keep a row or a reply from being learned."""

from collections.abc import Mapping
from typing import Any

from router_core.data.cells import Cells, as_boolean, as_text, ignore_hint, is_blank, structure
from router_core.data.rows import NoSample
from router_core.errors import InputError

# Each key of a turn, with the value that means "do not train on this".
_TURN_FLAGS = dict.fromkeys(("weight", "loss_weight", "train", "training", "loss", "loss_mask"), False)
_TURN_FLAGS |= {"label": False, "masked": True}
_RANGES = ("train_detail", "training_detail")
FLAG_KEYS = {*_TURN_FLAGS, *_RANGES}

NO_MEDIA = "and only text can be learned."


def check_row(cells: Cells) -> None:
    """Raise `NoSample` for a row that is marked as bad, or that has a picture, audio or video."""
    for column, value in cells.get("media", {}).items():
        if _is_filled(structure(value)):
            raise NoSample(f"`{column}` holds a picture, audio or video, {NO_MEDIA} {ignore_hint('media')}")
    for field, bad in (("keep", False), ("drop", True)):
        for column, value in cells.get(field, {}).items():
            steps = found if isinstance(found := structure(value), list) else [found]
            read = _as_weight if column.strip().lower() == "weight" else as_boolean
            marks = [read(step) for step in steps if not is_blank(step)]
            if None in marks:
                raise InputError(
                    f"`{column}` must be true or false, not {as_text(value)[:80]!r}. {ignore_hint(field)}"
                )
            if bad in marks:
                what = "a step of the reply" if isinstance(found, list) else "the reply"
                raise NoSample(f"`{column}` marks {what} as not to be learned. {ignore_hint(field)}")


def _is_filled(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_is_filled, value.values() if isinstance(value, dict) else value))
    absent = isinstance(value, str) and value.strip().lower() in ("null", "none", "nan", "n/a")
    return not (absent or is_blank(value) or as_boolean(value) is False)


def reply_flag(message: Mapping[str, Any], text: str) -> str | None:
    """The reason why a turn, or one part of its content, must not be learned. None if it may be."""
    for key, bad in _TURN_FLAGS.items():
        if not is_blank(message.get(key)) and _mark(key, message[key]) is bad:
            return f"`{key}` marks it as not to be learned."
    for key in _RANGES:
        if (ranges := structure(message.get(key))) and not _covers(key, ranges, text):
            return f"`{key}` leaves out part of it, and a reply is learned whole or not at all."
    return None


def _mark(key: str, value: Any) -> bool | None:
    if key == "label":  # any other label is a class
        return as_boolean(value)
    if (mark := _as_weight(value)) is None:
        raise InputError(f"a turn's `{key}` must be true, false or a number, not {value!r}.")
    return mark


def _as_weight(value: Any) -> bool | None:
    try:
        return float(value) > 0
    except (TypeError, ValueError, OverflowError):
        return as_boolean(value)


def _covers(key: str, ranges: Any, text: str) -> bool:
    """Whether Axolotl's character ranges train on all of `text`. A range includes its end."""
    try:
        spans = sorted((int(r["begin_offset"]), int(r["end_offset"]), as_boolean(r["train"])) for r in ranges)
    except (KeyError, TypeError, ValueError):
        raise InputError(f"each item of `{key}` needs `begin_offset`, `end_offset` and `train`.") from None
    position = 0
    for begin, end, train in spans:
        if not train or text[position:begin].strip():
            return False
        position = max(position, end + 1)
    return not text[position:].strip()
