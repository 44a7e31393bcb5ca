"""The same samples, saved in every way, read back equal; and what is left out is counted."""

import csv
import datetime
import json
import random
import tracemalloc

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tiny import write_jsonl

from router_core import InputError, Sample, read_samples
from router_core.data.rows import MAX_CHARACTERS

TRICKY = [
    "007",
    "1.50",
    "NA",
    "None",
    "TRUE",
    "null",
    "1e5",
    "=1+1",
    "2024-01-02",
    "a,b;c|d",
    'say "hi"',
    '"',
    "[1]",
]
TRICKY += [
    "two\nlines",
    "gap\n\nbetween",
    "x\u2028y",
    "tab\there",
    "天气 ☂",
    "مرحبا",
    " padded ",
    "back\\slash",
]


def random_samples(draw):
    def text():
        return " ".join(draw.choices(TRICKY, k=draw.choice([1, 1, 3]))).replace(
            "\t", draw.choice(["\t", " "])
        )

    samples = []
    for number in range(draw.randint(1, 12)):
        choices = list(dict.fromkeys(f"{text()} {n}" for n in range(draw.choice([0, 0, 2, 5]))))
        samples.append(
            Sample(
                question=text(),
                answer=draw.choice(choices) if choices else text(),
                format="mcq" if choices else "qa",
                id=f"{number:03}",
                choices=choices,
                history=draw.choice([[], [{"role": "system", "content": text()}]]),
                tools=draw.choice([[], [{"name": "look_up"}]]),
                language=draw.choice([None, "no", "zh"]),
            )
        )
    return samples


def save(path, samples, draw):
    """In a random dialect of the path's format. Returns the settings that it needs."""
    fields = draw.sample(["question", "answer", "id", "choices", "history", "tools", "language"], 7)
    header = [draw.choice([name, name.upper(), f" {name.title()} "]) for name in fields]
    rows = [dict(zip(header, (getattr(sample, name) for name in fields), strict=True)) for sample in samples]
    encoding, end = draw.choice(["utf-8", "utf-8-sig", "utf-16"]), draw.choice(["\n", "\r\n"])
    grid = [
        header,
        *([json.dumps(v) if isinstance(v, list) else v or "" for v in row.values()] for row in rows),
    ]
    grid.insert(draw.randint(1, len(grid)), draw.choice([[], [""] * 7]))
    grid[:0] = draw.choice([[], [["Export; questions, answers"], []], [["Title", *[""] * 6], ["By", "me"]]])

    match path.suffix:
        case ".parquet":
            pq.write_table(pa.Table.from_pylist(rows), path)
        case ".xlsx":
            book = openpyxl.Workbook()
            for row, cells in enumerate(grid, 1):
                for column, value in enumerate(cells, 1):
                    book.active.cell(row, column, value).data_type = "s"
            book.save(path)
        case ".json" | ".jsonl":
            lines = [
                json.dumps(row, ensure_ascii=draw.random() < 0.5) + draw.choice([end, end * 2])
                for row in rows
            ]
            array = path.suffix == ".json" and draw.random() < 0.7
            text = json.dumps(rows, indent=draw.choice([None, 2])) if array else "".join(lines)
            path.write_text(text, encoding, newline="")
        case _:
            delimiter = "\t" if path.suffix == ".tsv" else draw.choice(",;|")
            with path.open("w", encoding=encoding, newline="") as file:
                file.write(draw.choice(["", f"sep={delimiter}{end}"]))
                quoting = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
                csv.writer(file, delimiter=delimiter, lineterminator=end, quoting=quoting).writerows(grid)
    return {"quoted": path.suffix == ".tsv" or None} | (
        {"encoding": encoding} if encoding == "utf-16" else {}
    )


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "tsv", "xlsx", "parquet"])
def test_samples_read_back_equal(tmp_path, suffix):
    for seed in range(60):
        draw, path = random.Random(seed), tmp_path / f"a[{seed}].{suffix}"
        samples = random_samples(draw)
        assert read_samples(path, **save(path, samples, draw)) == samples, seed


def test_a_workbook_gives_what_its_cells_show_from_every_sheet_of_samples(tmp_path, caplog):
    cells = [
        (7, "000", "007"),
        (1.5, "0.00", "1.50"),
        (True, "General", "TRUE"),
        (0.1 + 0.2, "General", "0.3"),
    ]
    cells += [(0.25, "0%", "25%"), (-1234.5, "#,##0.00", "-1,234.50"), (12, "General", "12")]
    cells += [(2.5, "0", "3"), (0.125, "0.00", "0.13")]
    cells += [(datetime.date(2024, 1, 2), "yyyy-mm-dd", "2024-01-02")]
    book = openpyxl.Workbook()
    book.active.append(["Read", "me"])
    book.active.append(["x", "yes", "yes"])
    for name, (value, shape, _) in enumerate(cells):
        (sheet := book.create_sheet(f"s{name}")).append(["Question", "Answer"])
        sheet.append(["q", value])
        sheet["B2"].number_format = shape
    book.save(path := tmp_path / "a.xlsx")
    assert [sample.answer for sample in read_samples(path)] == [shown for _, _, shown in cells]
    assert "a.xlsx, sheet Sheet: 1 row skipped (all rows)" in caplog.text
    assert read_samples(path, sheet="s1") == [Sample("q", "1.50")]
    with pytest.raises(InputError, match="no sheet 't9'"):
        read_samples(path, sheet="t9")


