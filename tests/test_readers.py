"""Public data sets by name."""

import csv
import json
import logging
import re
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tiny import write_jsonl

from flows.config_file import train_config
from router_core import InputError, read_samples
from router_core.data.loading import load_source
from router_core.data.source import SourceConfig
from router_core.data.splits import draw_samples


def lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def array(path):
    return json.loads(path.read_bytes())


def kept(row):
    return (row["Label"], row["Answerable"], row["Does_not_answer"]) == ("Not Hallucinated", "TRUE", "FALSE")


# Each file's gold answers, found by another way than the reader's.
GOLD = {
    "medqa": ("*.jsonl", "en", "mcq", lambda path: [row["answer"] for row in lines(path)]),
    "cnmleqa": ("*.json", "zh", "mcq", lambda path: [row[row["answer"]] for row in array(path)]),
    "cmmlu": ("*.csv", "zh", "mcq", lambda path: [row[row["Answer"]] for row in table(path)]),
    "click": ("*.json", "ko", "mcq", lambda path: [row["answer"] for row in array(path)]),
    "dolly": (
        "*.jsonl",
        "en",
        "qa",
        lambda path: [r["text"].split("### Assistant:")[1] for r in lines(path)],
    ),
    "delucionqa": ("*.csv", "en", "qa", lambda path: [row["Answer"] for row in table(path) if kept(row)]),
}


@pytest.mark.parametrize("reader", GOLD)
def test_a_reader_gives_every_gold_answer_of_its_real_files(real_data, reader):
    pattern, language, format, answers = GOLD[reader]
    folder = real_data / "sources" / reader
    samples = read_samples(folder, reader=reader)
    expected = [answer.strip() for path in sorted(folder.rglob(pattern), key=str) for answer in answers(path)]
    assert [sample.answer.strip() for sample in samples] == expected
    assert {(sample.language, sample.format, sample.topic) for sample in samples} == {
        (language, format, None)
    }


@pytest.mark.parametrize(
    ("pattern", "languages"), [("[de][en]*", 2), pytest.param("*", 12, marks=pytest.mark.long)]
)
def test_massive_becomes_calls_with_translations_grouped(real_data, pattern, languages):
    folder = real_data / "sources/massive"
    samples = read_samples(folder / f"{pattern}.jsonl", reader="massive")
    raw = [row for path in sorted(folder.glob(f"{pattern}.jsonl")) for row in lines(path)]
    assert [(s.question, json.loads(s.answer)["name"]) for s in samples] == [
        (r["utt"], r["intent"]) for r in raw
    ]
    assert (len({s.language for s in samples}), len({s.group for s in samples})) == (
        languages,
        len(raw) / languages,
    )
    assert {s.format for s in samples} == {"call"}


def test_massive_slots_become_arguments(tmp_path):
    row = {"id": 1, "locale": "en-GB", "scenario": "s", "intent": "wake", "utt": "u"}
    path = write_jsonl(
        tmp_path / "a.jsonl", [row | {"annot_utt": "at [time : 5] or [time : 6] on [date : May 1]"}]
    )
    (sample,) = read_samples(path, reader="massive")
    assert json.loads(sample.answer) == {"name": "wake", "arguments": {"time": ["5", "6"], "date": "May 1"}}


def orca_row(question, system=""):
    turns = [
        ("system", system),
        ("user", question),
        ("assistant", "So."),
        ("user", "More?"),
        ("assistant", "No."),
    ]
    return {"messages": json.dumps([{"role": role, "content": text} for role, text in turns])}


def test_orca_gives_the_first_exchange(tmp_path):
    samples = read_samples(
        write_jsonl(tmp_path / "a.jsonl", [orca_row("Why?"), orca_row("How?", "Be kind.")]), reader="orca_qa"
    )
    assert [(s.history, s.question, s.answer) for s in samples] == [
        ([], "Why?", "So."),
        ([{"role": "system", "content": "Be kind."}], "How?", "So."),
    ]


