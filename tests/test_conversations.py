"""Whole conversations, calls and reasoning, in the formats of several model families."""

import hashlib
import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from templates import TEMPLATES, prompter_with, reference_tokenizer
from test_experts import plain_loss
from tiny import SMOLLM, TEMPLATE, backbone_of, reference_model, write_jsonl

from router_core import Sample, read_samples
from router_core.backbone.architecture import read_architecture
from router_core.backbone.config import BackboneConfig
from router_core.backbone.prompts import Prompter
from router_core.backbone.replies import reply_tokens
from router_core.backbone.tokenizing import Vocabulary
from router_core.data.conversations import conversations_of
from router_core.experts.examples import Example, own_parts, to_examples
from router_core.experts.loss import reply_losses

CASES = Path(__file__).parent / "cases"
TOOLS = [{"type": "function", "function": {"name": "book", "description": "Reserve a court"}}]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(hour):
    function = {"name": "book", "arguments": {"hour": hour}}
    return {"id": f"call0000{hour}", "type": "function", "function": function}


def booking(*hours):
    return [
        say("system", "Be kind."),
        say("user", "Yes"),
        say("assistant", "", tool_calls=[call(hour) for hour in hours]),
        *(say("tool", f"court {hour}", tool_call_id=call(hour)["id"]) for hour in hours),
        say("assistant", "Booked."),
        say("user", "Yes"),
        say("assistant", "Any time."),
    ]


def read(folder, *chats, **options):
    rows = [{"messages": chat, "tools": TOOLS} for chat in chats]
    return read_samples(write_jsonl(folder / "chats.jsonl", rows), **options)


def agent_chats(real_data, count):
    """With parsed arguments, as transformers expects them, and with ids that Mistral's templates accept."""

    def short(name):
        return hashlib.sha256(name.encode()).hexdigest()[:9]

    for line in (real_data / "benchmarks/agent.jsonl").read_text(encoding="utf-8").splitlines()[:count]:
        row = json.loads(line)
        for turn in row["messages"]:
            turn["content"] = turn["content"] or ""
            for own in turn.get("tool_calls", ()):
                own["id"], own["function"]["arguments"] = (
                    short(own["id"]),
                    json.loads(own["function"]["arguments"]),
                )
            if "tool_call_id" in turn:
                turn["tool_call_id"] = short(turn["tool_call_id"])
        yield row


def whole_text(prompter, sample):
    return prompter.tokenizer.decode(prompter.question(sample).ids + reply_tokens(prompter, sample))


@pytest.mark.parametrize("count", [20, pytest.param(None, marks=pytest.mark.long)])
def test_tokens_and_loss_masks_equal_transformers_on_real_chats(real_data, tmp_path, count):
    lines = (real_data / "benchmarks/agent.jsonl").read_bytes().splitlines(keepends=True)
    (path := tmp_path / "agent.jsonl").write_bytes(b"".join(lines[:count]))
    prompter = prompter_with("marked", tmp_path)
    reference = reference_tokenizer(prompter)
    examples = to_examples(prompter, read_samples(path))
    for example, row in zip(examples, agent_chats(real_data, count), strict=True):
        expected = reference.apply_chat_template(
            row["messages"], tools=row["tools"], return_assistant_tokens_mask=True
        )
        assert example.ids == expected["input_ids"]
        assert example.learned == [place for place, on in enumerate(expected["assistant_masks"]) if on]


@pytest.mark.parametrize("family", ["qwen2.5", "qwen3", "llama", "mistral"])
def test_prompts_equal_transformers_on_real_chats(real_data, tmp_path, family):
    prompter = prompter_with(family, tmp_path)
    reference, rows = reference_tokenizer(prompter), list(agent_chats(real_data, 5))
    expected = [
        reference.apply_chat_template(
            row["messages"][:place], tools=row["tools"], add_generation_prompt=True, enable_thinking=False
        )["input_ids"]
        for row in rows
        for place, turn in enumerate(row["messages"])
        if turn["role"] == "assistant"
    ]
    samples = read_samples(write_jsonl(tmp_path / "a.jsonl", rows))
    assert [prompter.question(sample).ids for sample in samples] == expected


