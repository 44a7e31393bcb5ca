import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tiny import write_jsonl

from router_core import InputError, Sample, read_samples


def write(path, rows, delimiter=","):
    if path.suffix == ".jsonl":
        write_jsonl(path, rows)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows))
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            writer = csv.DictWriter(file, rows[0], delimiter=delimiter)
            writer.writeheader()
            for row in rows:
                writer.writerow({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()})
    return path


def test_json_values_stay_as_written(tmp_path):
    path = tmp_path / "a.jsonl"
    answers = ["1.50", "0", "false", '{"name": "pay", "arguments": {"sum": 1.5}}']
    path.write_text("".join(f'{{"question": "q", "answer": {answer}, "group": 0}}\n\n' for answer in answers))
    samples = read_samples(path)
    assert [sample.answer for sample in samples] == answers
    assert {sample.group for sample in samples} == {"0"}


def test_columns_are_mapped_joined_and_ignored(tmp_path):
    row = {"Text ": "Read this.", "Ask": "Why?", "GOLD": "Because.", "split": "fold 3", "Topic": "logic"}
    columns = {"question": ["text", "Ask"], "answer": "gold", "split": None}
    assert read_samples(write(tmp_path / "a.csv", [row]), columns=columns, language="en") == [
        Sample("Read this.\n\nWhy?", "Because.", topic="logic", language="en")
    ]


def test_spaces_after_commas_and_plain_quotes(tmp_path):
    (tmp_path / "a.csv").write_text('question, answer, topic\nWhere?, "Paris, France", places\n')
    assert read_samples(tmp_path / "a.csv") == [Sample("Where?", "Paris, France", topic="places")]
    (tmp_path / "a.tsv").write_text('question\tanswer\n"Hamlet" is by?\tShakespeare\n')
    assert read_samples(tmp_path / "a.tsv", quoted=False) == [Sample('"Hamlet" is by?', "Shakespeare")]


def test_a_parquet_call_gets_no_other_calls_arguments(tmp_path):
    calls = [{"name": "f", "arguments": {"a": 1}}, {"name": "g", "arguments": {"b": 2}}]
    path = write(tmp_path / "a.parquet", [{"question": "q", "answer": call} for call in calls])
    assert [json.loads(sample.answer) for sample in read_samples(path)] == calls


def test_another_encoding_is_named_not_guessed(tmp_path):
    path = tmp_path / "a.csv"
    path.write_bytes("question,answer\nGröße?,groß\n".encode("cp1252"))
    with pytest.raises(InputError, match="set `encoding`"):
        read_samples(path)
    assert read_samples(path, encoding="cp1252") == [Sample("Größe?", "groß")]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ('{"name": "go", "arguments": {}}', "call"),
        ('[{"name": "go"}, {"name": "stop"}]', "call"),
        ('{"type": "function", "function": {"name": "go", "arguments": "{}"}}', "call"),
        ('{"name": "Ada", "age": 36}', "qa"),
        ("[]", "qa"),
        ("name: go", "qa"),
    ],
)
def test_format_is_inferred(tmp_path, answer, expected):
    assert (
        read_samples(write(tmp_path / "a.json", [{"question": "q", "answer": answer}]))[0].format == expected
    )


@pytest.mark.parametrize(
    ("choices", "answers", "expected"),
    [
        (["red", "green", "blue"], ["blue", "red"], ["blue", "red"]),
        (["red", "green", "blue"], ["C", "(a)"], ["blue", "red"]),
        ({"x": "red", "y": "green"}, ["y", "x"], ["green", "red"]),
        (["red", "green", "blue"], [2, 0], ["blue", "red"]),
        (["red", "green", "blue"], [3, 1], ["blue", "red"]),
        (["", "green", "blue", ""], ["B", "C"], ["green", "blue"]),
        (["B", "A", "AB", "O"], ["A", "O"], ["A", "O"]),  # blood groups, by text
        (["B", "A", "AB", "O"], ["A", "D"], ["B", "O"]),  # the same, by letter
    ],
)
def test_the_whole_file_settles_how_answers_name_options(tmp_path, choices, answers, expected):
    rows = [{"question": "q", "choices": choices, "answer": answer} for answer in answers]
    assert [sample.answer for sample in read_samples(write(tmp_path / "a.jsonl", rows))] == expected


