"""`evaluate --rows`."""

import json
import zipfile
from statistics import fmean

import pytest
from tiny import write_jsonl

from flows.commands.evaluate import write_rows
from router_core import InputError, Router, read_samples

ROWS = [
    {"id": "b", "question": "Wie wird das Wetter morgen in Berlin?", "answer": "Es regnet den ganzen Tag."},
    {"id": "a", "question": "आज मौसम कैसा है?\nबताओ", "answer": "आज धूप है और गर्मी रहेगी", "language": "hi"},
    {
        "question": "And tomorrow?",
        "answer": "It will be sunny all day long.",
        "history": [{"role": "user", "content": "Will it rain?"}, {"role": "assistant", "content": "No."}],
        "language": "en",
    },
]


def lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def test_each_row_has_its_route_answer_and_score(cli, shared, tmp_path):
    file, out = write_jsonl(tmp_path / "faq.jsonl", ROWS), tmp_path / "new" / "rows.jsonl"
    (tmp_path / "mine.py").write_text("def size(sample, answer): return len(sample.question) + len(answer)")
    flags = [f"--scorer={tmp_path}/mine.py:size", "--format=json"]
    printed = cli("evaluate", shared / "bundle", file, "--rows", out, *flags)

    replies = Router.load(shared / "bundle").generate(read_samples(file))
    assert lines(out) == [
        {key: row[key] for key in ("question", "history") if key in row}
        | {"id": row.get("id"), "gold": row["answer"], "language": row.get("language", "de")}
        | reply.route.as_json()
        | {"answer_confidence": pytest.approx(reply.answer_confidence)}
        | {"confidence": pytest.approx(reply.route.confidence), "answer": reply.text.strip()}
        | {"scorer": "size", "score": len(row["question"]) + len(reply.text.strip())}
        for row, reply in zip(ROWS, replies, strict=True)
    ]
    assert json.loads(printed)[0]["score"] == pytest.approx(fmean(row["score"] for row in lines(out)))
    write_rows(str(out), [])  # it recognises its own file
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize(
    ("data", "out", "message"),
    [
        ("data/faq.jsonl", "data/../data/faq.jsonl", "would change the input"),
        ("data/faq.jsonl", "link.jsonl", "would change the input"),
        ("data/*.jsonl", "data/faq.jsonl", "would change the input"),
        ("data", "data/rows.jsonl", "would change the input"),
        ("faq.zip", "faq.zip", "would change the input"),
        ("data/faq.jsonl", "bundle/bundle.json", "would change the input"),
        ("data/faq.jsonl", "data", "not a regular file"),
        ("data/faq.jsonl", "faq.zip/rows.jsonl", "Cannot write"),
        ("data/faq.jsonl", "memory://rows.jsonl", "local file"),
    ],
)
def test_a_bad_destination_is_refused_before_the_bundle_is_loaded(
    cli, tmp_path, monkeypatch, data, out, message
):
    monkeypatch.chdir(tmp_path)
    for name in ("data", "bundle"):
        (tmp_path / name).mkdir()
    (tmp_path / "link.jsonl").symlink_to(file := write_jsonl(tmp_path / "data/faq.jsonl", ROWS))
    with zipfile.ZipFile("faq.zip", "w") as archive:
        archive.write(file, "faq.jsonl")
    with pytest.raises(InputError, match=message):
        cli("evaluate", "bundle", data, "--rows", out)
    assert lines(file) == ROWS


def test_an_earlier_file_is_replaced_only_by_a_whole_one_with_the_same_mode(tmp_path):
    row = {"question": "q", "gold": "a", "expert": "e", "answer": "half \ud83d", "scorer": "s", "score": 0}

    def interrupted():
        yield row | {"answer": "new"}
        raise KeyboardInterrupt

    (out := tmp_path / "rows.jsonl").touch(0o600)
    for count in (2, 1):
        write_rows(str(out), [row] * count)
    with pytest.raises(KeyboardInterrupt):
        write_rows(str(out), interrupted())
    assert (lines(out), list(tmp_path.iterdir()), out.stat().st_mode & 0o777) == ([row], [out], 0o600)
