"""Decide how the rows of one table map to the fields of a sample, and say what is in doubt."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from router_core.data.answers import may_be_quotations, unasked_json, unwrapper
from router_core.data.cells import (
    Cells,
    as_boolean,
    as_json,
    folded_name,
    ignore_hint,
    is_missing,
    named,
    structure,
)
from router_core.data.columns import MAYBE_PASSAGES, REASONING, REPLIES, MissingColumn, match_columns
from router_core.data.contents import Contents
from router_core.data.flag_columns import possible_flags
from router_core.data.flags import is_weight
from router_core.data.media import is_link, is_media_name, items, points_at_media
from router_core.data.readers import READERS, Origin, ReaderName
from router_core.data.rows import CellError, NoSample, Row
from router_core.data.source import SourceConfig
from router_core.data.turns import is_chat, with_json_replies, wraps_text
from router_core.errors import InputError

_GRIDS = (".csv", ".tsv", ".xlsx")
_NOT_A_NAME = re.compile(r"[\d.,-]+|.*[?？.。!]|.{50,}", re.DOTALL)
_TEXTS = ("question", "answer", "rejected", "context", "system", "choices", "messages", "history")
_KEEP_JSON = "pass --no-unwrap or set `unwrap: false`."
_ADD_HEADER = "add a first line that names the columns, such as `question` and `answer`."


@dataclass(frozen=True)
class ColumnMap:
    cells: Callable[[dict[str, Any]], Cells]
    description: str = ""
    """The columns that are read under another name, and those that are not read."""
    doubts: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()
    """The columns that are not read, if no column is read as the answer."""


def is_header(source: SourceConfig, names: list[str], contents: Contents | None = None) -> bool:
    if source.reader:
        return set(READERS[source.reader].columns) <= set(names)
    try:
        match_columns(names, source.columns, contents, source.has_answers)
    except MissingColumn:
        # These hold a chat only if their values say so, which is checked once the rows are read.
        folded = set(map(folded_name, names))
        return not (contents or source.columns) and ("segments" in folded or {"system", "chat"} <= folded)
    except InputError:
        pass
    return True


def flattened(source: SourceConfig, rows: Iterable[Row]) -> Iterator[Row]:
    """One row per question, for files in SQuAD's shape: articles hold `paragraphs`, which hold `qas`."""
    for row in rows:
        key = next((key for key in ("paragraphs", "qas") if key in row.values), None)
        items = structure(row.values[key]) if key and not is_header(source, [*row.values]) else None
        if not (isinstance(items, list) and items and all(isinstance(item, dict) for item in items)):
            yield row
            continue
        outer = {name: value for name, value in row.values.items() if name != key}
        noun = "question" if key == "qas" else "paragraph"
        yield from flattened(
            source, [Row(f"{row.place} {noun} {n}", outer | item) for n, item in enumerate(items, 1)]
        )


def column_maps(
    source: SourceConfig, rows: list[Row], stem: str, suffix: str
) -> dict[tuple[str, ...], ColumnMap]:
    """One map per set of keys, since a JSON file may mix row formats.

    A row that lacks required keys is read with the map of a complete row.
    """
    contents = Contents([row.values for row in rows if row.values])
    shapes = dict.fromkeys(tuple(values) for values in contents.rows)
    mapped = source.reader or any(source.columns.values())
    complete = (
        {} if mapped else dict.fromkeys(keys for keys in shapes if is_header(source, [*keys], contents))
    )
    usual = next(iter(complete), None) or tuple(dict.fromkeys(key for keys in shapes for key in keys))
    built = {}
    for keys in {**complete, usual: None} if shapes else ():
        found = [*filter(None, keys)]
        try:
            built[keys] = (
                _published(source, found, stem) if source.reader else _matched(source, found, contents)
            )
        except MissingColumn as error:
            raise MissingColumn(_advice(error, source, found, suffix)) from None
    return {keys: built[keys if keys in complete else usual] for keys in shapes}


