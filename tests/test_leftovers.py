"""What other tools leave in a file: end tokens, escapes, padding, print forms and stray quotes."""

import json

import numpy as np
import openpyxl
import pytest
from data_files import CASES, answers, bot, load, load_everywhere, load_rows, user

from router_core import InputError, Sample
from router_core.data.cells import structure


def pairs(*texts):
    return [{"question": f"Is it {n}?", "answer": text} for n, text in enumerate(texts)]


@pytest.mark.parametrize("end", ["</s>", " <|eot_id|>\n", "<|im_end|>\n<|endoftext|>", "\n###"])
def test_an_ending_that_every_reply_has_is_removed(tmp_path, caplog, end):
    call = json.dumps({"name": "go", "arguments": {}})
    chat = [user("<s>[INST] a [/INST]"), bot(f"b{end}"), user("<s>[INST] c [/INST]"), bot(call + end)]
    last = load_everywhere(tmp_path, [{"messages": chat}]).samples[-1]
    assert (last.turns, last.format) == ([user("a"), bot("b"), user("c"), bot(call)], "call")
    assert f"{end.strip()!r} after every answer" in caplog.text
    assert answers(load_rows(tmp_path, [{"messages": chat}], unwrap=False)) == [f"b{end}", call + end]


@pytest.mark.parametrize(
    "texts",
    [
        ["It ends with </s>", "No."],
        ["<b>x</b>", "<b>y</b>"],
        [r"Open C:\new.", r"It is a \neq b.", r'print("Hi.\nYou")', r"\n ends a line."],
        [json.dumps({"text": "One.\nTwo.", "n": 1})],
    ],
)
def test_a_text_that_only_looks_like_a_leftover_stays(tmp_path, texts):
    assert answers(load_rows(tmp_path, pairs(*texts))) == texts


@pytest.mark.parametrize(
    ("texts", "cleaned"),
    [
        (["CASE a END", "CASE b END"], ["CASE a", "CASE b"]),
        ([r"One.\nTwo.", r"Use \alpha."], ["One.\nTwo.", r"Use \alpha."]),
    ],
)
def test_a_leftover_that_may_be_meant_is_asked_about(tmp_path, texts, cleaned):
    with pytest.raises(InputError, match=r"--unwrap .*--no-unwrap"):
        load_rows(tmp_path, pairs(*texts))
    assert [answers(load_rows(tmp_path, pairs(*texts), unwrap=on)) for on in (True, False)] == [
        cleaned,
        texts,
    ]


def test_nulls_go_only_where_they_are_padding(tmp_path):
    meant = [{"name": "f", "arguments": {"a": 1, "b": None}}, {"name": "g", "arguments": {"b": 2}}]
    assert [*map(json.loads, answers(load_rows(tmp_path, pairs(*meant))))] == meant
    padded = [meant[0], {"name": "g", "arguments": {"a": None, "b": 2}}]
    assert [json.loads(a)["arguments"] for a in answers(load_rows(tmp_path, pairs(*padded)))] == [
        {"a": 1},
        {"b": 2},
    ]
    assert "null" not in json.dumps(load(CASES / "arrow_null_arguments.jsonl").samples[0].tools)


def test_numpys_print_form_is_a_list():
    texts = ["it's", 'a "b"', "x] [y", "array(1, dtype=int)", "a\nb"]
    turns = [
        {"role": "user", "parts": np.array(texts, object)},
        {"role": "model", "parts": np.array([], object)},
    ]
    assert structure(str(np.array(texts))) == structure(str(texts)) == texts
    assert structure(str(np.array(turns))) == [turn | {"parts": [*turn["parts"]]} for turn in turns]


def test_a_stray_quote_costs_one_row_and_its_advice_works(tmp_path):
    with pytest.raises(InputError, match=r"line 3: .* twice\. 1 of 3 rows") as stopped:
        load(CASES / "stray_quote.csv")
    assert "`quoted`" not in str(stopped.value)
    text = (CASES / "stray_quote.csv").read_text()
    (path := tmp_path / "a.csv").write_text(text.replace('"on hold"', '""on hold""'))
    assert load(path).samples[1].question == 'What does "on hold" mean?'
    path.write_text(
        text.replace("We wait,", "We wait\nand wait,")
    )  # its second line would be taken for a row
    with pytest.raises(InputError, match="line 3 has a stray"):
        load(path, max_bad_rows=1)


def test_a_heading_that_is_merged_sideways_is_no_answer(tmp_path):
    sheet = (book := openpyxl.Workbook()).active
    for cells in (
        ["question", "answer", "note"],
        ["Prices"],
        ["Bell?", 1.005, "#REF!"],
        ["Horn?"],
        [],
        ["End?"],
    ):
        sheet.append(cells)
    sheet["B3"].number_format = '#,##0.00\\ "€"'
    sheet.merge_cells("A2:C2")
    sheet.merge_cells("B3:B5")
    book.save(path := tmp_path / "a.xlsx")
    assert load(path).samples == [Sample("Bell?", "1.01 €"), Sample("Horn?", "1.01 €")]
