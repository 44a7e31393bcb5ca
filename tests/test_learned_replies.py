"""Which replies of a file are learned: the chosen and the good ones, and never one that is marked as bad."""

import json

import pytest
from data_files import CASES, answers, bot, load, load_everywhere, load_rows, sharegpt, system, user

from router_core import InputError, Sample

EARLIER, ASK = [user("Name a red fruit."), bot("A cherry.")], user("And a yellow one?")
GOOD, BAD = bot("A lemon."), bot("A leek.")
FOLLOW_UP = Sample("And a yellow one?", "A lemon.", history=EARLIER)
SINGLE = Sample("And a yellow one?", "A lemon.")
TEXT = "\n\nHuman: Name a red fruit.\n\nAssistant: A cherry.\n\nHuman: And a yellow one?\n\nAssistant:"
Q = ASK["content"]


def test_a_sharegpt_preference_file_gives_its_chosen_replies():
    loaded = load(CASES / "dpo_sharegpt.jsonl")
    assert loaded.samples == [FOLLOW_UP, Sample("Name a green fruit.", "A lime.")]
    assert loaded.shapes[0].startswith("preference pair: only the chosen reply is learned")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": Q, "chosen": "A lemon.", "rejected": "A leek."}, SINGLE),
        ({"instruction": Q, "chosen_response": "A lemon.", "rejected_response": "A leek."}, SINGLE),
        ({"question": Q, "response": "A leek.", "chosen": "A lemon.", "rejected": "A leek."}, SINGLE),
        ({"chosen": f"{Q} A lemon.", "rejected": f"{Q} Perhaps a leek."}, SINGLE),
        ({"prompt": Q, "chosen": [ASK, GOOD], "rejected": [ASK, BAD], "messages": [ASK, GOOD]}, SINGLE),
        (
            {"prompt": Q, "answers": [{"answer": "A leek.", "rank": 2}, {"answer": "A lemon.", "rank": 1}]},
            SINGLE,
        ),
        ({"prompt": [*EARLIER, ASK], "chosen": [GOOD], "rejected": [BAD]}, FOLLOW_UP),
        ({"messages": [*EARLIER, ASK], "chosen": GOOD, "rejected": BAD}, FOLLOW_UP),
        ({"messages": [*EARLIER, ASK, BAD], "chosen": GOOD, "rejected": BAD}, FOLLOW_UP),
        ({"chosen": [*EARLIER, ASK, GOOD], "rejected": [*EARLIER, ASK, BAD]}, FOLLOW_UP),
        ({"prompt": Q, "chosen": [*EARLIER, ASK, GOOD], "rejected": [*EARLIER, ASK, BAD]}, FOLLOW_UP),
        ({"chosen": f"{TEXT} A lemon.", "rejected": f"{TEXT} A leek."}, FOLLOW_UP),
        ({"prompt": TEXT, "chosen": "A lemon.", "rejected": "A leek."}, FOLLOW_UP),
        (
            {
                "input": {"messages": [*EARLIER, ASK], "tools": [{"name": "f"}], "parallel_tool_calls": True},
                "preferred_output": [GOOD],
                "non_preferred_output": [BAD],
            },
            Sample(Q, "A lemon.", history=EARLIER, tools=[{"name": "f"}]),
        ),
        (
            {"system": "Be brief.", "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
            Sample(Q, "A lemon.", history=[system("Be brief.")]),
        ),
        ({"prompt": [*EARLIER, ASK], "completion": [GOOD]}, FOLLOW_UP),
        (
            {"instruction": Q, "output": "A lemon.", "history": [["Name a red fruit.", "A cherry."]]},
            FOLLOW_UP,
        ),
    ],
)
def test_only_the_chosen_reply_or_the_completion_is_learned(tmp_path, row, expected):
    assert load_everywhere(tmp_path, [row]).samples == [expected]


def test_a_pair_without_a_better_reply_or_without_a_prompt_is_not_guessed(tmp_path):
    pairs = [("A lemon.", "A leek."), ("A leek.", "A leek."), ("", "A leek.")]
    loaded = load_rows(tmp_path, [{"prompt": Q, "chosen": a, "rejected": b} for a, b in pairs])
    assert (answers(loaded), [o.place for o in loaded.omissions]) == (["A lemon."], ["line 2", "line 3"])
    rows = [{"ask": Q, "chosen": "A lemon.", "rejected": "A leek."}]
    with pytest.raises(InputError, match="--column question=NAME"):
        load_rows(tmp_path, rows)
    assert load_rows(tmp_path, rows, columns={"question": "ask"}).samples == [SINGLE]
    rows = [{"better": [ASK, GOOD], "worse": [ASK, BAD]}]
    assert load_rows(tmp_path, rows, columns={"answer": "better", "rejected": "worse"}).samples == [SINGLE]


