"""Answers that are wrapped, nested, lettered or in another column, and passages."""

import json

import pytest
from data_files import CASES, answers, load, load_everywhere, load_rows

from router_core import InputError, Sample

METAL = Sample("Which is a metal?", "Iron", "mcq", choices=["Wood", "Iron", "Glass"])
MILL = Sample("The mill was built in 1804.\n\nWhen was the mill built?", "1804", id="1")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda text: {"text": text},
        lambda text: [text],
        lambda text: [{"type": "text", "text": text}],
        lambda text: {"text": [text], "answer_start": [3]},
        lambda text: {"value": text, "aliases": [text, "x"], "type": "WikipediaEntity"},
        lambda text: json.dumps(text),  # known by its escapes
        lambda text: json.dumps(json.dumps({"text": text})),
    ],
)
def test_a_wrapped_answer_is_unwrapped(tmp_path, wrap):
    rows = [{"question": "Where?", "answer": wrap(text)} for text in ("Köln", "Lima")]
    loaded = load_everywhere(tmp_path, rows)
    assert (answers(loaded), loaded.shapes) == (["Köln", "Lima"], ["answers unwrapped"])
    assert "Lima" not in answers(load_rows(tmp_path, rows, unwrap=False))


@pytest.mark.parametrize(
    ("question", "values"),
    [
        ("Who?", [{"name": "Ada", "age": 36}]),
        ("Who?", [{"text": "Ada", "type": "PERSON"}]),
        ("Who?", [{"city": "Lima"}]),
        ("Who?", [["Ada"], []]),
        ("Reply in JSON.", [{"answer": "B"}]),
        ("List the cities.", [["Lima"], ["Köln", "Bern"]]),
        ("What does it print?", ['["a"]', "3", '"a"']),
    ],
)
def test_an_answer_that_is_meant_as_json_stays_json(tmp_path, question, values):
    loaded = load_rows(tmp_path, [{"question": question, "answer": value} for value in values])
    assert answers(loaded) == [v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values]


def test_json_that_was_encoded_twice_is_decoded(tmp_path):
    call = json.dumps({"name": "go", "arguments": {}})
    loaded = load_rows(tmp_path, [{"question": "q", "answer": text} for text in (json.dumps(call), "No.")])
    assert loaded.samples == [Sample("q", call, "call"), Sample("q", "No.")]
    assert load_rows(tmp_path, [json.dumps({"question": "q", "answer": "a"})]).samples == [Sample("q", "a")]


def test_lists_of_several_answers_are_asked_about(tmp_path):
    rows = [{"question": "Where?", "answer": texts} for texts in (["Lima"], ["Bern", "Berne"])]
    with pytest.raises(InputError, match=r"--unwrap .*--no-unwrap"):
        load_rows(tmp_path, rows)
    assert answers(load_rows(tmp_path, rows, unwrap=True)) == ["Lima", "Bern"]
    assert answers(load_rows(tmp_path, rows, unwrap=False)) == ['["Lima"]', '["Bern", "Berne"]']


@pytest.mark.parametrize(
    "texts",
    [
        ["[1,2,3]"],
        ["[1,2,3]", "[4]", "[]"],
        ['["a"]', "[]", "3", "None", "x"],
        ["[[1, 2], [3]]"],
        ['"[1,2]"', "3"],
    ],
)
@pytest.mark.parametrize("column", ["answer", "answers"])
def test_a_text_that_looks_like_a_list_stays_whole(tmp_path, column, texts):
    rows = [{"question": "What does it print?", column: text} for text in texts]
    assert answers(load_everywhere(tmp_path, rows)) == texts


def test_accepted_answers_give_the_first_and_unclear_lists_are_asked_about(tmp_path):
    def read(*values, **options):
        return answers(load_rows(tmp_path, [{"question": "q", "answers": v} for v in values], **options))

    assert read(["Lima", "lima"], "[1,2,3]", ["[4,5]"], [[6, 7]]) == ["Lima", "[1,2,3]", "[4,5]", "[6, 7]"]
    squad = [{"text": texts, "answer_start": [0] * len(texts)} for texts in (["Lima", "in Lima"], [])]
    assert answers(load_everywhere(tmp_path, [{"question": "q", "answers": v} for v in squad])) == ["Lima"]
    for value, first, whole in ([1, 2], "1", "[1, 2]"), ('["b", "a"]', "b", '["b", "a"]'):
        with pytest.raises(InputError, match=r"--unwrap .*--no-unwrap"):
            read(value)
        assert read(value, unwrap=True) + read(value, unwrap=False) == [first, whole]


@pytest.mark.parametrize("column", ["answer", "answers"])
def test_a_quotation_keeps_its_quotes(tmp_path, caplog, column):
    quotes = ['"To be, or not to be."', '"[Aside] Words."']
    rows = [{"question": "What does he say?", column: text} for text in quotes]
    assert answers(load_rows(tmp_path, rows, unwrap=True)) == [text[1:-1] for text in quotes]
    assert answers(load_rows(tmp_path, rows, unwrap=False)) == quotes and not caplog.text
    assert answers(load_everywhere(tmp_path, rows)) == quotes and "--unwrap" in caplog.text


