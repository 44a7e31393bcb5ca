"""Small files that would unpack to gigabytes are refused, and ordinary packed files are read."""

import io
import tarfile
import tracemalloc
import zipfile
import zlib

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from router_core import InputError, Sample, read_samples
from router_core.data.source import SourceConfig
from router_core.evaluation import agreement
from router_core.synthesis.manuals import Manual

REFUSAL = r"limit of 1,000 MB.*max_unpacked_mb"
ROW = b'{"question": "q", "answer": "a"}\n'


def write_zip(path, parts, method=zipfile.ZIP_DEFLATED, stated=None):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
            archive.getinfo(name).file_size = stated or len(content)
    return path


def write_workbook(path, rows, shared="x"):
    """A header, then `rows` as XML. Cells can refer to the `shared` text."""
    openpyxl.Workbook().save(empty := io.BytesIO())
    with zipfile.ZipFile(empty) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    listed = f'<Override PartName="/xl/texts.xml" ContentType="{kind}"/>'.encode()
    space = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
    sheet = f"<row>{cell('question')}{cell('answer')}</row>{rows}"
    parts["[Content_Types].xml"] = parts["[Content_Types].xml"].replace(
        b"<Override", listed + b"<Override", 1
    )
    parts["xl/texts.xml"] = f"<sst {space}><si><t>{shared}</t></si></sst>"
    parts["xl/worksheets/sheet1.xml"] = f"<worksheet {space}><sheetData>{sheet}</sheetData></worksheet>"
    return write_zip(path, parts)


def cell(text):
    return f'<c t="str"><v>{text}</v></c>'


def repeated(count, characters=10**6):
    return pa.DictionaryArray.from_arrays(pa.repeat(0, count), ["x" * characters])


def write_parquet(path, question, **options):
    table = pa.table({"question": question, "answer": pa.nulls(len(question), pa.int8())})
    pq.write_table(table, path, **{"compression": "zstd", "store_schema": False, **options})
    return path


def json_column(folder):
    texts = pa.chunked_array([pa.array(["1" * 10**6], pa.json_())] * 1100)
    return write_parquet(folder / "a.parquet", texts)


def many_files(folder):
    for number in range(3):
        write_parquet(folder / f"{number}.parquet", repeated(400))
    return folder


def wide_csv(folder):
    header = ",".join(["question", "answer", *(f"c{number}" for number in range(5000))])
    (folder / "a.csv").write_text(header + "\nq,a" * 2100)
    return folder


BOMBS = {
    "zip": lambda at: write_zip(at / "a.zip", {"a.jsonl": ROW}, stated=3 * 10**9),
    "zip of short lines": lambda at: write_zip(at / "a.zip", {"a.csv": b"question,answer" + b"\nq" * 10**7}),
    "zip of a JSON array": lambda at: write_zip(at / "a.zip", {"a.json": b"[" + b"1," * 10**7 + b"1]"}),
    "zip of Parquet": lambda at: write_zip(
        at / "a.zip", {"a.parquet": write_parquet(at / "a", repeated(3000)).read_bytes()}
    ),
    "Parquet, one text": lambda at: write_parquet(at / "a.parquet", repeated(3000)),
    "Parquet, one text in one list": lambda at: write_parquet(
        at / "a.parquet",
        pa.ListArray.from_arrays([0, 3000], pa.StructArray.from_arrays([repeated(3000)], "x")),
    ),
    "Parquet, one JSON text": json_column,
    "Parquet, empty rows": lambda at: write_parquet(at / "a.parquet", pa.nulls(6 * 10**6, pa.int8())),
    "many Parquet files": many_files,
    "xlsx, a late row": lambda at: write_workbook(at / "a.xlsx", f'<row r="2000000000">{cell("q")}</row>'),
    "xlsx, empty cells": lambda at: write_workbook(at / "a.xlsx", f"<row>{'<c/>' * 10**7}</row>"),
    "xlsx, one text": lambda at: write_workbook(
        at / "a.xlsx", '<row><c t="s"><v>0</v></c></row>' * 1100, "x" * 10**6
    ),
    "CSV, short lines under a wide header": wide_csv,
}


