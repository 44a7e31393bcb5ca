"""Read a file's rows as prompts to answer, in order and a few at a time. A row needs no gold answer."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from router_core.data.cells import Cells
from router_core.data.choices import read_options
from router_core.data.column_maps import ColumnMap, column_maps, flattened, is_header
from router_core.data.columns import MissingColumn
from router_core.data.files import check_sizes, read_tables
from router_core.data.flags import check_row
from router_core.data.row_chats import read_chat
from router_core.data.rows import LOOK_AHEAD, NoSample, Row
from router_core.data.sample import Sample
from router_core.data.source import SourceConfig
from router_core.data.vendors import as_chat
from router_core.errors import InputError, error_context

_OF_A_PROMPT = (
    "question",
    "context",
    "messages",
    "system",
    "history",
    "tools",
    "tool_turns",
    "choices",
    "media",
)


class PromptSource(SourceConfig):
    has_answers = False


@dataclass(frozen=True)
class PromptRow:
    values: dict[str, Any]
    """As the file has them."""
    place: str
    request: dict[str, Any] | InputError
    """Its `messages` and `tools`, or why it has none."""


def read_prompts(source: PromptSource) -> Iterator[PromptRow]:
    """Raises `InputError` only for a fault of a whole file, such as a missing column."""
    with error_context(source.place):
        allowance = check_sizes(files := source.files(), source)
        for file in files:
            with (
                error_context(file.within),
                read_tables(file, source, partial(is_header, source), allowance) as tables,
            ):
                for sheet, rows in tables.items():
                    where = "".join(f"{part}: " for part in (file.within, sheet and f"sheet {sheet}") if part)
                    yield from _of_table(
                        source, flattened(source, rows), where, file.path.stem, file.path.suffix
                    )


def _of_table(
    source: PromptSource, rows: Iterator[Row], where: str, stem: str, suffix: str
) -> Iterator[PromptRow]:
    """Rows with the same keys are all read in the same way."""
    maps: dict[tuple[str, ...], ColumnMap] = {}
    rows = (row for row in rows if not isinstance(row.fault, NoSample))  # titles and repeated headers
    while given := [*islice(rows, LOOK_AHEAD)]:
        chats = [row if source.reader or "question" in source.columns else _as_request(row) for row in given]
        try:
            new = [row for row in chats if not row.fault and tuple(row.values) not in maps]
            maps |= column_maps(source, new, stem, suffix.lower())
        except MissingColumn:
            if not maps:
                raise
        for own, chat in zip(given, chats, strict=True):
            try:
                if chat.fault or tuple(chat.values) not in maps:
                    raise chat.fault or InputError("it has no question.")
                yield PromptRow(
                    own.values, where + own.place, _request(maps[tuple(chat.values)].cells(chat.values))
                )
            except InputError as error:
                yield PromptRow(own.values, where + own.place, error)


def _as_request(row: Row) -> Row:
    try:
        return Row(row.place, as_chat(row.values, with_response=False), row.fault)
    except InputError as error:
        return Row(row.place, fault=error)


def _request(cells: Cells) -> dict[str, Any]:
    """A reply at the end of a chat is left out, so that its question is asked again."""
    cells = {field: own for field, own in cells.items() if field in _OF_A_PROMPT}
    check_row(cells)
    chat = read_chat(cells, bare_calls=False)
    turns = [entry.turn for entry in chat.entries]
    while turns and turns[-1]["role"] == "assistant":
        turns.pop()
    if not any(turn["role"] == "user" and turn["content"].strip() for turn in turns):
        raise InputError("it has no question.")
    if options := read_options(cells["choices"]) if "choices" in cells else {}:
        turns[-1] |= {"content": Sample(turns[-1]["content"], "", choices=[*options.values()]).user_turn}
    return {"messages": turns, "tools": chat.tools}
