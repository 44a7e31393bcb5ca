"""Read rows from JSON Lines and JSON files incrementally."""

import json
import re
from collections.abc import Iterator
from itertools import chain, count, islice
from typing import IO, Any, Self

from router_core.data.rows import (
    MAX_CHARACTERS,
    TOO_DEEP,
    TOO_LONG,
    IsHeader,
    Row,
    bounded_lines,
    repeated,
    within_limits,
)
from router_core.errors import InputError

_SPACE = re.compile(r"\s*")


class _Number(float):
    """A JSON number that prints as it was written, so that an answer of 1.50 does not become 1.5."""

    _text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number._text = text
        return number

    def __str__(self) -> str:
        return self._text


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        raise ValueError(f"the key {repeated(key for key, _ in pairs)!r} stands twice in one object")
    return row


_DECODER = json.JSONDecoder(parse_float=_Number, object_pairs_hook=_object)


def decoded(value: Any) -> Any:
    """Parse a string that contains a JSON array or object. Any other value is returned unchanged."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        found = json.loads(value, parse_float=_Number)
    except (ValueError, RecursionError):
        return value
    return within_limits(found, "a cell's JSON")


def json_lines(text: IO[str]) -> Iterator[Row]:
    for number, line in enumerate(bounded_lines(text), 1):
        place = f"line {number}"
        try:
            if line.strip():
                yield _row(place, _DECODER.decode(line.strip()))
        except RecursionError:
            raise InputError(f"{place} {TOO_DEEP}") from None
        except InputError:
            raise
        except ValueError as error:
            advice = "Write one object per line, or use the suffix .json for a file that holds an array."
            yield Row(place, fault=InputError(f"not JSON ({_reason(error)}). {advice}"))


def json_items(text: IO[str]) -> Iterator[Row]:
    """Read the items of an array, or a sequence of objects, which many exported .json files contain."""
    stream = _Stream(text)
    array = stream.skip("[")
    for number in count(1):
        if stream.skip("]") if array else not stream.peek():
            break
        if array and number > 1 and not stream.skip(","):
            raise InputError(f"not JSON: a comma or the closing ] is missing at line {stream.line}.")
        place = f"item {number} (line {stream.line})"
        try:
            yield _row(place, stream.value(place))
        except InputError as error:
            if array or number > 1 or TOO_LONG not in str(error):
                raise
            raise InputError(
                f'{error} If it wraps the rows, as in {{"data": [...]}}, save only the array.'
            ) from None
    if stream.peek():
        raise InputError(f"not JSON: something follows the array, at line {stream.line}.")


def unwrapped(items: Iterator[Row], is_header: IsHeader) -> Iterator[Row]:
    """If the file is a wrapper such as {"version": 1, "data": [...]}, the items inside it."""
    rows = [*islice(items, 2)]
    wrapper = rows[0].values if len(rows) == 1 and not is_header([*rows[0].values]) else {}
    arrays = [
        value
        for value in wrapper.values()
        if isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    if len(arrays) == 1:
        return (_row(f"item {number}", item) for number, item in enumerate(arrays[0], 1))
    return chain(rows, items)


def _reason(error: ValueError) -> str:
    """With the text at the fault, which shows a comment, a code fence or a comma too many."""
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    shown = error.doc[max(0, error.pos - 10) : error.pos + 20]
    return f"{error.msg.removesuffix(' at')} near {shown!r}"


def _row(place: str, value: Any) -> Row:
    value = decoded(value)  # a row that was encoded twice
    if not isinstance(value, dict):
        return Row(place, fault=InputError("not a JSON object. Each sample is one object."))
    return Row(place, within_limits(value, place))


class _Stream:
    """A JSON reader that always buffers at least the maximum row length, unless the file ends sooner."""

    def __init__(self, text: IO[str]) -> None:
        self._text, self._buffer, self._position, self._lines, self._ended = text, "", 0, 1, False

    @property
    def line(self) -> int:
        self.peek()
        return self._lines

    def peek(self) -> str:
        """Skip whitespace and return the next character without consuming it."""
        while True:
            space = _SPACE.match(self._buffer, self._position)
            assert space is not None
            self._advance(space.end())
            if self._ended or len(self._buffer) - self._position > MAX_CHARACTERS:
                return self._buffer[self._position : self._position + 1]
            more = self._text.read(MAX_CHARACTERS)
            self._buffer, self._position, self._ended = self._buffer[self._position :] + more, 0, not more

    def skip(self, mark: str) -> bool:
        found = self.peek() == mark
        self._advance(self._position + found)
        return found

    def value(self, place: str) -> Any:
        self.peek()
        try:
            value, end = _DECODER.raw_decode(self._buffer, self._position)
        except RecursionError:
            raise InputError(f"{place} {TOO_DEEP}") from None
        except ValueError as error:
            reason = _reason(error)
            ran_out = (
                reason.startswith("Unterminated")
                or getattr(error, "pos", 0) - self._position > MAX_CHARACTERS - 8
            )
            fault = TOO_LONG if ran_out and not self._ended else f"is not JSON ({reason})."
            raise InputError(f"{place} {fault}") from None
        self._advance(end)
        return value

    def _advance(self, to: int) -> None:
        self._lines, self._position = self._lines + self._buffer.count("\n", self._position, to), to