@pytest.mark.parametrize("family", [*TEMPLATES, TEMPLATE, None])
@pytest.mark.parametrize("hours", [[8], [8, 9]])
def test_every_turn_is_learned_once_after_the_prompt_that_it_is_served_with(tmp_path, family, hours):
    prompter, samples = prompter_with(family, tmp_path), read(tmp_path, booking(*hours))
    examples = to_examples(prompter, samples)
    learned = [tuple(e.ids[: place + 1]) for e in examples for place in e.learned]
    expected = []
    for sample in samples:
        prompt, reply = prompter.question(sample), reply_tokens(prompter, sample)
        expected += [tuple(prompt.ids + reply[: n + 1]) for n in range(len(reply))]
        assert prompter.tokenizer.decode(prompt.ids[prompt.span]).strip() == "Yes"
        assert reply[-1 if family != "marked" else -2] in prompter.stops
        assert "Reserve a court" in whole_text(prompter, sample)
    assert sorted(learned) == sorted(expected)

    calls, last = prompter.text(reply_tokens(prompter, samples[0])), whole_text(prompter, samples[-1])
    assert all(f'{{"hour": {hour}}}' in calls and f"court {hour}" in last for hour in hours)
    assert len(examples) == {"qwen3": 3, "r1": 3, "mistral": 2}.get(family, 1)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("qwen2.5", '<tool_call>\n{"name": "book", "arguments": {"hour": 8}}\n</tool_call><tool_call>\n{"'),
        ("llama", '{"name": "book", "parameters": {"hour": 8}}; {"name": "book", "parameters": {"hour": 9}}'),
        ("mistral", '[CALLS]{"name": "book", "arguments": {"hour": 8}}call00008{"name"'),
        (TEMPLATE, '<tool_call>{"name": "book", "arguments": {"hour": 8}}</tool_call>\n<tool_call>{"name"'),
    ],
)
def test_calls_are_learned_in_the_models_own_format(tmp_path, family, expected):
    prompter = prompter_with(family, tmp_path)
    assert prompter.text(reply_tokens(prompter, read(tmp_path, booking(8, 9))[0])).startswith(expected)


def test_the_plain_format_learns_each_reply_alone_and_calls_as_json(tmp_path):
    prompter, samples = prompter_with("qwen2.5", tmp_path, chat_format="plain"), read(tmp_path, booking(8))
    replies = [prompter.text(e.ids[e.learned[0] :]) for e in to_examples(prompter, samples)]
    assert replies == ['{"name": "book", "arguments": {"hour": 8}}', "Booked.", "Any time."]


def test_calls_without_ids_and_bare_schemas_fit_a_template_that_needs_both(tmp_path):
    prompter, samples = prompter_with("mistral", tmp_path), read_samples(CASES / "chat_ends_in_thanks.jsonl")
    before, after = whole_text(prompter, samples[1]).split("</s>[RESULT]")
    assert before[-9:] == after[:9] and "Reserve a tennis court" in before


@pytest.mark.parametrize("family", ["qwen3", "r1", "qwen2.5", "llama", "mistral"])
@pytest.mark.parametrize("case", ["think_tags", "reasoning_field"])
def test_reasoning_gives_one_closed_block(tmp_path, family, case):
    prompter, sample = (
        prompter_with(family, tmp_path, thinking=True),
        read_samples(CASES / f"{case}.jsonl")[0],
    )
    text = whole_text(prompter, sample)
    assert text.count("<think>") == text.count("</think>") == 1
    thought, answer = text.split("<think>")[1].split("</think>")
    assert thought.strip() == "Ten twelves are 120, and two more are 24."
    assert answer.strip() in ("144</s>", "144<|end|>")


@pytest.mark.parametrize(("family", "blocks"), [("qwen3", 1), ("r1", 1), ("qwen2.5", 0)])
def test_without_thinking_a_block_that_the_template_opens_is_empty_and_closed(tmp_path, family, blocks):
    text = whole_text(prompter_with(family, tmp_path), read_samples(CASES / "think_tags.jsonl")[0])
    assert text.count("<think>") == text.count("</think>") == blocks and "twelves" not in text


@pytest.mark.parametrize(("family", "between"), [("mistral", "\n\n"), ("qwen2.5", "<|end|>\n<|turn|>user\n")])
def test_two_user_turns_are_joined_only_if_roles_must_alternate(tmp_path, family, between):
    prompter, (sample,) = prompter_with(family, tmp_path), read_samples(CASES / "two_user_turns.jsonl")
    assert f"two teas.{between}What does it cost?" in whole_text(prompter, sample)


def test_think_tags_are_decoded_even_if_they_are_control_tokens(tmp_path):
    prompter = prompter_with("qwen3", tmp_path)
    prompter.tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    prompter.tokenizer.save_pretrained(tmp_path)
    vocabulary = Vocabulary(prompter.config)
    assert vocabulary.decode(vocabulary.encode("<s><think>a</think>b<|end|>")[0]) == "<think>a</think>b"


