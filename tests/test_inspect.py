"""`inspect` says what `train` will do, and `train` stops where cutting would ruin the data."""

import json
import re
import shlex
from collections import Counter
from pathlib import Path

import pytest
from templates import TEMPLATES
from test_conversations import TOOLS, booking, say
from tiny import save_model, write_jsonl

from flows.commands.launching import launching
from flows.config_file import train_config
from flows.pipeline import pipeline
from flows.planning.plan import plan_study
from router_core import InputError
from router_core.backbone.architecture import read_architecture
from router_core.backbone.prompts import Prompter

CASES = Path(__file__).parent / "cases"


def facts(printed):
    cells = re.findall(r"^│ ([^│]*?) *│ ([^│]*?) *│$", printed[printed.index("┃ source") :], re.MULTILINE)
    found = {}
    for name, text in cells:
        if name:
            last = name
        found[last] = f"{found.get(last, '')} {text}".strip()
    return found


def chats(folder, tools=TOOLS, count=60):
    rows = []
    for n in range(count):
        chat = booking(8)
        chat[1]["content"] = f"Please book tennis court number {n} for me tomorrow morning."
        chat[-1] |= {"weight": int(n > 0)}
        rows.append({"messages": chat, "tools": tools})
    return str(write_jsonl(folder / "chats.jsonl", rows))


@pytest.fixture
def plan(tiny):
    def planned(files, model, *settings):
        settings = [f"encoder.model={tiny('xlm_roberta')}", "layers=1", *settings]
        return plan_study(train_config([str(file) for file in files], model, settings), None)

    return planned


def test_the_summary_agrees_with_the_plan(cli, tiny, plan, tmp_path):
    found = facts(cli("inspect", path := chats(tmp_path)))
    sizes = Counter(row.split for row in plan([path], tiny("llama"), "backbone.max_cut_rows=1").samples.rows)
    assert {split: int(found[split].split()[0]) for split in sizes} == sizes and len(sizes) == 3
    assert (found["rows read"], found["languages"]) == ("60", "en 179")
    assert found["replies"] == "179 in 60 conversations (text 119, after a tool's result 60, calls 60)"
    assert found["scorer for calls"] == "call" and "messages" in found["shape"]
    assert found["skipped"].startswith("1, first at chats.jsonl, line 1")


def limits(planned):
    return planned.config.backbone.max_tokens, planned.config.backbone.max_answer_tokens


def test_long_prompts_need_no_flag_and_the_advice_on_a_low_limit_works(cli, plan, tmp_path):
    model, path = save_model("llama", tmp_path / "model", context=8192), chats(tmp_path, TOOLS * 25, 20)
    fitted = plan([path], model)
    prompter = Prompter(fitted.config.backbone, read_architecture(fitted.config.backbone))
    prompts = [prompter.question(row) for row in fitted.samples.rows]
    assert not any(prompt.lost for prompt in prompts)
    assert 1024 < prompter.max_tokens < max(len(prompt.ids) for prompt in prompts) + 64
    assert not {"train would stop", "truncated"} & {*facts(cli("inspect", path, "--model", model))}

    low = "backbone.max_tokens=1024"
    with pytest.raises(InputError, match=r"chats: 100% of the rows would be cut") as stopped:
        plan([path], model, low)
    (advice,) = re.findall(r"Pass (.*?)\. ", str(stopped.value))
    assert advice in facts(cli("inspect", path, "--model", model, "--set", low))["train would stop"]
    assert limits(plan([path], model, *shlex.split(advice)[1::2])) == limits(fitted)
    assert limits(plan([path], model, low, "backbone.max_cut_rows=1")) == (1024, 256)