def test_every_skipped_row_is_named_with_its_file_line_and_reason(tmp_path, caplog):
    (path := tmp_path / "a.csv").write_text(
        'FAQ\nquestion;answer\n"two\nlines";a\nq;\nquestion;answer\n;a\nq; \nq;b;c\n'
    )
    with pytest.raises(
        InputError, match=r"line 9: it has 3 cells.*1 of 2 rows are malformed; `max_bad_rows`"
    ):
        read_samples(path)
    assert read_samples(path, max_bad_rows=0.5) == [Sample("two\nlines", "a")]
    assert [record.getMessage()[:64] for record in caplog.records if record.levelname == "WARNING"] == [
        "a.csv: 1 row skipped (line 1): it stands above the header.",
        "a.csv: 2 rows skipped (line 5, line 8): the answer is empty.",
        "a.csv: 1 row skipped (line 6): it repeats the header.",
        "a.csv: 1 row skipped (line 7): the question is empty.",
        "a.csv: 1 row skipped (line 9): it has 3 cells, but the header na",
    ]


@pytest.mark.parametrize(
    ("name", "opening", "filling"),
    [
        ("a.jsonl", '{"question": "', "x"),
        ("a.json", '[{"question": "', "x"),
        ("a.json", '[{"question": [', '"' + "x" * 96 + '",'),
        ("a.csv", "question,answer\nq,", "x"),
        ("a.csv", 'question,answer\nq,"', "x" * 999 + "\n"),
    ],
    ids=range(5),
)
def test_a_huge_row_is_refused_without_being_read_whole(tmp_path, name, opening, filling):
    (path := tmp_path / name).write_text(opening + filling * (20 * MAX_CHARACTERS // len(filling)))
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="limit of 4,000,000 characters"):
            read_samples(path)
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()
        path.unlink()


def test_limits_hold_in_every_format_and_lie_above_large_rows(tmp_path):
    def nested(depth):
        return '{"a":' * depth + "1" + "}" * depth

    for depth in (70, 100_000):
        for name in ("a.jsonl", "a.json"):
            (tmp_path / name).write_text(f'{{"question": "q", "answer": {nested(depth)}}}')
            with pytest.raises(InputError, match="limit of 64 levels"):
                read_samples(tmp_path / name)
    with pytest.raises(InputError, match="limit of 64 levels"):
        read_samples(
            write_jsonl(tmp_path / "a.jsonl", [{"question": "q", "answer": "a", "metadata": nested(70)}])
        )
    for size in (2, 5):
        pq.write_table(
            pa.table({"question": ["x" * size * MAX_CHARACTERS], "answer": ["a"]}), tmp_path / "a.parquet"
        )
        with pytest.raises(InputError, match="limit of 4,000,000"):
            read_samples(tmp_path / "a.parquet")

    rows = [{"question": str(n) * 3_000_000, "answer": nested(60)} for n in range(4)]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    assert [(s.question, s.answer) for s in read_samples(tmp_path / "a.json")] == [
        tuple(r.values()) for r in rows
    ]


def test_an_unknown_header_is_quoted_and_no_sentence_is_taken_for_one(tmp_path):
    rows = [
        "Frage;Antwort",
        "Farben?;Rot, Gelb, Blau",
        "Teile?;errors, input, output",
        "x, y, z;w",
        *["a;b"] * 4,
    ]
    (path := tmp_path / "a.csv").write_text("\n".join(rows))
    with pytest.raises(InputError, match=r"has \['Frage', 'Antwort'\].*--column question=NAME"):
        read_samples(path)
    assert len(read_samples(path, columns={"question": "Frage", "answer": "Antwort"})) == 7


def test_a_closing_delimiter_is_harmless_but_a_stray_one_is_not(tmp_path):
    (path := tmp_path / "a.csv").write_text("question,answer\nq,a,\nr,b,\n")
    assert read_samples(path) == [Sample("q", "a"), Sample("r", "b")]
    path.write_text("question,answer,\nWhat is 1,000 + 1?,1001\n")
    with pytest.raises(InputError, match="line 2: it has 3 cells"):
        read_samples(path)


def test_parquet_times_and_short_floats_are_text(tmp_path):
    columns = {
        "question": ["q"],
        "answer": pa.array([0.1], pa.float32()),
        "id": pa.array([1], pa.timestamp("ns")),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    assert read_samples(tmp_path / "a.parquet") == [Sample("q", "0.1", id="1970-01-01 00:00:00.000000001")]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize(
    ("text", "shown"),
    [("```json\n{}\n```", "```json"), ("// notes\n{}", "// notes"), ('{"question": "q",}', ",}")],
)
def test_text_that_is_not_json_is_shown(tmp_path, name, text, shown):
    (path := tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"not JSON .* near '.*{shown}"):
        read_samples(path)