def test_a_reply_with_a_false_label_is_skipped_and_reported():
    loaded = load(CASES / "kto_label.jsonl")
    assert (answers(loaded), loaded.rows, loaded.faults) == (["Eight."], 2, [])
    assert [(o.file, o.place, o.kind) for o in loaded.omissions] == [("kto_label.jsonl", "line 2", "skipped")]
    assert "--column keep=" in loaded.omissions[0].reason
    assert answers(load(CASES / "kto_label.jsonl", columns={"keep": None})) == ["Eight.", "Eleven."]


@pytest.mark.parametrize(
    "row",
    [
        lambda text, good: {"prompt": Q, "completion": text, "label": good},
        lambda text, good: {"prompt": [*EARLIER, ASK], "completion": [bot(text)], "label": good},
        lambda text, good: {"chosen": [ASK], "completion": [bot(text)], "label": good},
        lambda text, good: {"completion": [*EARLIER, ASK, bot(text)], "label": good},
        lambda text, good: {"instruction": Q, "input": "", "output": text, "kto_tag": good},
        lambda text, good: {"messages": [*EARLIER, ASK, bot(text)], "label": good},
        lambda text, good: {"conversations": sharegpt(("human", Q), ("gpt", text)), "kto_tag": good},
        lambda text, good: {"question": Q, "answer": text, "is_correct": good},
        lambda text, good: {"question": Q, "answer": text, "rejected": not good},
        lambda text, good: {"messages": [ASK, bot(text)], "weight": 0.5 * good},
        lambda text, good: {"prompt": Q, "completions": [text], "labels": [good]},
        lambda text, good: {"messages": [ASK, bot(text, weight=int(good))]},
        lambda text, good: {"messages": [ASK, bot(text, training=good)]},
        lambda text, good: {"messages": [ASK, bot([{"type": "text", "text": text, "train": good}])]},
        lambda text, good: {
            "conversations": [{"from": "human", "value": Q}, {"from": "gpt", "value": text, "train": good}]
        },
        lambda text, good: {
            "segments": [{"label": False, "text": Q}, {"label": good, "text": f"{text}</s>"}]
        },
    ],
)
def test_a_reply_that_is_marked_as_bad_is_never_an_answer(tmp_path, row):
    loaded = load_everywhere(tmp_path, [row("A leek.", False), row("A lemon.", True)])
    assert [(sample.question, sample.answer) for sample in loaded.samples] == [(Q, "A lemon.")]
    assert ([(o.place, o.kind) for o in loaded.omissions], loaded.faults) == ([("line 1", "skipped")], [])


def test_a_flagged_reply_stays_in_the_history_without_its_flag(tmp_path, caplog):
    chat = [EARLIER[0], EARLIER[1] | {"weight": 0}, ASK | {"train": False}, GOOD | {"weight": 1}]
    loaded = load_rows(tmp_path, [{"messages": chat}])
    assert loaded.samples == [FOLLOW_UP]
    assert [(o.place, o.kind) for o in loaded.omissions] == [("line 1 reply 1", "skipped")]


@pytest.mark.parametrize(
    ("ranges", "learned"),
    [
        ([(0, 7, True)], True),
        ([(0, 0, True), (2, 7, True)], True),
        ([(0, 1, False), (2, 7, True)], False),
        ([(0, 3, True)], False),
    ],
)
def test_a_reply_with_a_masked_part_is_left_out_whole(tmp_path, ranges, learned):
    detail = [{"begin_offset": a, "end_offset": b, "train": train} for a, b, train in ranges]
    loaded = load_everywhere(tmp_path, [{"messages": [*EARLIER, ASK, GOOD | {"train_detail": detail}]}])
    assert (answers(loaded), len(loaded.omissions)) == (["A cherry.", "A lemon."][: 1 + learned], 1 - learned)


def test_steps_are_joined_unless_one_is_wrong(tmp_path):
    rows = [
        {"prompt": "2 + 3 + 4?", "completions": ["5.", last], "labels": [True, last == "9."]}
        for last in ("9.", "8.")
    ]
    assert answers(load_everywhere(tmp_path, rows)) == ["5.\n\n9."]