@pytest.mark.parametrize("kind", BOMBS)
def test_a_small_file_that_unpacks_to_gigabytes_is_refused(tmp_path, kind):
    path = BOMBS[kind](tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 100_000
    with pytest.raises(InputError, match=REFUSAL):
        read_samples(path)


def test_every_reader_of_archives_refuses(tmp_path):
    path = str(write_zip(tmp_path / "a.zip", {"a.jsonl": ROW, "a.md": b"text"}, stated=3 * 10**9))
    for read in (
        SourceConfig(path=path).digest,
        lambda: read_samples(f"zip://a.jsonl::{path}"),
        lambda: [*Manual.read_all(path, 1000)],
        lambda: agreement._labels(path),
    ):
        with pytest.raises(InputError, match=REFUSAL):
            read()


def test_a_file_in_a_tar_archive_counts_with_its_unpacked_size(tmp_path):
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        entry = tarfile.TarInfo("a.jsonl")
        entry.size = len(content := ROW + b" " * 2 * 10**6)
        archive.addfile(entry, io.BytesIO(content))
    path = f"tar://a.jsonl::{tmp_path}/a.tar.gz"
    assert len(read_samples(path)) == 1
    with pytest.raises(InputError, match="limit of 1 MB"):
        read_samples(path, max_unpacked_mb=1)


def test_a_pdf_whose_pages_unpack_to_too_much_is_refused(tmp_path):
    def read(entries):
        stream = b"4 0 obj<<%b/Filter/FlateDecode>>stream\n%b\nendstream endobj\n"
        (path := tmp_path / "a.pdf").write_bytes(
            b"%PDF-1.4\n1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj\n"
            b"2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj\n3 0 obj<</Type/Page/Parent 2 0 R>>endobj\n"
            + 2 * (stream % (entries, zlib.compress(b" " * 600_000)))
            + b"trailer<</Root 1 0 R>>"
        )
        return [manual.name for manual in Manual.read_all(str(path), 1)]

    assert read(b"/Subtype /Image") == ["a.pdf"]
    with pytest.raises(InputError, match="limit of 1 MB"):
        read(b"")


@pytest.mark.parametrize(
    "method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
)
def test_an_archive_is_read_unless_it_understates_its_size(tmp_path, method):
    parts = {"a.jsonl": ROW * 2}
    assert read_samples(write_zip(tmp_path / "a.zip", parts, method)) == [Sample("q", "a")] * 2
    with pytest.raises(InputError, match="the archive is damaged"):
        read_samples(write_zip(tmp_path / "a.zip", parts, method, stated=len(ROW)))


def test_an_archive_with_a_password_is_named(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.jsonl", ROW)
        archive.getinfo("a.jsonl").flag_bits |= 1
    with pytest.raises(InputError, match=r"a\.jsonl: it needs a password"):
        read_samples(path)


def test_the_setting_moves_the_limit_and_no_cache_key(tmp_path, cli):
    path = write_workbook(tmp_path / "a.xlsx", f'<row r="20000000">{cell("q")}{cell("a")}</row>')
    with pytest.raises(InputError, match="limit of 1,500 MB"):
        cli("inspect", path, "--format", "jsonl", "--max-unpacked-mb", 1500)
    assert read_samples(path, max_unpacked_mb=2500) == [Sample("q", "a")]
    assert "max_unpacked_mb" not in SourceConfig(path=str(path), max_unpacked_mb=2500).identity()


def test_a_large_file_may_unpack_to_more_than_the_setting(tmp_path):
    rows = [{"question": f"{number**9}" * 100, "answer": "a"} for number in range(1000)]
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "a.parquet")
    assert sum(len(sample.question) for sample in read_samples(path, max_unpacked_mb=1)) > 2 * 10**6


def test_empty_cells_in_the_last_column_cost_nothing(tmp_path):
    def peak(last):
        rows = (f'<row>{cell("q")}{cell("a")}<c r="{last}{number}"/></row>' for number in range(2, 202))
        path = write_workbook(tmp_path / "a.xlsx", "".join(rows))
        tracemalloc.start()
        try:
            assert read_samples(path) == [Sample("q", "a")] * 200
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert 1.2 * peak("C") > peak("XFD")


@pytest.mark.parametrize("store_schema", [True, False])
@pytest.mark.parametrize("encoding", [None, "PLAIN", "DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_repeated_text_counts_in_every_parquet_type_and_encoding(tmp_path, encoding, store_schema):
    text = "x" * 30_000
    for kind, value in [
        (pa.large_string(), text),
        (pa.string_view(), text),
        (pa.json_(), text),
        (pa.binary(len(text)), text.encode()),
        (pa.list_(pa.struct({"n": pa.int8(), "text": pa.string()})), [{"n": 1, "text": text}]),
        (pa.list_(pa.string(), 1), [text]),
        (pa.map_(pa.int8(), pa.string()), [(1, text)]),
        (pa.map_(pa.string(), pa.int8()), [(text, 1)]),
    ]:
        table = pa.table({"question": ["q"] * 60, "answer": ["a"] * 60, "a.b": pa.array([value] * 60, kind)})
        pq.write_table(table, path := tmp_path / "a.parquet", store_schema=store_schema)
        texts = [
            column.path for column in pq.ParquetFile(path).schema if column.physical_type == "BYTE_ARRAY"
        ]
        options = (
            {"use_dictionary": False, "column_encoding": dict.fromkeys(texts, encoding)} if encoding else {}
        )
        pq.write_table(table, path, 40, compression="zstd", store_schema=store_schema, **options)
        assert read_samples(path, max_unpacked_mb=3) == [Sample("q", "a")] * 60, kind
        with pytest.raises(InputError, match="limit of 1 MB"):
            read_samples(path, max_unpacked_mb=1)
