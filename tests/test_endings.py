"""A model that we ship stops: no cut answer is learned, and no expert ships whose replies do not end."""

import json
from contextlib import nullcontext

import pytest
from safetensors.torch import load_file, save_file
from studies import values
from tiny import SMOLLM, backbone_of, save_model, write_jsonl

import tasks.engine.sinks
from flows.adopt import adopt
from flows.config import StudyConfig, TrainConfig
from flows.export import export
from flows.extend import add_expert
from flows.planning.plan import plan_study
from flows.study import study
from flows.train import train
from router_core import InputError, Router
from router_core.backbone.model import check_end_token
from router_core.data.sample import StudySample
from router_core.evaluation.endings import check_replies_end
from router_core.experts.examples import to_examples
from tasks.stages.data.samples import Samples

LIMIT = 32
SPLITS = ["train"] * 3 + ["test", "validation", "test"]
UNTRAINED = {"recipe": "independent", "steps": 2, "learning_rate": 1e-6}


def rows_of(topic, answer, count):
    return [
        {"question": f"{topic} {n**5:x}", "answer": answer, "split": SPLITS[n % 6], "topic": topic}
        for n in range(count)
    ]


SHORT = rows_of("Will it rain in", "yes", 36) + rows_of("Play the song", "no", 33)
LONG = rows_of("Tell the story of", "So. " * LIMIT, 6)  # 8% of all
MORE = SHORT + rows_of("Will it rain at", "yes", 36) + rows_of("Play the tune", "no", 36)


def config_of(model, folder, rows, max_cut_rows=None, **experts):
    limits = {"max_tokens": 400, "max_answer_tokens": LIMIT} | (
        {"max_cut_rows": max_cut_rows} if max_cut_rows else {}
    )
    return {
        "backbone": {"model": model, "device": "cpu", **limits},
        "sources": [{"path": str(write_jsonl(folder / "rows.jsonl", rows))}],
        "representations": ["average"],
        "layers": [1],
        "partition": {"k": [2], "reducer": "none"},
        "experts": {"baselines": [], "steps": 20, "learning_rate": 0.02, **experts},
        "compute": {"retry_seconds": 0},
    }


def train_on(model, folder, rows, **settings):
    config = TrainConfig.parse(config_of(model, folder, rows, **settings))
    train(config, str(folder / "bundle"), str(folder / "workspace"))


@pytest.fixture(scope="module")
def stopping(tiny, tmp_path_factory):
    """A run with default safety, on data in which all answers of one topic are over the limit."""
    folder = tmp_path_factory.mktemp("stopping")
    train_on(tiny("llama"), folder, SHORT + LONG)
    return folder


@pytest.fixture(scope="module")
def endless(tiny, tmp_path_factory):
    """A run whose experts have learned nothing, so that the random model's replies run on."""
    folder = tmp_path_factory.mktemp("endless")
    train_on(tiny("llama"), folder, MORE, max_cut_rows=1, **UNTRAINED)
    return folder


def test_a_topic_with_long_answers_gets_no_expert_that_never_stops(stopping):
    router = Router.load(stopping / "bundle")
    assert {router.generate(row["question"])[0].finish_reason for row in LONG + SHORT[::12]} == {"stop"}
    skipped = values(stopping / "workspace", "SELECT place, reason FROM omissions WHERE kind = 'skipped'")
    reason = f"its answer is over {LIMIT} tokens (backbone.max_answer_tokens)."
    assert sorted(skipped) == [(f"line {number}", reason) for number in (70, 71, 72, 74)]