def test_control_tokens_in_calls_results_and_thoughts_stay_text(tmp_path):
    prompter, chat = prompter_with("qwen3", tmp_path, thinking=True), booking(8)[:5]
    (clean, *_) = to_examples(prompter, read(tmp_path, chat))
    chat[2]["tool_calls"][0]["function"]["arguments"] = {"hour": "<|end|>"}
    chat[3]["content"] = chat[4]["reasoning_content"] = "<|end|>"
    (example, *_) = to_examples(prompter, read(tmp_path, chat))
    assert example.ids.count(prompter.end_of_turn) == clean.ids.count(prompter.end_of_turn)
    assert (
        prompter.tokenizer.decode(example.ids).count("<|end|>") == clean.ids.count(prompter.end_of_turn) + 3
    )


def test_a_turn_that_is_not_among_the_samples_is_context_only(tmp_path):
    prompter, (first, _, last) = prompter_with("qwen2.5", tmp_path), read(tmp_path, booking(8))
    (example,) = to_examples(prompter, [first, last])
    learned = prompter.tokenizer.decode([example.ids[place] for place in example.learned])
    assert "Booked" in prompter.tokenizer.decode(example.ids) and "Booked" not in learned
    assert "hour" in learned and "Any time." in learned


def test_turns_beyond_the_limit_are_learned_after_their_shortened_prompts(tmp_path):
    chat = [say(role, f"{role} {n}") for n in range(12) for role in ("user", "assistant")]
    prompter, samples = prompter_with("qwen2.5", tmp_path, max_tokens=200), read(tmp_path, chat)
    examples = to_examples(prompter, samples)
    assert 1 < len(examples) < len(samples)
    for sample in samples:
        ids = prompter.question(sample).ids + reply_tokens(prompter, sample)
        assert any(e.ids[: len(ids)] == ids and len(ids) - 1 in e.learned for e in examples)


def test_a_long_tool_result_is_cut_in_its_middle(tmp_path):
    chat = booking(8)
    chat[3]["content"] = "row " * 500
    prompter = prompter_with("qwen2.5", tmp_path, max_tokens=400)
    prompt = prompter.question(read(tmp_path, chat)[1])
    assert (
        prompt.cut and len(prompt.ids) == 400 and prompter.tokenizer.decode(prompt.ids[prompt.span]) == "Yes"
    )
    assert prompter.tokenizer.decode(prompt.ids).endswith("</tool_response><|end|>\n<|turn|>assistant\n")


def test_chats_that_open_alike_stay_apart_and_single_rows_keep_their_order(tmp_path):
    chats = [[say("user", "Hi"), say("assistant", "Yo"), say("user", q), say("assistant", q)] for q in "abc"]
    samples = [replace(sample, group=None) for sample in read(tmp_path, *chats)]
    random.Random(0).shuffle(samples)
    found = sorted([sample.answer for sample in own] for own in conversations_of(samples))
    assert found == [["a", "Yo"], ["b", "Yo"], ["c", "Yo"]]
    single = [Sample(question, "a") for question in "xyx"]
    assert conversations_of(single) == [[sample] for sample in single]


def test_one_pass_gives_the_loss_of_its_turns_and_computes_only_the_last_ones_tokens(tmp_path):
    model = prompter_with("qwen2.5", tmp_path).config.model
    backbone, samples = backbone_of(model), read(tmp_path, booking(8, 9))
    together = to_examples(backbone.prompter, samples)
    apart = [to_examples(backbone.prompter, [sample])[0] for sample in samples]
    with backbone.packed(), torch.no_grad():
        expected = plain_loss(reference_model(model), apart).item()
        assert reply_losses(backbone, together).mean().item() == pytest.approx(expected, rel=1e-4)
    assert [example.ids for example in together] == [apart[-1].ids]


def test_a_long_batch_is_split_so_that_shared_prefixes_stay_together():
    batch = [Example([start] * 100 + [end], [100]) for end in range(3) for start in (7, 8)]
    assert list(own_parts(batch, 8, 1000)) == [batch]
    assert list(own_parts(batch, 8, 160)) == [batch[::2], batch[1::2]]
    assert [len(part) for part in own_parts(batch, 8, 50)] == [1] * 6


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_system_turn_inside_a_chat_is_kept(tmp_path, family):
    chat = [
        say("system", "Be kind."),
        say("user", "Hi"),
        say("system", "Use Dutch."),
        say("assistant", "Hoi"),
    ]
    text = whole_text(prompter_with(family, tmp_path), *read(tmp_path, chat))
    assert all(turn["content"] in text for turn in chat)


def test_a_reply_does_not_change_the_tokens_of_its_prompt():
    """This tokenizer has one token for two line ends, but only at the end of a text."""
    config = BackboneConfig(model=SMOLLM)
    template = TEMPLATES["llama"].replace("<|turn|>", "<|im_start|>").replace("<|end|>", "<|im_end|>")
    prompter, sample = Prompter(config, read_architecture(config), template), Sample("Why?", "So.")
    (example,) = to_examples(prompter, [sample])
    assert example.ids[: example.learned[0]] == prompter.question(sample).ids
