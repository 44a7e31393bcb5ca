"""Each model family goes through `train` and the server, and equals transformers with PEFT."""

import asyncio

import httpx
import pytest
import torch
from handmade import handmade_bundle
from peft import PeftModel
from safetensors.torch import load_file
from serving import answer_texts, chat, reference, reference_text
from studies import rows, shared_config
from test_states import SAMPLES, assert_near
from tiny import backbone_of, reference_model

from flows.config import TrainConfig
from flows.train import train
from router_core import Router, Sample
from router_core.backbone.states import read_states
from router_core.bundle.folder import Bundle
from router_core.engines import EngineOptions, start_service
from router_core.experts.adapters import saved_adapter
from router_core.experts.examples import to_examples
from router_core.experts.loss import reply_losses
from router_core.experts.lower_states import LowerStates
from router_core.serving.config import ServerOptions
from router_core.serving.server import create_app

PACKED = ["llama", "qwen2", "qwen3", "qwen3_moe", "gemma3", "gemma4", "mistral", "mixtral", "phi3", "gpt_oss"]
TRAINED = [*PACKED, "qwen3_5"]
# The others go through `train` only in the long tests, and get a handmade bundle in the quick ones.
QUICK = ["gemma4", "gpt_oss", "qwen3_5"]
OTHER_PACKED = ["phi", "qwen2_moe", "mistral3", "gpt2"]
OTHER_UNPACKED = ["qwen3_5_vision", "qwen3_next", "llama4", "gemma3n", "lfm2", "mamba"]


async def served_replies(bundle, requests):
    async with start_service(Bundle.open(bundle), EngineOptions()) as service:
        transport = httpx.ASGITransport(create_app(service, ServerOptions(), None))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            bodies = (
                {"model": m, "messages": chat(q), "max_tokens": 8, "temperature": 0} for m, q in requests
            )
            replies = await asyncio.gather(
                *(client.post("/v1/chat/completions", json=body) for body in bodies)
            )
    return [reply.raise_for_status().json() for reply in replies]


def check_serving(bundle, questions):
    """In one batch: routed questions, and one question for each of two experts and the base model."""
    requests = [*(("auto", q) for q in questions), *((name, questions[0]) for name in ("c0", "c1", "base"))]
    replies = asyncio.run(served_replies(bundle, requests))
    texts = [reply["choices"][0]["message"]["content"] for reply in replies]
    experts = [reply["route"]["expert_id"] for reply in replies]
    assert texts == [reference_text(bundle, e, q) for e, (_, q) in zip(experts, requests, strict=True)]
    assert texts[-1] != texts[-2]
    return experts[: len(questions)]


def check_answers(model, bundle, samples, tokens=8):
    backbone = backbone_of(model, max_answer_tokens=tokens)
    answers = answer_texts(backbone, bundle / "experts" / "c1", samples, batch_size=4)
    assert answers == [reference_text(bundle, "c1", sample.question, tokens).strip() for sample in samples]


@torch.no_grad()
def check_states_and_loss(model, adapter):
    backbone, expected = backbone_of(model), PeftModel.from_pretrained(reference_model(model), adapter)
    prompts = [backbone.prompter.question(sample) for sample in SAMPLES]
    examples = to_examples(backbone.prompter, SAMPLES)
    block, seen = expected.get_base_model().get_submodule(backbone.architecture.blocks)[2], []
    block.register_forward_hook(lambda _, inputs, output: seen.append(output))
    with saved_adapter(backbone, adapter):
        found = read_states(backbone, prompts, [2])[2]
        with backbone.packed():
            losses = reply_losses(backbone, examples)
    for prompt, own in zip(prompts, found, strict=True):
        expected(input_ids=torch.tensor([prompt.ids]))
        assert_near(own.states, seen[-1].flatten(0, -2)[prompt.span])
    wanted = []
    for example in examples:
        logits = expected(input_ids=torch.tensor([example.ids])).logits[0].log_softmax(dim=1)
        wanted += [-logits[place - 1, example.ids[place]] for place in example.learned]
    assert_near(losses, torch.stack(wanted))


@pytest.mark.parametrize(
    "family", [f if f in QUICK else pytest.param(f, marks=pytest.mark.long) for f in TRAINED]
)
def test_a_family_goes_through_train_and_serve(tiny, family, tmp_path):
    config, bundle, workspace = shared_config(tiny), tmp_path / "bundle", tmp_path / "workspace"
    config["backbone"]["model"] = tiny(family)
    config["sources"][0]["limit"] = 160
    config["partition"]["k"] = [2]
    config["experts"] |= {"total_steps": 9, "baselines": [], "learning_rate": 0.02}
    train(TrainConfig.parse(config), str(bundle), str(workspace))

    assert backbone_of(tiny(family)).packs == (family in PACKED)
    weights = load_file(bundle / "experts" / "c0" / "adapter_model.safetensors")
    assert all(weight.any() for weight in weights.values())  # so every adapted module got a gradient
    check_states_and_loss(tiny(family), bundle / "experts" / "c0")
    tested = rows(
        workspace,
        """SELECT question, if(fallback, 'trunk', 'c' || cluster) AS expert FROM routes JOIN samples
           USING (run, sample_id) WHERE split = 'test' ORDER BY sample_id LIMIT 6""",
    )
    check_answers(tiny(family), bundle, [Sample(row["question"], "") for row in tested])
    assert check_serving(bundle, [row["question"] for row in tested]) == [row["expert"] for row in tested]


@pytest.mark.parametrize("family", [*(f for f in TRAINED if f not in QUICK), *OTHER_PACKED, *OTHER_UNPACKED])
def test_other_families_train_and_serve_too(tiny, family, tmp_path):
    samples, _ = handmade_bundle(tiny(family), tmp_path, pooler="average")
    backbone, bundle = backbone_of(tiny(family)), tmp_path / "out"
    assert backbone.packs == (family in PACKED + OTHER_PACKED)
    check_answers(tiny(family), bundle, samples)
    check_states_and_loss(tiny(family), tmp_path / "b")
    assert check_serving(bundle, [sample.question for sample in samples]) == ["c0", "c1"] * 3


@pytest.mark.parametrize(("family", "exact"), [("llama", True), ("qwen3_5", True), ("gemma4", False)])
def test_a_branch_skips_the_lower_blocks_only_if_they_pass_on_nothing_else(tiny, family, exact):
    assert LowerStates(backbone_of(tiny(family)), 2).is_exact() == exact


@pytest.mark.parametrize("family", ["phi3_long", "rwkv"])
def test_a_model_whose_cache_expires_or_is_missing_still_generates_right(tiny, family, tmp_path):
    handmade_bundle(tiny(family), tmp_path, pooler="average")
    router, backbone = Router.load(tmp_path / "out"), backbone_of(tiny(family))
    ids, tokens = backbone.prompter.chat([], "Hi", []).ids, []
    assert len(ids) < 32
    while len(tokens) < 16 and not set(tokens) & set(backbone.prompter.stops):
        logits = reference(tmp_path / "out", "c1")[0](input_ids=torch.tensor([ids + tokens])).logits
        tokens.append(int(logits[0, -1].argmax()))
    assert len(ids + tokens) > 34
    assert router.generate("Hi", expert="c1", max_new_tokens=16)[0].text == backbone.prompter.text(tokens)
    questions = ["Hi", "Hi there", "Hi, will it rain?"]
    together = answer_texts(
        backbone_of(tiny(family), max_answer_tokens=16), tmp_path / "b", [Sample(q, "") for q in questions], 3
    )
    assert together == [router.generate(q, expert="c1", max_new_tokens=16)[0].text.strip() for q in questions]
