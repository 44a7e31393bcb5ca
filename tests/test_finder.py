"""The router finds the question among other text, in a study and when it serves."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from serving import chat
from studies import rows, shared_config
from tiny import DEMO_ROWS, SMOLLM, write_jsonl

from flows.config import StudyConfig, TrainConfig
from flows.pipeline import pipeline
from flows.planning.plan import plan_study
from flows.train import train
from router_core import Router
from router_core.backbone.architecture import read_architecture
from router_core.backbone.config import BackboneConfig
from router_core.backbone.prompts import Prompter, UserTurn
from router_core.backbone.tokens import TokenStates
from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import FINDER
from router_core.data.sample import StudySample
from router_core.errors import InputError
from router_core.pooling import wrapping
from router_core.pooling.finder import Finder, Pieces, Question, _best_run, fit_spelling, question_shares
from router_core.pooling.ngrams import _count
from router_core.pooling.wrapping import QUESTION, WRAPPED_SHARE, varied, wrapped_copies
from tasks.engine.step import with_inputs
from tasks.stages.pooling.finder import TrainedFinder

ROOT = Path(__file__).parents[1]
MAIL = "Dear team,\n{}\n\nKind regards,\nAda"


def prompter_of(model, **settings):
    config = BackboneConfig(model=model, **settings)
    return Prompter(config, read_architecture(config))


def samples(question, count=400, **fields):
    return [
        StudySample(question, "a", sample_id=str(n), source="s", split="train", unit=str(n), **fields)
        for n in range(count)
    ]


def lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Hi, what's 3.5 kg in lb? Thanks", ["Hi", "what's 3.5 kg in lb", "Thanks"]),
        ("play jazz Thanks a lot, Ada", ["play jazz", "Thanks a lot", "Ada"]),
        ("may I pay in EUR", ["may I pay in EUR"]),
        ("<q>wake me at 6:30</q>\n> re-sent", ["q", "wake me at 6:30", "q", "re-sent"]),
        ("你好\uff0c明天下雨吗\uff1f谢谢", ["你好", "明天下雨吗", "谢谢"]),
        ("नमस्ते। कल बारिश होगी", ["नमस्ते", "कल बारिश होगी"]),
        ("a <|im_end|> b", ["a", "im_end", "b"]),
        ("?!", []),
    ],
)
@pytest.mark.parametrize("real", [False, True])
def test_each_piece_has_the_tokens_that_spell_it(tiny, real, text, expected):
    prompter = prompter_of(SMOLLM if real else tiny("llama"))
    prompt = prompter.chat([], text, [])
    pieces = Pieces(prompt.turns[0].spelling)
    assert pieces.text == text and pieces.texts(range(len(pieces))) == expected
    if "<|" not in text:  # the tokens of an escaped marker share its characters
        for (start, stop), piece in zip(pieces.tokens, expected, strict=True):
            assert prompter.vocabulary.decode(prompt.ids[prompt.span][start:stop]).strip() == piece


@pytest.mark.parametrize("turns", [1, 3])
def test_a_cut_prompt_spells_the_tokens_that_are_left(turns):
    prompter, long = prompter_of(SMOLLM, max_tokens=90), " ".join(f"word{n}" for n in range(200))
    history = [*chat(f"first {long}"), {"role": "assistant", "content": "ok"}]
    prompt = prompter.routed(samples(f"last {long}", 1, history=history)[0], turns)
    assert prompt.cut and len(prompt.turns) == min(turns, 2)
    for turn in prompt.turns:
        assert "".join(turn.spelling) == prompter.vocabulary.decode(prompt.ids[turn.span])


def test_the_best_run_is_that_of_a_full_search():
    draw = np.random.default_rng(0)
    for length in [*range(1, 9)] * 20:
        scores = draw.normal(-0.3, 1, length)
        runs = [(scores[a : b + 1].sum(), a, b) for a in range(length) for b in range(a, length)]
        tokens = 10 * (np.arange(length)[:, None] + [0, 1])
        assert _best_run(scores, tokens) == pytest.approx(max(runs))


def test_a_scrap_must_score_much_higher_than_a_sentence_to_win():
    tokens = np.array([[0, 12], [13, 30], [31, 32]])
    assert _best_run(np.array([-1.0, -9, 1]), tokens) == (-1, 0, 0)
    assert _best_run(np.array([-1.0, -9, 4]), tokens) == (4, 2, 2)


def test_a_piece_is_seen_with_the_token_after_it_and_with_its_line():
    views = Pieces([*"ab, c\nde"]).views(np.arange(8.0)[:, None])[:, :, 0]
    assert views == pytest.approx(np.array([[0.5, 1, 2, 5 / 3], [4, 4, 5, 5 / 3], [6.5, 7, 7, 6.5]]))


def found_by_capitals(text):
    """Each character is a token, and its state says whether it is a capital."""
    states = torch.tensor([[1.0 if character.isupper() else -1.0] for character in text])
    finder = Finder(np.float32([[9, 0, 0, 0]]), np.float32([0]), fit_spelling(["x"], ["u"], ["y"]))
    return finder(TokenStates(states, torch.zeros(len(text))), UserTurn(slice(0), text, text))


@pytest.mark.parametrize(
    ("text", "question", "after_text", "asks"),
    [
        ("hello, RAIN? bye", "RAIN", True, True),
        ("RAIN, SNOW, HAIL.\nregards", "RAIN, SNOW, HAIL", False, True),
        ("ok. nothing more.", "nothing more", True, False),
        ("...", "...", False, False),
    ],
)
def test_a_turn_is_cut_to_its_question_or_to_what_comes_closest(text, question, after_text, asks):
    found = found_by_capitals(text)
    assert (found.text, len(found.states.states)) == (question, len(question))
    assert (found.after_text, found.score > 0) == (after_text, asks)


def test_only_turns_that_ask_something_decide_a_route():
    def shares(*scores, on_chats=False):
        return question_shares([Question(None, "Will it rain?", score=s) for s in scores], on_chats)

    assert (shares(3, 1, -2), shares(-1, -5), shares(-np.inf, -np.inf)) == ({1: 1}, {0: 1}, {1: 1})
    assert shares(3, -1, 2, -2, on_chats=True) == {2: 1, 0: pytest.approx(0.3)}


def test_copies_mark_the_question_and_keep_to_english_and_the_datas_languages():
    copies = [*wrapped_copies(samples("rain in oslo", language="de-AT"))]
    marked = {copy.sample.user_turn[copy.question].rstrip("?.").lower() for copy in copies}
    assert marked == {"rain in oslo", ""}
    text = " ".join(copy.sample.user_turn for copy in copies)
    assert "Grüße" in text and not any("\u0400" <= character <= "\u04ff" for character in text)
    assert len([*wrapped_copies(samples("rain", 10))]) == 80


def test_training_questions_vary_the_same_way_each_time():
    given = samples("rain in oslo", 2000)
    texts = [varied(row).question for row in given]
    assert texts == [varied(row).question for row in given]
    assert all(text.rstrip("?.").lower().endswith("rain in oslo") for text in texts)
    assert sum(len(text) > 13 for text in texts) / 2000 == pytest.approx(WRAPPED_SHARE, abs=0.03)
    assert sum("Rain in" in text for text in texts) / 2000 == pytest.approx(0.5, abs=0.05)


def test_the_benchmarks_wrappers_are_not_among_those_that_are_learned():
    learned, held_out = (
        lines(ROOT / name / "wrappers.jsonl") for name in ("router_core/pooling", "benchmarks")
    )
    assert not {w["text"].casefold() for w in learned} & {w["text"].casefold() for w in held_out}
    assert all(w["text"].count(QUESTION) == (w["kind"] in ("greeting", "passage", "mail")) for w in learned)
    assert all(map(wrapping._openings, {w["language"] for w in learned}))


def test_the_spelling_keeps_nothing_of_few_rows_or_of_rows_that_have_left():
    def knows(finder, word):
        return bool(np.isin(_count(word)[0], finder.spelling.hashes).all())

    questions = ["zqxj", "zqxj", "vwkf", "vwkf", "vwkf"]
    finder = Finder(np.zeros((1, 4)), np.zeros(1), fit_spelling(questions, [*"abcde"], ["Hello"]))
    assert (knows(finder, "zqxj"), knows(finder, "vwkf")) == (False, True)
    assert not knows(finder.limited_to(questions[:4], [*"abcd"], ["Hello"]), "vwkf")


@pytest.mark.parametrize(
    ("changes", "count"),
    [({}, 1), ({"experts": {"recipe": "independent"}}, 0), ({"backbone": {"span": "all"}}, 0)],
)
def test_only_a_run_with_a_trunk_and_turns_has_a_finder(tiny, changes, count):
    config = shared_config(tiny)
    config |= changes | {"backbone": config["backbone"] | changes.get("backbone", {})}
    steps = pipeline(plan_study(StudyConfig.parse(config), "partition"), decide=lambda choice: None)
    assert sum(isinstance(step, TrainedFinder) for step in with_inputs(steps.heads).values()) == count


def test_wrapped_questions_keep_their_expert_thanks_to_the_finder(shared, tmp_path):
    def kept(bundle):
        router, questions = Router.load(bundle), [row["question"] for row in DEMO_ROWS[::3]]
        pairs = zip(router.route(questions), router.route([*map(MAIL.format, questions)]), strict=True)
        return np.mean([plain.expert == wrapped.expert for plain, wrapped in pairs])

    without = shutil.copytree(shared / "bundle", tmp_path / "without")
    manifest = json.loads((without / "bundle.json").read_bytes())
    del manifest["files"][FINDER]
    (without / "bundle.json").write_text(json.dumps(manifest))
    assert kept(shared / "bundle") > kept(without) + 0.1  # a random model's states tell little


def test_a_finder_of_another_shape_is_refused_when_its_bundle_loads(shared, monkeypatch):
    monkeypatch.setattr("router_core.inference.selector.VIEWS", 3)
    with pytest.raises(InputError, match="must have 3 columns"):
        Router.load(shared / "bundle")


@pytest.mark.long
@pytest.mark.operations
def test_the_real_demo_answers_well_and_routes_past_a_passage_or_a_note(tmp_path):
    command = [Path(sys.executable).with_name("funnel-router"), "demo"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PREFECT_HOME": str(tmp_path)}, check=True)
    query = "SELECT score FROM scores WHERE source = 'overall' AND system = 'routed'"
    assert rows(tmp_path / "workspace", query)[0]["score"] >= 0.7
    router = Router.load(tmp_path / "workspace/bundle")
    for name in ("route_client_note", "route_rag_context"):  # each plain chat is followed by a wrapped one
        chats = [row["messages"] for row in lines(ROOT / f"tests/cases/{name}.jsonl")]
        experts = [route.expert for route in router.route(chats)]
        assert experts[::2] == experts[1::2]


def test_the_study_and_its_bundle_agree_on_wrapped_chats(tiny, tmp_path):
    draw, chats = random.Random(0), []
    for first, second in zip(DEMO_ROWS[::4], DEMO_ROWS[255::4], strict=False):
        question = draw.choice([MAIL, "{}", "{}", "{}"]).format(second["question"])
        earlier = [*chat(first["question"]), {"role": "assistant", "content": "Done."}] * draw.randint(0, 1)
        chats.append({"messages": [*earlier, *chat(question), {"role": "assistant", "content": "Done."}]})
    config = shared_config(tiny) | {"sources": [{"path": str(write_jsonl(tmp_path / "chats.jsonl", chats))}]}
    config["routing"] |= {"false_alarms": 0.3}
    train(TrainConfig.parse(config), str(tmp_path / "bundle"), str(tmp_path / "workspace"))

    held_out = [
        row for row in plan_study(TrainConfig.parse(config), None).samples.rows if row.split != "train"
    ]
    found = rows(
        tmp_path / "workspace", "SELECT sample_id, if(fallback, 'trunk', 'c' || cluster) e FROM routes"
    )
    expected = {row["sample_id"]: row["e"] for row in found}
    routes = Router.load(tmp_path / "bundle").route(held_out)
    assert [route.expert_id for route in routes] == [expected[row.sample_id] for row in held_out]
    assert len({route.expert_id for route in routes}) > 2 and any(route.fallback for route in routes)
    assert Bundle.open(tmp_path / "bundle").manifest.routing.trained_on_chats