def test_benchhub_takes_multiple_choice_and_never_guesses_a_numbers_base(tmp_path):
    row = {"problem_type": "MCQA", "context": "글", "prompt": "무엇?", "options": ["가", "나", "다"]}
    as_text = row | {"options": str(row["options"])}
    rows = [
        row | {"answer": "1", "answer_str": "가"},
        as_text | {"answer": "C"},
        row | {"problem_type": "Short"},
    ]
    samples = read_samples(write_jsonl(tmp_path / "a.jsonl", rows), reader="benchhub_ko")
    assert [(s.question, s.answer, s.language) for s in samples] == [
        ("글\n\n무엇?", "가", "ko"),
        ("글\n\n무엇?", "다", "ko"),
    ]
    path = write_jsonl(tmp_path / "a.jsonl", [*rows, row | {"answer": "1"}])
    with pytest.raises(InputError, match=r"line 4: the answer '1' may mean.*answer_as"):
        read_samples(path, reader="benchhub_ko")
    assert [
        s.answer
        for s in read_samples(
            write_jsonl(path, [rows[0], row | {"answer": "1"}]), reader="benchhub_ko", answer_as="index0"
        )
    ] == ["가", "나"]


def test_an_option_of_zero_is_an_option(tmp_path):
    path = write_jsonl(
        tmp_path / "a.jsonl", [{"question": "q", "options": {"A": 0, "B": 1}, "answer_idx": "A"}]
    )
    assert [(s.choices, s.answer) for s in read_samples(path, reader="medqa")] == [(["0", "1"], "0")]


