"""Test answers come from the decoder that serves."""

from dataclasses import replace

import pytest
import torch
from handmade import SYSTEM, handmade_bundle
from serving import answer_texts, chat, reference_reply
from tiny import DEPTH, backbone_of

from router_core import Router, Sample
from router_core.backbone.model import load_backbone
from router_core.bundle.folder import Bundle
from router_core.inference.answering import answer_samples
from router_core.inference.generation import Generation
from router_core.inference.loaded import LoadedBundle
from router_core.inference.prefix_cache import PAGE
from router_core.inference.request import GenerationRequest, forced_route
from router_core.inference.weight_copies import forwards_from_copies


@pytest.fixture(scope="module")
def made(tiny, tmp_path_factory):
    found = {}

    def make(family):
        if family not in found:
            folder = tmp_path_factory.mktemp(family)
            found[family] = handmade_bundle(tiny(family), folder, pooler="average")[0], folder / "out"
        return backbone_of(tiny(family), max_answer_tokens=8), *found[family]

    return make


def hooks(backbone):
    return sum(len(part._forward_hooks) + len(part._forward_pre_hooks) for part in backbone.model.modules())


@pytest.mark.parametrize(("family", "packs"), [("gemma3", True), ("lfm2", False)])
def test_answers_equal_transformers_with_peft_and_the_router(made, family, packs):
    backbone, samples, bundle = made(family)
    samples = [replace(sample, history=SYSTEM) for sample in samples[:4]]
    router, before, found = Router.load(bundle), hooks(backbone), {}
    assert backbone.packs == packs
    for expert, adapter in (("c1", bundle / "experts" / "c1"), ("base", None)):
        found[expert] = answer_texts(backbone, adapter, samples, batch_size=3)
        chats = [[*SYSTEM, *chat(sample.question)] for sample in samples]
        assert found[expert] == [reference_reply(bundle, expert, own, 8).strip() for own in chats]
        served = router.generate(samples, expert=expert, max_new_tokens=8)
        assert found[expert] == [reply.text.strip() for reply in served]
    assert found["c1"] != found["base"] and hooks(backbone) == before
    assert answer_texts(backbone, None, [], batch_size=3) == []


def test_a_shared_system_prompt_is_computed_once(made):
    backbone, samples, _ = made("gemma3")
    samples = [replace(sample, history=SYSTEM) for sample in samples]
    system, read = len(backbone.prompter.encode_text(SYSTEM[0]["content"])), []
    embedding = backbone.model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].numel())):
        answer_texts(backbone, None, samples, batch_size=6)
    own = [len(backbone.prompter.question(sample).ids) - system + PAGE + 8 for sample in samples]
    assert system > 5 * PAGE and sum(read) < system + PAGE + sum(own)


def test_a_model_that_cannot_run_packed_still_answers_in_batches(made):
    backbone, samples, bundle = made("lfm2")
    samples, shapes = [replace(samples[0], question="Rain" + "?" * count) for count in range(6)], []
    embedding = backbone.model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape)):
        answers = answer_texts(backbone, None, samples, batch_size=6)
    assert answers == [reference_reply(bundle, "base", chat(s.question), 8).strip() for s in samples]
    assert len(shapes) < 16 and {rows for rows, _ in shapes} == {6}


def test_a_prompt_that_misses_steps_of_its_cohort_gets_the_same_answer(made):
    core = LoadedBundle(Bundle.open(bundle := made("lfm2")[2]))
    prompter, questions = core.backbone.prompter, ["Rain", "Rain??"]
    short, late = (
        Generation(GenerationRequest(prompter.chat([], question, []), 8, forced_route(core.bundle, "c1")))
        for question in questions
    )
    core.step([short, late])
    assert short.cohort[0] is late.cohort[0] and not late.tokens
    for generation, question in zip((short, late), questions, strict=True):
        while not core.step([generation])[0].finish:
            pass
        assert prompter.text(generation.tokens) == reference_reply(bundle, "c1", chat(question), 8)


def test_a_failure_leaves_no_hook_on_the_model(made):
    backbone, samples, bundle = made("gemma3")
    before = hooks(backbone)

    def fail(*_):
        raise MemoryError

    with backbone.blocks[3].register_forward_hook(fail), pytest.raises(MemoryError):
        answer_texts(backbone, bundle / "experts" / "c1", samples, batch_size=6)
    assert hooks(backbone) == before


def test_weights_from_16_bits_decode_from_a_half_copy_with_the_same_result(tiny, monkeypatch):
    backbone = load_backbone(backbone_of(tiny("qwen2"), max_answer_tokens=8, dtype="float32").config)
    samples = [Sample(question, "") for question in ("Will it rain?", "Play some jazz")]
    backbone.model.model.bfloat16().float()  # the output layer keeps all its bits
    copied = forwards_from_copies(backbone.model)
    if "fbgemm" in torch.backends.quantized.supported_engines:
        assert len(copied) == 7 * DEPTH and backbone.model.lm_head not in copied
    found = answer_samples(backbone, None, samples, 2)
    monkeypatch.setattr("router_core.inference.decoder.MOST_TOKENS", 0)
    expected = answer_samples(backbone, None, samples, 2)
    assert found == [(own.answer, pytest.approx(own.logprob, abs=1e-4)) for own in expected]


@pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="oneDNN has no bfloat16 here")
def test_a_copy_in_bfloat16_gives_the_layers_output():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 48), torch.nn.Linear(64, 50, bias=False)).bfloat16()
    copied = forwards_from_copies(model)
    with torch.no_grad():
        for layer in model:
            for x in (torch.randn(1, 1, 64).bfloat16(), torch.randn(1, 64, 9).bfloat16().mT):
                torch.testing.assert_close(copied[layer](x), layer(x), atol=0.01, rtol=0.01)