def test_tight_letters_are_not_part_of_an_option():
    assert [sample.reply for sample in load(CASES / "tight_letters.jsonl").samples] == [
        "B. Iron",
        "B. 铁",
        "A. 梨",
    ]


@pytest.mark.parametrize("form", ["{})", "{}：", "（{}）", "{}．", "({}) "])
@pytest.mark.parametrize("letters", ["ABC", "ＡＢＣ"])
def test_letters_are_stripped_in_any_punctuation(tmp_path, form, letters):
    options = [form.format(letter) + text for letter, text in zip(letters, METAL.choices, strict=True)]
    assert load_rows(
        tmp_path, [{"question": METAL.question, "options": options, "answer": options[1]}]
    ).samples == [METAL]


@pytest.mark.parametrize(
    "options",
    [["A.D. 5", "B.C. 5"], ["A:B", "B:C"], ["a.txt", "b.txt"], ["(A)의 예", "(B)는 예"], ["A cat", "B cell"]],
)
def test_an_option_that_starts_with_its_letter_by_chance_stays_whole(tmp_path, options):
    assert (
        load_rows(tmp_path, [{"question": "q", "options": options, "answer": "B"}]).samples[0].choices
        == options
    )


def test_an_empty_answer_column_gives_way_to_the_label(tmp_path):
    assert load(CASES / "null_answer_label.jsonl").samples == [METAL]
    row = {"question": METAL.question, "options": METAL.choices}
    assert load_everywhere(tmp_path, [row | {"answer": "", "answer_idx": "B"}]).samples == [METAL]
    rows = [
        row | {"answer": None, "label": "B"},
        {"question": "2 + 2?", "options": None, "answer": "4", "label": None},
    ]
    assert load_everywhere(tmp_path, rows).samples == [METAL, Sample("2 + 2?", "4")]


def test_nested_questions_are_read_with_their_passage(tmp_path):
    assert load(CASES / "squad_nested.json").samples == [MILL]
    (article,) = json.loads((CASES / "squad_nested.json").read_text())["data"]
    assert load_rows(tmp_path, [article]).samples == [MILL]
    (paragraph,) = article["paragraphs"]
    paragraph["qas"].append({"id": "2", "question": "By whom?", "answers": [], "is_impossible": True})
    loaded = load_rows(tmp_path, [paragraph])
    assert (loaded.samples, [o.place for o in loaded.omissions]) == ([MILL], ["line 1 question 2"])


def test_a_wrapper_that_is_too_long_is_told_to_become_an_array(tmp_path):
    (article,) = json.loads((CASES / "squad_nested.json").read_text())["data"]
    articles = [article | {"title": "x" * 1_500_000}] * 3
    (path := tmp_path / "a.json").write_text(json.dumps({"data": articles}))
    with pytest.raises(InputError, match="save only the array"):
        load(path)
    path.write_text(json.dumps(articles))
    assert load(path).samples == [MILL] * 3


@pytest.mark.parametrize(
    ("name", "text", "delimiter"),
    [
        ("a.tsv", (CASES / "no_header.tsv").read_text(), "\t"),
        ("a.csv", "What is 6 plus 7?,13\nWhat is 9 minus 4?,5\n", ","),
        ("a.csv", "six plus seven;13\nnine minus four;5\n", ";"),
    ],
)
def test_a_file_without_a_header_is_told_to_add_one(tmp_path, name, text, delimiter):
    (path := tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=r"no header.*add a first line.*`question` and `answer`"):
        load(path)
    path.write_text(f"question{delimiter}answer\n{text}")
    assert answers(load(path)) == ["13", "5"]


def test_plain_text_is_refused_with_the_reason(tmp_path):
    with pytest.raises(InputError, match=r"the only column is 'text'.*`question` and `answer`"):
        load_rows(tmp_path, [{"text": "The kettle is on."}])


@pytest.mark.parametrize(
    ("columns", "question"),
    [
        ({}, "Ada ran.\n\nWho?"),
        ({"context": None}, "Who?"),
        ({"context": []}, "Who?"),
        ({"context": "note"}, "It rained.\n\nWho?"),
        ({"context": "note", "question": "question"}, "It rained.\n\nWho?"),
    ],
)
def test_the_passage_can_be_switched_off_or_named(tmp_path, columns, question):
    rows = [{"context": "Ada ran.", "note": "It rained.", "question": "Who?", "answer": "Ada"}]
    assert load_everywhere(tmp_path, rows, columns=columns).samples == [Sample(question, "Ada")]


def test_lists_of_one_that_the_prompts_may_ask_for_need_a_flag(tmp_path):
    def read(question, **options):
        rows = [{"question": f"{question} {city}", "answer": [city]} for city in ("Köln", "Lima")]
        return answers(load_rows(tmp_path, rows, **options))

    with pytest.raises(InputError, match=r"pass --unwrap.*pass --no-unwrap"):
        read("Extract the city:")
    assert read("Extract the city:", unwrap=True) == ["Köln", "Lima"]
    assert read("Extract the city:", unwrap=False) == read("In JSON:") == ['["Köln"]', '["Lima"]']