def test_segments_in_chatml_are_read_as_turns(tmp_path):
    texts = ["<|im_start|>user\nName a red fruit.<|im_end|>\n<|im_start|>assistant\nA ", "cherry.<|im_end|>"]
    texts += [f"\n<|im_start|>user\n{Q}<|im_end|>\n<|im_start|>assistant\n", "A lemon.<|im_end|>"]
    segments = [{"label": index % 2 == 1, "text": text} for index, text in enumerate(texts)]
    assert load_rows(tmp_path, [{"segments": segments}]).samples == [FOLLOW_UP]


@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt": "q", "completion": "a", "label": label} for label in ("sport", "no")],
        [{"prompt": "q", "completion": "a", "label": label} for label in (0, 1, 2)],
        [
            {"prompt": "q", "completion": text, "label": text == "Yes, it is."}
            for text in ("Yes, it is.", "No.")
        ],
        [{"question": "q", "answer": ["ham", "spam"][n % 2], "label": n % 2} for n in range(4)],
        [{"question": "q", "options": ["x", "y"], "label": label} for label in (0, 1)],
        [{"question": "q", "answer": "a", "weight": weight} for weight in (0, 75)],
        [{"question": "q", "answer": "a", "images": empty} for empty in (None, [], "", "[]", [None])],
        [{"question": "What is <image> in SVG?", "answer": "An element.", "message": "Hi"}],
    ],
)
def test_an_ordinary_column_is_no_flag_and_no_picture(tmp_path, rows):
    loaded = load_rows(tmp_path, rows)
    assert (len(loaded.samples), loaded.omissions) == (len(rows), [])


@pytest.mark.parametrize("marks", [(1, 0), (True, False), ("Y", "N"), (1, -1)])
def test_a_label_that_may_be_a_class_is_asked_about(tmp_path, marks):
    rows = [
        {"question": "q", "answer": text, "label": label} for text, label in zip("ab", marks, strict=True)
    ]
    with pytest.raises(InputError, match=r"--column keep=label.*--column keep= "):
        load_rows(tmp_path, rows)
    assert answers(load_rows(tmp_path, rows, columns={"keep": "label"})) == ["a"]
    assert answers(load_rows(tmp_path, rows, columns={"keep": None})) == ["a", "b"]
    assert answers(load_rows(tmp_path, rows, columns={"drop": "label"})) == ["b"]


def test_a_bad_reply_that_is_repeated_is_not_taken_for_a_class(tmp_path):
    rows = [
        {"prompt": "q", "completion": ["I cannot say.", "Here it is."][n % 2], "label": n % 2 == 1}
        for n in range(4)
    ]
    assert answers(load_everywhere(tmp_path, rows)) == ["Here it is."] * 2


def marked(column, marks, reply="completion"):
    return [{"prompt": f"Ask {n}.", reply: f"Say {n}.", column: mark} for n, mark in enumerate(marks)]


@pytest.mark.parametrize("column", ["label", "kto_tag", "is_correct"])
@pytest.mark.parametrize(
    "marks",
    [
        *((1, 0, gap, 1) for gap in (float("nan"), "NaN", None, "", "N/A", "null")),
        (1, -1, -1, 1),
        (1.0, -1.0, -1.0, 1.0),
        ("Y", "N", "n", "y"),
        ("WAHR", "FALSCH", "FALSCH", "WAHR"),
        ("👍", "👎", "👎", "👍"),
    ],
)
def test_a_flag_holds_in_any_spelling_and_with_gaps(tmp_path, column, marks):
    loaded = load_rows(tmp_path, marked(column, marks))
    assert (answers(loaded), len(loaded.omissions), loaded.faults) == (["Say 0.", "Say 3."], 2, [])


@pytest.mark.parametrize(
    ("column", "marks"),
    [
        ("weight", (1, 0, 2)),
        ("weight", (1, 0, 50)),
        ("sample_weight", (0.5, 0, None)),
        ("weight", ("0,5", "0", "NaN")),
        ("keep", (None, False, None)),
        ("skip", ("0", "1", "NaN")),
        ("exclude", ("", "x", "")),
    ],
)
def test_a_weight_or_a_sparse_flag_skips_only_the_marked_row(tmp_path, column, marks):
    assert answers(load_everywhere(tmp_path, marked(column, marks, "answer"))) == ["Say 0.", "Say 2."]


