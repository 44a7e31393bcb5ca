"""Small chats, and the ways in which a file can store them."""

import csv
import json
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

from router_core.data.loading import load_source
from router_core.data.source import SourceConfig

CASES = Path(__file__).parent / "cases"


def user(content, **more):
    return {"role": "user", "content": content, **more}


def bot(content, **more):
    return {"role": "assistant", "content": content, **more}


def system(content):
    return {"role": "system", "content": content}


def sharegpt(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


def load(path, **options):
    return load_source(SourceConfig.parse({"path": str(path), **options}))


def load_rows(folder, rows, **options):
    (path := folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return load(path, **options)


def answers(loaded):
    return [sample.answer for sample in loaded.samples]


def dialects(folder, rows):
    """Save the rows as spreadsheets, pandas and Arrow would, and yield each file."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    filled = [dict.fromkeys(columns) | row for row in rows]

    def grid(nested, boolean, name):
        def cell(value):
            if isinstance(value, bool):
                return boolean(value)
            return nested(value) if isinstance(value, list | dict) else value

        return [[*map(name, columns)], *([*map(cell, row.values())] for row in filled)]

    for name, delimiter, lines in [
        ("excel.csv", ";", grid(json.dumps, lambda mark: str(mark).upper(), str.title)),
        ("pandas.csv", ",", grid(repr, str, str)),
        ("numbers.tsv", "\t", grid(json.dumps, int, str.upper)),
    ]:
        with (folder / name).open("w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file, delimiter=delimiter).writerows(lines)
        yield folder / name

    book = openpyxl.Workbook()
    for cells in grid(json.dumps, bool, str):
        book.active.append(cells)
    book.save(folder / "book.xlsx")
    yield folder / "book.xlsx"

    (folder / "array.json").write_text(json.dumps(filled, indent=2), "utf-8-sig", newline="\r\n")
    yield folder / "array.json"

    try:
        table = pa.Table.from_pylist(filled)
    except pa.ArrowException:  # a column of mixed types, which people store as JSON text
        header, *lines = grid(json.dumps, bool, str)
        table = pa.Table.from_pylist([dict(zip(header, line, strict=True)) for line in lines])
    pq.write_table(table, folder / "table.parquet")
    yield folder / "table.parquet"


def load_everywhere(folder, rows, **options):
    """Load the rows from JSON Lines, and check that every dialect gives the same samples."""
    clean = load_rows(folder, rows, **options)
    for path in dialects(folder, rows):
        other = load(path, quoted=True, **options)
        assert other.samples == clean.samples, path.name
        assert (other.rows, len(other.omissions)) == (clean.rows, len(clean.omissions)), path.name
    return clean