def test_a_damaged_archive_is_named(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.csv", "question,answer\nq,right")
    assert read_samples(path)[0].answer == "right"
    path.write_bytes(path.read_bytes().replace(b"right", b"wrong"))
    with pytest.raises(InputError, match=r"a\.zip: a\.csv: the archive is damaged"):
        read_samples(path)


def test_an_unexpected_schema_names_the_columns_that_it_found(tmp_path):
    with pytest.raises(
        InputError, match=r"needs the columns \['options', 'answer_idx'\].*\['question', 'gold'\]"
    ):
        read_samples(write_jsonl(tmp_path / "a.jsonl", [{"question": "q", "gold": "a"}]), reader="medqa")


def test_a_few_unusable_rows_and_a_short_source_are_told(tmp_path, caplog):
    path = write_jsonl(
        tmp_path / "a.jsonl", [*(orca_row(f"Why {n}?") for n in range(20)), {"messages": "[1]"}]
    )
    with caplog.at_level(logging.INFO):
        draw_samples({"orca": read_samples(path, reader="orca_qa")}, {"orca": 100}, 0)
    assert "a.jsonl: 1 row skipped (line 21)" in caplog.text
    assert "orca has 20 rows, fewer than its limit of 100" in caplog.text


def test_a_folder_is_read_file_by_file(tmp_path):
    (tmp_path / "b[1]/.hidden").mkdir(parents=True)
    (tmp_path / "b[1]/a.csv").write_text("Question,Answer\nq1,a\n")
    (tmp_path / "b[1]/README.md").write_text("about")
    write_jsonl(tmp_path / "b[1]/.hidden/c.jsonl", [{"other": 1}])
    write_jsonl(tmp_path / "b[1]/b.jsonl", [{"question": "q2", "answer": "a"}])
    assert [sample.question for sample in read_samples(tmp_path / "b[1]")] == ["q1", "q2"]
    write_jsonl(tmp_path / "b[1]/b.jsonl", [{"question": "q", "answer": "a", "split": "x"}])
    with pytest.raises(InputError, match=r"b\[1\]: b.jsonl: line 1: the split 'x'"):
        read_samples(tmp_path / "b[1]")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The folder of a data set in an offline Hub cache."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def snapshot(repository):
        root = tmp_path / f"datasets--{repository.replace('/', '--')}"
        (root / "refs").mkdir(parents=True)
        (root / "refs/main").write_text("a" * 40)
        (folder := root / "snapshots" / ("a" * 40)).mkdir(parents=True)
        return folder

    return snapshot


def test_a_source_without_a_path_takes_its_own_split_from_the_hub(hub):
    source = SourceConfig.parse({"reader": "orca_qa"})
    with pytest.raises(InputError, match=r"orca-agentinstruct-1M-v1: .*Hub failed.*`path`"):
        load_source(source)
    (folder := hub("microsoft/orca-agentinstruct-1M-v1") / "data").mkdir()
    pq.write_table(pa.Table.from_pylist([orca_row("code")]), folder / "code_-00000-of-00001.parquet")
    with pytest.raises(InputError, match="has no file"):
        load_source(source)
    for part in "01":
        pq.write_table(
            pa.Table.from_pylist([orca_row(part)]), folder / f"open_domain_qa-0000{part}-of-00002.parquet"
        )
    assert (source.name, [sample.question for sample in load_source(source).samples]) == (
        "orca_qa",
        ["0", "1"],
    )


def test_a_hub_id_or_a_pattern_is_a_source(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := hub("org/set"))
    (folder / "data").mkdir()
    (folder / "dataset_infos.json").write_text("{}")
    for split in ("test", "train"):
        write_jsonl(folder / f"data/{split}.jsonl", [{"prompt": split, "completion": "a"}])
    for path, name, questions in [
        ("org/set", "set", ["test", "train"]),
        ("hf://datasets/org/set/data/train*", "data", ["train"]),
        ("data/te*.jsonl", "data", ["test"]),
        ("data/train.jsonl", "train", ["train"]),
    ]:
        (source,) = train_config([path], "model").sources
        assert (source.name, [s.question for s in load_source(source).samples]) == (name, questions)
        assert [sample.question for sample in read_samples(path)] == questions
    for path, message in [
        ("org/typo", "not a local path"),
        ("dta/a.csv", "cannot be read"),
        ("*.csv", "no .*file"),
    ]:
        with pytest.raises(InputError, match=message):
            read_samples(path)


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize("folder", [*GOLD, "gsm8k", "massive"])
def test_every_real_file_reads_unaided_or_with_the_reader_that_its_error_names(real_data, folder, whole):
    paths = sorted((real_data / "sources" / folder).rglob(GOLD.get(folder, ["*.jsonl"])[0]))
    assert paths
    asked = set()
    for path in paths if whole else [min(paths, key=lambda path: path.stat().st_size)]:
        try:
            samples = read_samples(path)
        except InputError as error:
            asked.add(reader := re.search(r"--reader (\w+)", str(error))[1])
            samples = read_samples(path, reader=reader)
        if folder in GOLD:
            assert [s.answer.strip() for s in samples] == [a.strip() for a in GOLD[folder][3](path)]
            turns = [s.user_turn.split() for s in read_samples(path, reader=folder)]
            assert [s.user_turn.split() for s in samples] == turns
        else:
            assert [s.question for s in samples] == [r.get("utt") or r["question"] for r in lines(path)]
    assert asked == {"delucionqa", "massive"} & {folder}


def test_cmmlu_reads_the_test_folder_of_its_archive(hub):
    with zipfile.ZipFile(hub("haonan-li/cmmlu") / "cmmlu_v1_0_1.zip", "w") as archive:
        for split in ("dev", "test"):
            archive.writestr(f"{split}/law.csv", f",Question,A,B,C,D,Answer\n0,{split},B,007,C,D,B\n")
    (sample,) = load_source(SourceConfig.parse({"reader": "cmmlu"})).samples
    assert (sample.question, sample.answer, sample.metadata) == ("test", "007", {"subject": "law"})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"reader": "massive"}, "needs a `path`"),
        ({"name": "x"}, "needs a `path`"),
        ({"reader": "medqa", "columns": {"id": "n"}}, "its own columns"),
    ],
)
def test_a_source_says_what_it_lacks(source, message):
    with pytest.raises(InputError, match=message):
        SourceConfig.parse(source)