@pytest.mark.parametrize("column", ["label", "keep", "weight"])
def test_an_odd_mark_is_a_malformed_row(tmp_path, column):
    rows = marked(column, (1, 0, "unsure", 1))
    with pytest.raises(InputError, match=f"line 3: `{column}` must be .*max_bad_rows"):
        load_rows(tmp_path, rows)
    assert answers(load_rows(tmp_path, rows, max_bad_rows=0.5)) == ["Say 0.", "Say 3."]


@pytest.mark.parametrize(("column", "marks"), [("label", (0, 1, 2, 1, 0, 2)), ("weight", (0, 75))])
def test_a_column_that_may_still_be_a_flag_is_warned_about(tmp_path, caplog, column, marks):
    rows = marked(column, marks)
    assert len(load_rows(tmp_path, rows, columns={"keep": None}).samples) == len(rows) and not caplog.text
    assert len(load_rows(tmp_path, rows).samples) == len(rows) and f"--column keep={column}" in caplog.text
    assert "Say 0." not in answers(load_rows(tmp_path, rows, columns={"keep": column}, max_bad_rows=0.5))


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        (lambda text, n: {"text": text, "label": n}, {"question": "text", "answer": "label"}),
        (
            lambda text, n: {"text": text, "label": n == 1, "name": ["not spam", "spam"][n]},
            {"question": "text", "answer": "name"},
        ),
        (lambda text, n: {"prompt": text, "completion": ["not spam", "spam"][n], "label": n}, {}),
        (lambda text, n: {"prompt": [user(text)], "completion": [bot(["No.", "Yes."][n])], "label": n}, {}),
        (lambda text, n: {"messages": [user(text), bot(["Negative", "Positive"][n])], "label": n == 1}, {}),
        (
            lambda text, n: {
                "question": text,
                "options": ["False", "True"],
                "label": n == 1,
                "response": "So.",
            },
            {},
        ),
        (
            lambda text, n: {
                "question": text,
                "options": ["no", "yes"],
                "answer": ["no", "yes"][n],
                "label": n == 1,
            },
            {},
        ),
        (lambda text, n: {"question": text, "options": ["Yes", "No"], "label": n == 1}, {}),
    ],
)
def test_a_classification_file_keeps_both_classes(tmp_path, caplog, row, columns):
    loaded = load_rows(tmp_path, [row(f"Text {n}", n % 2) for n in range(4)], columns=columns)
    assert (len(loaded.samples), len(set(answers(loaded))), caplog.text) == (4, 2, "")


@pytest.mark.parametrize(
    "row",
    [
        lambda n: {
            "prompt": f"Text {n}",
            "completion": ["It is fine.", "It is rude."][n % 2],
            "label": n % 2,
        },
        lambda n: {
            "prompt": f"Text {n}",
            "completion": ["fine", "insult", "threat"][n % 3],
            "label": n % 3 > 0,
        },
        lambda n: {"prompt": f"Text {n}", "completion": f"Say {n}.", "label": n % 3 - 1},
        lambda n: {"question": f"Text {n}", "options": ["x", "y"], "answer": "x", "label": n % 2 == 1},
    ],
)
def test_a_label_that_fits_both_readings_loses_no_class(tmp_path, row):
    rows = [row(n) for n in range(6)]
    with pytest.raises(InputError, match="may be a class"):
        load_rows(tmp_path, rows)
    assert len(load_rows(tmp_path, rows, columns={"keep": None}).samples) == 6
    assert 0 < len(load_rows(tmp_path, rows, columns={"keep": "label"}).samples) < 6


def test_a_true_or_false_label_beside_options_rates_the_completion(tmp_path):
    rows = [{"prompt": "q", "options": ["x", "y"], "completion": text, "label": text == "y"} for text in "xy"]
    assert answers(load_rows(tmp_path, rows)) == ["y"]


def test_one_odd_label_does_not_switch_the_flag_off(tmp_path):
    rows = [
        {"prompt": "q", "completion": str(n), "label": label} for n, label in enumerate((True, False, "?"))
    ]
    with pytest.raises(InputError, match="line 3: `label` must be true or false"):
        load_rows(tmp_path, rows)