@pytest.mark.parametrize(
    "reply",
    [
        {"content": "So. " * 100},
        {"content": "So.", "reasoning_content": "Hm. " * 100},
        {"content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"a": "So. " * 100}}}]},
    ],
)
def test_a_cut_answer_is_learned_only_on_request(tiny, tmp_path, reply):
    turns = [{"role": "user", "content": "Go on."}, {"role": "assistant", **reply}]
    later = [{"role": "user", "content": "Thanks."}, {"role": "assistant", "content": "Bye."}]
    chats = [[{"role": "user", "content": r["question"]}, later[1]] for r in SHORT] + [turns + later]
    rows = [{"messages": chat, "split": SPLITS[n % 6]} for n, chat in enumerate(reversed(chats))]

    def learned(max_cut_rows):
        config = config_of(tiny("llama"), tmp_path, rows, max_cut_rows)
        config["backbone"]["max_answer_tokens"] = 100
        plan = plan_study(StudyConfig.parse(config), None)
        prompter = backbone_of(**plan.config.backbone.model_dump(exclude={"revision", "device"})).prompter
        examples = to_examples(prompter, [row for row in plan.samples.rows if row.split != "test"])
        last = [own.ids[place] for own in examples for place in own.learned if place + 1 not in own.learned]
        return plan.samples.rows, sum(token not in prompter.stops for token in last)

    (kept, cut), (all_rows, cut_on_request) = learned(None), learned(1)
    assert (cut, cut_on_request) == (0, 1)
    assert [row.question for row in all_rows if row not in kept] == ["Go on."]


@pytest.mark.parametrize(
    ("rows", "max_cut_rows", "until", "same"),
    [
        (SHORT, None, None, True),
        (SHORT + LONG, 1, None, True),
        (SHORT + LONG, None, "partition", True),  # nothing is learned
        (SHORT + LONG, None, None, False),
    ],
)
def test_only_skipped_rows_change_the_cache_keys(tiny, tmp_path, rows, max_cut_rows, until, same):
    config = StudyConfig.parse(config_of(tiny("llama"), tmp_path, rows, max_cut_rows, recipe="independent"))
    samples = plan_study(config, until).samples
    assert (samples.key == Samples.of(config.sources, config.seed).key) == same
    assert ("skipped" not in samples.identity["arguments"]) == same


def test_inspect_lists_the_rows_that_training_skips(cli, tiny, tmp_path):
    path, limit = write_jsonl(tmp_path / "a.jsonl", SHORT + LONG), f"backbone.max_answer_tokens={LIMIT}"
    words = cli("inspect", path, "--model", tiny("llama"), "--set", limit).replace("│", " ").split()
    assert "skipped 4, first at a.jsonl, line 70: its answer is over" in " ".join(words)


def test_an_end_token_that_the_model_never_learned_stops_the_run(tmp_path):
    model = save_model("llama", tmp_path / "model")
    end, weights = backbone_of(model).prompter.end_of_turn, load_file(tmp_path / "model/model.safetensors")
    weights["lm_head.weight"][-3:] = weights["lm_head.weight"][end] + 1e-3
    save_file(weights, tmp_path / "model/model.safetensors")
    with pytest.raises(InputError, match=r"never learned <\|end\|>, .* from 3 other tokens"):
        train_on(model, tmp_path, SHORT, max_cut_rows=1, **UNTRAINED)
    assert not list(tmp_path.glob("workspace/artifacts/adapter/*"))
    check_end_token(backbone_of(SMOLLM))


def test_train_and_export_write_no_expert_whose_replies_do_not_end(tiny, endless, tmp_path):
    config, workspace = config_of(tiny("llama"), endless, MORE, **UNTRAINED), str(endless / "workspace")
    with pytest.raises(InputError, match=r"replies of the expert \w+ do not end"):
        train(TrainConfig.parse(config), str(tmp_path / "out"), workspace)
    study(TrainConfig.parse(config | {"name": "again"}), workspace)
    with pytest.raises(InputError, match="do not end"):
        export(tmp_path / "out", workspace, run="again")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", ["train --from", "add-expert", "adopt"])
def test_nor_do_the_commands_that_start_from_a_bundle_or_adapters(tiny, endless, stopping, tmp_path, command):
    bundle, out, workspace = str(endless / "bundle"), str(tmp_path / "out"), str(tmp_path / "workspace")
    rows = MORE + rows_of("Will it rain on", "yes", 18) + rows_of("Play the hit", "no", 18)
    config = config_of(tiny("llama"), tmp_path, rows, max_cut_rows=0.5, **UNTRAINED)
    del config["partition"]
    with pytest.raises(InputError, match="do not end"):
        if command == "train --from":
            train(TrainConfig.parse(config), out, workspace, from_bundle=bundle)
        elif command == "add-expert":
            add_expert(StudyConfig.parse(config), bundle, out, workspace)
        else:
            adapters = [f"good={stopping}/bundle/experts/c0", f"bad={bundle}/experts/c0"]
            adopt(StudyConfig.parse(config), adapters, out, workspace)
    assert not (tmp_path / "out").exists()


def test_a_retrained_bundle_has_the_limit_that_it_was_trained_with(tiny, stopping, tmp_path):
    config = config_of(tiny("llama"), tmp_path, SHORT + LONG)
    config["backbone"]["max_answer_tokens"] = LIMIT + 1
    out = tmp_path / "out"
    train(TrainConfig.parse(config), str(out), str(tmp_path / "w"), from_bundle=str(stopping / "bundle"))
    assert json.loads((out / "bundle.json").read_text())["prompting"]["max_answer_tokens"] == LIMIT + 1


@pytest.mark.parametrize(
    ("ended", "running_on", "gold", "refused"),
    [
        (0, 8, 1, True),
        (36, 64, 1, True),
        (37, 63, 1, False),
        (0, 7, 1, False),
        (0, 8, 31, False),
        (0, 8, 99, True),
    ],
)
def test_clearly_more_than_half_of_an_experts_replies_must_run_on(tiny, ended, running_on, gold, refused):
    """The tokenizer has one token for each `~`. A gold answer of 31 just fits, with its end."""
    backbone = backbone_of(tiny("llama"), max_answer_tokens=LIMIT).config
    replies = ["~"] * ended + ["~" * LIMIT] * running_on
    rows = [
        StudySample("Why?", "~" * gold, sample_id=str(n), source="a", split="test", unit="u")
        for n in range(len(replies))
    ]
    answers = {str(n): {"expert": "c0", "answer": reply} for n, reply in enumerate(replies)}
    check_replies_end(backbone, rows, answers, ["c1"])
    with pytest.raises(InputError, match="c0") if refused else nullcontext():
        check_replies_end(backbone, rows, answers, ["c0"])


def test_adapters_that_were_trained_without_attention_sinks_are_not_exported(tiny, tmp_path, monkeypatch):
    config = config_of(tiny("gpt_oss"), tmp_path, SHORT, 1, **UNTRAINED)
    config["backbone"]["max_answer_tokens"], workspace = 1, str(tmp_path / "workspace")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(tasks.engine.sinks.KeyedBySinks, "key_marks", lambda step: {})
        study(StudyConfig.parse(config), workspace)
    with pytest.raises(InputError, match=r"attention sinks.* Run the study again"):
        export(tmp_path / "out", workspace)
    study(StudyConfig.parse(config), workspace)
    export(tmp_path / "out", workspace)
    assert len(Router.load(tmp_path / "out").experts) == 2
