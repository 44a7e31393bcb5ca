"""Recognise the marks that keep a row or a reply from being learned."""

from collections.abc import Mapping
from typing import Any

from router_core.data.cells import (
    Cells,
    as_boolean,
    as_number,
    as_text,
    folded_name,
    ignore_hint,
    is_missing,
    structure,
)
from router_core.data.media import NO_MEDIA, items
from router_core.data.rows import NoSample
from router_core.errors import InputError

# Each key of a turn, with the value that means "do not train on this".
_TURN_FLAGS = dict.fromkeys(("weight", "loss_weight", "train", "training", "loss", "loss_mask"), False)
_TURN_FLAGS |= {"loss_scale": False, "label": False, "masked": True}
_RANGES = ("train_detail", "training_detail")
FLAG_KEYS = {*_TURN_FLAGS, *_RANGES}

WEIGHTS = ("weight", "sample weight", "loss weight", "reward")


def check_row(cells: Cells) -> None:
    """Raise `NoSample` for a row that is marked as bad, or that has a picture, audio or video."""
    for column, value in cells.get("media", {}).items():
        if items(value):
            raise NoSample(f"`{column}` holds a picture, audio or video, {NO_MEDIA} {ignore_hint('media')}")
    for field, bad in (("keep", False), ("drop", True)):
        for column, value in cells.get(field, {}).items():
            if is_missing(value):
                raise NoSample(
                    f"`{column}` is empty, so the reply is not marked as good. {ignore_hint(field)}"
                )
            steps = found if isinstance(found := structure(value), list) else [found]
            marks = [as_mark(column, field, step) for step in steps if not is_missing(step)]
            if None in marks:
                expected = "a number" if is_weight(column) else "true or false"
                raise InputError(
                    f"`{column}` must be {expected}, not {as_text(value)[:80]!r}. {ignore_hint(field)}"
                )
            if bad in marks:
                what = "a step of the reply" if isinstance(found, list) else "the reply"
                raise NoSample(f"`{column}` marks {what} as not to be learned. {ignore_hint(field)}")


def is_weight(column: str) -> bool:
    return folded_name(column) in map(folded_name, WEIGHTS)


def as_mark(column: str, field: str, value: Any) -> bool | None:
    """The meaning of a value in a `keep` or `drop` column. None if it has none."""
    if field == "drop" and value in ("x", "X"):
        return True
    return _as_weight(value) if is_weight(column) else as_boolean(value)


def reply_flag(message: Mapping[str, Any], text: str) -> str | None:
    """The reason why a turn, or one part of its content, must not be learned. None if it may be."""
    for key, bad in _TURN_FLAGS.items():
        if not is_missing(message.get(key)) and _mark(key, message[key]) is bad:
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
    return as_boolean(value) if (number := as_number(value)) is None else number > 0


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