@pytest.mark.parametrize(
    "row",
    [
        json.loads((CASES / "image_rows.jsonl").read_text()),
        {"messages": [user("<video>Who waves?"), BAD], "videos": ["a.mp4"]},
        {"messages": [user("<audio>Who sings?"), BAD], "audios": ["a.wav"]},
        {"messages": [user([{"type": "image"}, {"type": "text", "text": Q}]), BAD]},
        {"messages": [user([{"type": "image_url", "image_url": {"url": "a.png"}}]), BAD]},
        {"messages": [user([{"type": "input_audio", "input_audio": {"data": "AA", "format": "wav"}}]), BAD]},
        {"messages": [user(Q, images=["a.png"]), BAD]},
        {"messages": [user(Q, img="a.png"), BAD]},
        {"messages": [ASK, BAD], "img": "scans/a.JPG"},
        {"messages": [ASK, BAD], "image_1": {"bytes": None, "path": "a.png"}},
        {"messages": [ASK, BAD], "image_url": "https://example.com/17"},
        {"messages": [ASK, BAD], "picture": "data:image/png;base64,AA"},
        {"messages": [ASK, BAD], "audio": {"array": [0.5, 0.25], "sampling_rate": 8000}},
        {"messages": [user("Who waves in this video?"), BAD], "video_url": "https://example.com/watch?v=1"},
        *(
            {"messages": [user(text), BAD]}
            for text in (
                "<image>\nWho?",
                "Who? <image>",
                "Who is in <image 1>?",
                "<|image_1|> Who?",
                "<audio>Who?",
            )
        ),
    ],
)
def test_a_row_with_a_picture_or_a_sound_is_skipped_and_reported(tmp_path, row):
    loaded = load_everywhere(tmp_path, [row, {"messages": [user([{"type": "text", "text": Q}]), GOOD]}])
    assert (loaded.samples, loaded.faults) == ([SINGLE], [])
    assert [(o.place, o.kind, "picture" in o.reason) for o in loaded.omissions] == [
        ("line 1", "skipped", True)
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "How do I reset it?", "video_url": "https://example.com/watch?v=1"},
        {"question": "Which port does this image expose?", "image": "nginx:1.2"},
        {"question": "Is it signed?", "images": ["ghcr.io/shop/api:2", "redis"]},
        {"question": "Has it sound?", "audio": "stereo"},
        {"messages": [user("How do I reset it?", video_url="https://example.com/watch?v=1")]},
        *(
            {"question": text}
            for text in (
                "Explain docker run <image>",
                "<video> tag: why is it silent?",
                "Why is it silent?\n<video>\n</video>",
                "Fix it:\n```yaml\nimage: <image>\n```",
            )
        ),
    ],
)
def test_a_link_a_name_or_a_tag_in_a_text_row_is_no_media(tmp_path, row):
    loaded = load_everywhere(tmp_path, [row | {"answer": "So."}])
    assert (answers(loaded), loaded.omissions) == (["So."], [])


def test_a_link_that_may_be_media_is_warned_about(tmp_path, caplog):
    rows = [{"question": "Who?", "answer": "Ada", "video": link} for link in ("https://example.com/1", None)]
    assert len(load_rows(tmp_path, rows).samples) == 2 and "--column media=video" in caplog.text
    assert len(load_rows(tmp_path, rows, columns={"media": "video"}).samples) == 1


def test_a_file_of_pictures_is_refused_unless_they_do_not_matter():
    with pytest.raises(InputError, match=r"no row is a sample.*--column media="):
        load(CASES / "image_rows.jsonl")
    assert answers(load(CASES / "image_rows.jsonl", columns={"media": None})) == ["Blue."]


def test_the_share_of_bad_rows_counts_rows_and_not_replies(tmp_path):
    rows = [{"messages": EARLIER * 10}, {"messages": [{"role": "nobody", "content": "x"}]}]
    with pytest.raises(InputError, match="1 of 2 rows are malformed"):
        load_rows(tmp_path, rows, max_bad_rows=0.4)
    assert load_rows(tmp_path, rows, max_bad_rows=0.5).rows == 2


def test_a_chat_beside_a_chosen_reply_is_not_learned_in_its_place(tmp_path):
    pair = {"messages": [ASK], "chosen": GOOD, "rejected": BAD}
    loaded = load_rows(tmp_path, [pair, {"messages": [ASK, BAD], "chosen": GOOD, "rejected": None}])
    assert {sample.answer for sample in loaded.samples} == {"A lemon."}