def _matched(source: SourceConfig, found: list[str], contents: Contents) -> ColumnMap:
    known = _known_reader(source, found)
    if known and READERS[known].selective and source.has_answers:
        raise InputError(f"some of the file's rows are marked as wrong answers.{_reader_hint(known)}")
    columns = match_columns(found, source.columns, contents, source.has_answers)
    if not source.has_answers:
        columns = {field: own for field, own in columns.items() if field not in ("answer", "rejected")}
    unwrap = unwrapper(columns, contents, source.unwrap) if "answer" in columns else None

    # An empty flag counts against its row only where other rows are marked as good.
    rated = [
        c for c in columns.get("keep", ()) if not is_weight(c) and any(map(as_boolean, contents.known(c)))
    ]

    texts = [field for field in columns if field in _TEXTS]

    def cells(row: dict[str, Any]) -> Cells:
        values = {field: {column: row.get(column) for column in own} for field, own in columns.items()}
        if unwrap:
            for field in values.keys() & {"answer", "rejected"}:
                values[field] = {c: unwrap(value) for c, value in values[field].items()}
        for field in texts:
            values[field] = {
                c: _checked(field, c, value, source.unwrap) for c, value in values[field].items()
            }
        for field in values.keys() & {"keep", "drop"}:
            values[field] = {
                c: value for c, value in values[field].items() if c in rated or not is_missing(value)
            }
        if source.columns.get("media", True):
            values.setdefault("media", {})  # the prompt is searched for placeholders
        return values

    description = [
        f"{field} from {' + '.join(own)}"
        for field, own in columns.items()
        if own != [field] and (field != "messages" or "rejected" in columns or "keep" in columns)
    ]
    if unwrap and any(unwrap(answer) != answer for answer in contents.filled(columns["answer"][0])):
        description.append("answers unwrapped")
    if unused := [column for column in found if not any(column in own for own in columns.values())]:
        description.append(f"columns not used: {', '.join(unused)}")
    _check_no_passage(source, columns, unused, contents)
    doubts = tuple(_doubts(source, columns, unused, contents, unwrap))
    return ColumnMap(cells, "; ".join(description), doubts, () if "answer" in columns else tuple(unused))


def _checked(field: str, column: str, value: Any, unwrap: bool | None) -> Any:
    """A cell that becomes text of a prompt or a reply."""
    if isinstance(value, CellError):
        raise NoSample(f"`{column}` shows {value}.")
    if unwrap is False:
        return with_json_replies(value)
    found = None if field in ("choices", "messages", "history") else structure(value)
    if wraps_text(found) and not is_chat(found) and not (field == "system" and isinstance(found, list)):
        raise InputError(
            f"`{column}` has a turn or a text inside a list or an object that is not known: "
            f"{as_json(found)[:80]}. Save the text alone. To learn it as JSON, {_KEEP_JSON}"
        )
    return value


def _check_no_passage(
    source: SourceConfig, columns: dict[str, list[str]], unused: list[str], contents: Contents
) -> None:
    if "question" not in columns or source.columns.keys() & {"question", "context"}:
        return
    for column in filter(contents.is_thinking, named(MAYBE_PASSAGES, unused)):
        row = next(row for row in contents.rows if row.get(column))
        if not all(str(row.get(name) or "").strip() in str(row[column]) for name in columns["question"]):
            raise InputError(
                f"the column {column!r} may hold a part of the question. To put it before the question, pass "
                f"--column context={column} or set `columns: {{context: {column}}}`. {ignore_hint('context')}"
            )


def _published(source: SourceConfig, found: list[str], stem: str) -> ColumnMap:
    assert source.reader is not None
    reader = READERS[source.reader]
    if missing := [name for name in reader.columns if name not in found]:
        raise MissingColumn(f"{source.reader} needs the columns {missing}, but the file has {found}.")

    def cells(row: dict[str, Any]) -> Cells:
        values = reader.convert(dict.fromkeys(found) | row, Origin(stem, source.answer_as))
        if values is None:
            raise NoSample(f"it is not of the kind that {source.reader} takes.")
        return {name: {name: value} for name, value in values.items()}

    return ColumnMap(cells, f"read as {source.reader}")