def test_the_limit_on_answers_fits_each_source_but_no_outlier(plan, tmp_path, caplog):
    def file(name, *lengths):
        rows = [
            {"question": f"{name} {n}?", "answer": "§" * (length // 2), "split": "train" if n else "test"}
            for n, length in enumerate(lengths)
        ]
        return write_jsonl(tmp_path / f"{name}.jsonl", rows)

    model = save_model("llama", tmp_path / "model", context=8192)
    short, essays = file("short", *[10] * 300, 3000), file("essays", 10, 900)
    assert limits(alone := plan([short], model)) == (1024, 256) and len(alone.samples.skipped) == 1
    assert limits(both := plan([short, essays], model)) == (1024, 960) and len(both.samples.skipped) == 1
    assert "context leaves" not in caplog.text
    plan([short], model, "backbone.max_answer_tokens=5000")
    assert "context leaves only 4096 tokens for backbone.max_answer_tokens" in caplog.text


@pytest.mark.parametrize(
    ("answer", "scorer", "stale"),
    [
        ('{"n": %d}', "null", True),
        ("%d", "null", True),
        ("It is %d or so", "null", False),
        ("%d", "exact", False),
    ],
)
def test_only_the_stored_scores_of_sums_and_structures_are_stale(plan, tiny, tmp_path, answer, scorer, stale):
    rows = [{"question": f"Why {n**5:x}?", "answer": answer % n} for n in range(60)]
    planned = plan([write_jsonl(tmp_path / "a.jsonl", rows)], tiny("llama"), f"scorer={scorer}")
    scores = pipeline(planned, decide=lambda choice: None).scores_of("routed")
    assert ("structured" in scores.identity["arguments"]) == stale


def test_long_answers_stop_the_run_only_if_they_are_many(plan, tiny, tmp_path):
    def file(long):
        rows = [{"question": f"Why {n}?", "answer": "So. " * (20 if n < long else 1)} for n in range(100)]
        return [write_jsonl(tmp_path / "a.jsonl", rows)]

    plan(file(10), tiny("llama"), "backbone.max_answer_tokens=16")
    with pytest.raises(InputError, match=r"11% .*--set backbone.max_answer_tokens=\d+\. "):
        plan(file(11), tiny("llama"), "backbone.max_answer_tokens=16")


def test_rows_that_no_limit_can_fit_get_other_advice(plan, tiny, tmp_path):
    with pytest.raises(InputError, match="context of 512 tokens is too short"):
        plan([chats(tmp_path, TOOLS * 25, 20)], tiny("llama"))


def test_what_a_template_cannot_do_is_said(plan, tmp_path, caplog):
    model = save_model("llama", tmp_path / "model", TEMPLATES["r1"], 8192)
    planned = plan([chats(tmp_path)], model)
    assert "ignores tools, so they are listed in the system turn" in caplog.text
    assert "has no format for calls" in caplog.text and planned.config.backbone.thinking is False
    assert planned.train_examples == len({row.group for row in planned.samples.rows if row.split == "train"})

    files = [chats(tmp_path), CASES / "reasoning_field.jsonl"]
    assert plan(files, model).config.backbone.thinking and "reasoning of" not in caplog.text
    plan(files, model, "backbone.thinking=false")
    assert "The reasoning of 2 replies is not learned" in caplog.text


def test_a_chat_that_the_template_rejects_is_named_by_file_and_line(plan, tmp_path):
    model = save_model("llama", tmp_path / "model", TEMPLATES["mistral"], 8192)
    odd = write_jsonl(
        tmp_path / "odd.jsonl",
        [
            {"messages": [*start, say("user", "Hi"), say("assistant", "Yo")]}
            for start in ([], [say("assistant", "Hey")])
        ],
    )
    with pytest.raises(InputError, match=r"^odd.jsonl: line 2: The chat template .* must alternate"):
        plan([chats(tmp_path), odd], model)


def test_each_file_can_have_its_own_mapping(cli, tmp_path):
    first = write_jsonl(tmp_path / "a.jsonl", [{"Title": "One?", "Body": "Not this", "Gold": "1"}])
    second = write_jsonl(tmp_path / "b.jsonl", [{"Title": "Not this", "Body": "Two?", "Gold": "2"}])
    flags = ["--column=answer=Gold", "--column=question=Title", "--format=jsonl"]
    printed = cli("inspect", first, second, *flags, "--column=b.jsonl:question=Body")
    assert [json.loads(line)["question"] for line in printed.splitlines()] == ["One?", "Two?"]
    with pytest.raises(InputError, match=r"c\.jsonl:question names no file"):
        cli("inspect", first, second, *flags, "--column=c.jsonl:question=Body")


def test_a_format_that_the_scorers_cannot_read_is_named(plan, tmp_path, caplog):
    plan([chats(tmp_path)], save_model("llama", tmp_path / "known", TEMPLATES["llama"], 8192))
    assert "cannot read" not in caplog.text
    odd = TEMPLATES["qwen2.5"].replace("call.function | tojson", "call.function.arguments.values() | list")
    plan([chats(tmp_path)], save_model("llama", tmp_path / "odd", odd, 8192))
    assert re.search("scorers cannot read how .* writes calls", caplog.text)


def test_losing_the_document_that_a_chat_is_about_stops_the_run(plan, tmp_path):
    turns = [say(role, f"{role} {n}") for n in range(12) for role in ("user", "assistant")]
    rows = [{"messages": [say("user", f"Contract {n}: " + "clause " * 400), *turns[1:]]} for n in range(12)]
    model = save_model("llama", tmp_path / "model", context=8192)
    with pytest.raises(InputError, match=r"100% .*--set backbone.max_tokens="):
        plan([write_jsonl(tmp_path / "a.jsonl", rows)], model, "backbone.max_tokens=1024")


def test_text_beside_a_call_that_the_template_drops_is_reported(plan, tmp_path, caplog):
    chat = booking(8)
    chat[2]["content"] = "One moment."
    files = [chats(tmp_path), write_jsonl(tmp_path / "a.jsonl", [{"messages": chat, "tools": TOOLS}])]
    for family, dropped in (("qwen2.5", False), ("llama", True)):
        plan(files, save_model("llama", tmp_path / family, TEMPLATES[family], 8192))
        assert ("text beside a call is not learned" in caplog.text) == dropped


def test_a_command_gives_a_warning_once(plan, tmp_path, caplog):
    arguments = [chats(tmp_path)], save_model("llama", tmp_path / "model", context=8192)
    with launching(str(tmp_path / "workspace"), lambda: plan(*arguments)):
        plan(*arguments)
    assert caplog.text.count("has no format for calls") == 1
