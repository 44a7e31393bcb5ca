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
    assert loaded.shapes[0].startswith("preference pair: chosen reply")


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


def test_a_label_that_may_be_a_class_is_asked_about(tmp_path):
    rows = [{"question": "q", "answer": text, "label": label} for text, label in (("a", 1), ("b", 0))]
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
    ],
)
def test_a_row_with_a_picture_or_a_sound_is_skipped_and_reported(tmp_path, row):
    loaded = load_everywhere(tmp_path, [row, {"messages": [user([{"type": "text", "text": Q}]), GOOD]}])
    assert (loaded.samples, loaded.faults) == ([SINGLE], [])
    assert [(o.place, o.kind, "picture" in o.reason) for o in loaded.omissions] == [
        ("line 1", "skipped", True)
    ]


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