def test_an_ambiguous_answer_is_asked_about(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"question": "q", "choices": ["red", "green"], "answer": 1}])
    with pytest.raises(InputError, match=r"line 1: .*'green' \(index0\) or 'red' \(index1\).*answer_as"):
        read_samples(path)
    sample = read_samples(path, answer_as="index0")[0]
    assert (sample.user_turn, sample.answer, sample.reply) == ("q\nA. red\nB. green", "green", "B. green")


GOOD = '{"question": "q", "answer": "a"}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + "{oops\n", "line 2: not JSON"),
        ("a.jsonl", GOOD + "[1]\n", "line 2: not a JSON object"),
        ("a.jsonl", '{"question": "q", "answer": " "}', "no row is a sample. line 1: the answer is empty"),
        ("a.jsonl", '{"question": "q", "answer": "a", "answer": "b"}', "'answer' stands twice"),
        (
            "a.jsonl",
            '{"ask": "q", "answer": "a"}',
            r"no column 'question'; the file has \['ask', 'answer'\]",
        ),
        ("a.jsonl", '{"question": "q", "answer": "z", "choices": ["x"]}', "line 1: .* none of the options"),
        ("a.jsonl", '{"question": "q", "answer": "a", "split": "x"}', "the split 'x'"),
        ("a.jsonl", '{"question": "q", "answer": "a", "format": "call"}', "not a JSON call"),
        ("a.jsonl", '{"question": "q", "answer": "a", "history": [{"role": "user"}]}', "needs a `role`"),
        ("a.jsonl", '{"question": "\\ud83d", "answer": "a"}', "surrogate"),
        ("a.jsonl", "", "no rows"),
        ("a.json", f"[{GOOD}{GOOD}]", "a comma or the closing ] is missing at line 2"),
        ("a.json", f"[{GOOD},", r"item 2 \(line 2\) is not JSON"),
        ("a.json", f"[{GOOD}] x", "something follows the array"),
        ("a.jsonl", '{"prompt": "q", "output": "a", "response": "b"}', "any of .* may hold the answer"),
        ("a.xlsx", GOOD, "not an .xlsx workbook"),
        ("a.csv", "question,answer\nq,a\nwell, then,a\n", "line 3: it has 3 cells"),
        ("a.csv", 'question,answer\n"q,a\nq,a\n', "line 2 has a stray or unclosed quote"),
        ("a.csv", "ask,answer,note\nq,a,\nr,b,\n", r"the file has \['ask', 'answer', 'note'\]"),
        ("a.csv", "question,answer,answer\nq,a,b\n", "'answer' twice"),
        ("a.csv", "question,answer,topic\nHello, who is it?,A bot,\n", "line 2: it has 4 cells"),
        ("a.tsv", 'question\tanswer\n"open\ta\nq\ta\nsize 5"\ta\n', "line 2 opens a quote.*`quoted`"),
        ("a.parquet", GOOD, "not a Parquet file"),
        ("a.txt", GOOD, "must end in one of"),
        ("a.csv", None, "cannot be read"),
    ],
)
def test_a_bad_file_names_itself_and_its_fault(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        read_samples(tmp_path / name)


def test_published_multiple_choice_files_give_their_gold_answers(real_data):
    path = real_data / "sources/medqa/phrases_no_exclude_test.jsonl"
    by_letter = read_samples(path, columns={"choices": "options", "answer": "answer_idx"})
    with path.open(encoding="utf-8") as lines:
        assert [sample.answer for sample in by_letter] == [json.loads(line)["answer"] for line in lines]

    path = real_data / "sources/cmmlu/anatomy.csv"
    with path.open(encoding="utf-8") as file:
        gold = [row[row["Answer"]] for row in csv.DictReader(file)]
    assert [sample.answer for sample in read_samples(path, columns={"choices": list("ABCD")})] == gold

    path = real_data / "sources/cnmleqa/CNMLEQA-3k.json"
    samples = read_samples(path, columns={"choices": [f"op{letter}" for letter in "abcde"]})
    assert [s.answer for s in samples] == [row[row["answer"]] for row in json.loads(path.read_bytes())]