def _known_reader(source: SourceConfig, found: list[str]) -> ReaderName | None:
    """The public data set that has these columns. One column alone, such as `text`, says too little."""
    fitting = (
        name for name, reader in READERS.items() if reader.columns[1:] and set(reader.columns) <= set(found)
    )
    return None if source.columns or source.reader else next(fitting, None)


def _reader_hint(name: str) -> str:
    return f" It looks like {name}: pass --reader {name}, or set `reader`."


def _advice(error: MissingColumn, source: SourceConfig, found: list[str], suffix: str) -> str:
    if known := _known_reader(source, found):
        return f"{error}{_reader_hint(known)}"
    if source.reader or source.columns:
        return str(error)
    if suffix in _GRIDS and all(map(_NOT_A_NAME.fullmatch, found)):
        return f"the file seems to have no header, because it starts with {found}. To read it, {_ADD_HEADER}"
    if len(found) == 1 and source.has_answers:
        return (
            f"the only column is {found[0]!r}, but an expert learns from questions with answers. "
            "Save them in two columns, `question` and `answer`, or as a chat in `messages`."
        )
    return f"{error} If the file has no header, {_ADD_HEADER}" if suffix in _GRIDS else str(error)


def _doubts(
    source: SourceConfig,
    columns: dict[str, list[str]],
    unused: list[str],
    contents: Contents,
    unwrap: Callable[[Any], Any] | None,
) -> Iterator[str]:
    """Warnings about columns that may be meant in another way. A field that is switched off has none."""
    for field, column, use in _unused(columns, unused, contents):
        if source.columns.get(field, True):
            yield (
                f"the column {column!r} is not used. If it {use}, pass --column {field}={column} or set "
                f"`columns: {{{field}: {column}}}`."
            )
    if "answer" not in columns:
        return
    answer = columns["answer"][0]
    if source.unwrap is None and may_be_quotations(contents.filled(answer)):
        yield (
            f"every value of {answer!r} is in quotes, and is learned with them. To remove them, pass "
            "--unwrap or set `unwrap: true`. To keep them without this warning, pass --no-unwrap."
        )
    if source.unwrap is None and (example := unasked_json(columns, contents, unwrap)):
        yield (
            f"{answer!r} holds lists or objects, such as {example[:80]}. They are learned whole, as JSON. If "
            f"that is meant, {_KEEP_JSON} If not, save only the reply's text."
        )
    if "messages" in columns and "rejected" not in columns:
        _, beside_reply = contents.reply_counts(columns["messages"][0], answer)
        if beside_reply:
            yield (
                f"{answer!r} is learned only after chats that lack a reply, and not after the {beside_reply} "
                "that have one. If it is never the reply, remove or rename the column."
            )


def _unused(
    columns: dict[str, list[str]], unused: list[str], contents: Contents
) -> Iterator[tuple[str, str, str]]:
    """The field that a column may be meant for, the column, and what it would then do."""
    for column, field in possible_flags(unused, columns, contents).items():
        yield field, column, "marks the rows that must not be learned"
    for column in [] if "reasoning" in columns else filter(contents.is_prose, named(REASONING, unused)):
        yield "reasoning", column, "holds thinking to learn"
    for column in filter(is_media_name, unused):
        if any(
            (found := items(row.get(column))) and (any(map(is_link, found)) or points_at_media(prompt))
            for row, prompt in zip(contents.rows, contents.prompts(columns), strict=True)
        ):
            yield "media", column, "holds pictures, audio or video that the questions are about"
    for column in named(REPLIES, unused) if "messages" in columns and "answer" not in columns else ():
        if contents.reply_counts(columns["messages"][0], column)[0]:
            yield "answer", column, "holds the replies to the chats that lack one"
