"""Rows from JSON Lines, JSON, CSV and Parquet. No reader guesses a type: text stays the text that it is."""

import csv
import io
import json
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Self

from router_core.data.locations import DataFile
from router_core.errors import InputError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")

# Where a row stands in its file ("line 3"), and its values by column.
Row = tuple[str, dict[str, Any]]


class _Number(float):
    """A JSON number that prints as it was written, so that an answer of 1.50 does not become 1.5."""

    _text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number._text = text
        return number

    def __str__(self) -> str:
        return self._text


def read_rows(source: DataFile, encoding: str, delimiter: str | None, quoted: bool | None) -> list[Row]:
    """All rows of a file, whose suffix names its format."""
    readers: dict[str, Callable[[bytes], Iterator[Row]]] = {
        ".jsonl": lambda content: _json_lines(content.decode(encoding)),
        ".ndjson": lambda content: _json_lines(content.decode(encoding)),
        ".json": lambda content: _json_array(content.decode(encoding)),
        ".csv": lambda content: _csv(content.decode(encoding), delimiter, quoted is not False),
        ".tsv": lambda content: _tsv(content.decode(encoding), delimiter or "\t", quoted),
        ".parquet": _parquet,
    }
    suffix = source.path.suffix.lower()
    if suffix not in readers:
        raise InputError(f"the file's name must end in one of {', '.join(SUFFIXES)}.")
    try:
        return list(readers[suffix](source.read()))
    except UnicodeError as error:
        raise InputError(f"not {encoding} text ({error}). Save it as UTF-8, or set `encoding`.") from None
    except RecursionError:
        raise InputError("its JSON is nested too deeply to read.") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        raise ValueError(f"the key {_repeated([key for key, _ in pairs])!r} stands twice in one object")
    return row


_decode = json.JSONDecoder(parse_float=_Number, object_pairs_hook=_object).decode


def _repeated(names: list[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def _json_row(where: str, value: Any) -> Row:
    if not isinstance(value, dict):
        raise InputError(f"{where} is not a JSON object. Each sample is one object.")
    return where, value


def _json_lines(text: str) -> Iterator[Row]:
    # Not splitlines(): it also breaks at U+2028, which JSON allows inside a string.
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not line.strip():
            continue
        try:
            value = _decode(line.rstrip())
        except ValueError as error:
            reason = getattr(error, "msg", error)
            raise InputError(f"line {number} is not JSON ({reason}). Write one object a line.") from None
        yield _json_row(f"line {number}", value)


def _json_array(text: str) -> Iterator[Row]:
    try:
        values = _decode(text)
    except ValueError as error:
        raise InputError(f"not JSON ({error}). A file with one object a line is named .jsonl.") from None
    if not isinstance(values, list):
        raise InputError("a .json file must hold an array with one object a sample.")
    for number, value in enumerate(values, 1):
        yield _json_row(f"item {number}", value)


def _tsv(text: str, delimiter: str, quoted: bool | None) -> Iterator[Row]:
    """Spreadsheets quote a TSV file's cells; most other programs write a quote as plain text."""
    rows = list(_csv(text, delimiter, quoted is not False))
    for where, row in rows if quoted is None else ():
        if any(delimiter in cell and "\n" in cell for cell in row.values()):
            raise InputError(
                f"{where} opens a quote that takes in what look like further rows. "
                "Set `quoted` to false if quotes are plain text in this file, or to true if it is one cell."
            )
    return iter(rows)


def _csv(text: str, delimiter: str | None, quoted: bool) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    first_line = text.lstrip().partition("\n")[0]
    delimiter = delimiter or max(",;\t", key=first_line.count)
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=delimiter,
        skipinitialspace=f"{delimiter} " in first_line,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        strict=True,
    )
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            where, line = f"line {line}", reader.line_num + 1
            if not any(cell.strip() for cell in cells):
                continue
            if not header:
                header = [cell.strip() for cell in cells]
                if twice := _repeated([name for name in header if name]):
                    raise InputError(f"{where} names the column {twice!r} twice.")
            elif len(cells) > len(header):
                raise InputError(
                    f"{where} has {len(cells)} cells, but the header has {len(header)}: {header}. "
                    f"The header must be the first row, and text that contains {delimiter!r} must be quoted."
                )
            else:
                yield where, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise InputError(
            f"line {line} has a stray or unclosed quote ({error}). "
            "If quotes are plain text in this file, set `quoted` to false."
        ) from None


def _parquet(content: bytes) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        rows = pq.ParquetFile(pa.BufferReader(content)).read().to_pylist(maps_as_pydicts="strict")
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"not a Parquet file ({error})") from None
    for number, row in enumerate(rows, 1):
        yield f"row {number}", {column: _without_nulls(value) for column, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """Parquet gives each struct the fields of all rows: one call would get every other call's arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
