import random
from dataclasses import replace

import pytest
import torch
from tiny import CAUSAL, DEMO_ROWS, DEPTH, SMOLLM, backbone_of, reference_model
from torch.nn.utils.rnn import pad_sequence

from router_core import Sample
from router_core.backbone.attention import Attention
from router_core.backbone.batching import causal_batches
from router_core.backbone.model import load_backbone
from router_core.backbone.resolve import choose_device
from router_core.backbone.states import read_states
from router_core.backbone.tokens import TokenBatch, TokenStates
from router_core.pooling.finder import Question
from router_core.pooling.pooler import Pooler
from router_core.pooling.poolers import find_pooler
from storage.artifacts import Artifact
from storage.shards import Shards, write_shard
from storage.tables import write_table
from storage.workspace import Workspace

SAMPLES = [
    *(Sample(row["question"], "a") for row in DEMO_ROWS[:7]),
    Sample(DEMO_ROWS[0]["question"], "the same prompt twice"),
    Sample("x", "a", history=[{"role": "system", "content": "Another prefix."}]),
]


@torch.no_grad()
def plain_outputs(reference, prompts, padded):
    """For each prompt, its hidden states [layers + 1, T, d] and attention [layers, heads, T, T]."""
    for group in [prompts] if padded else [[prompt] for prompt in prompts]:
        ids = pad_sequence([torch.tensor(prompt.ids) for prompt in group], batch_first=True, padding_value=1)
        mask = torch.arange(ids.shape[1]) < torch.tensor([[len(prompt.ids)] for prompt in group])
        out = reference(
            input_ids=ids, attention_mask=mask.long(), output_hidden_states=True, output_attentions=True
        )
        for row, prompt in enumerate(group):
            n = len(prompt.ids)
            yield torch.stack(out.hidden_states)[:, row, :n], torch.stack(out.attentions)[:, row, :, :n, :n]


def assert_near(actual, expected):
    assert actual.shape == expected.shape
    assert ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 2e-4


def check_against_transformers(model, layers, padded, span, samples=SAMPLES):
    backbone = backbone_of(model, span=span)
    prompts = [backbone.prompter.question(sample) for sample in samples]
    found = read_states(backbone, prompts, layers, attention=True)
    expected = list(plain_outputs(reference_model(model, backbone.architecture.causal), prompts, padded))
    for layer in layers:
        batch = TokenBatch.of(found[layer])
        for row, (prompt, (hidden, attention)) in enumerate(zip(prompts, expected, strict=True)):
            states = hidden[layer + 1][prompt.span]
            received = attention[layer].mean(dim=0).mean(dim=0)[prompt.span]  # eq. 5 and 6
            assert_near(found[layer][row].states, states)
            assert_near(Pooler(find_pooler("average"))(batch)[row], states.mean(dim=0))
            assert_near(Pooler(find_pooler("attention"))(batch)[row], received / received.sum() @ states)


@pytest.mark.parametrize(("padded", "span"), [(False, "user"), (True, "user"), (True, "all")])
@pytest.mark.parametrize("family", [*CAUSAL, "xlm_roberta"])
def test_states_and_pooling_equal_plain_transformers(tiny, family, padded, span):
    check_against_transformers(tiny(family), [0, 1, 2], padded, span)
    check_against_transformers(tiny(family), [2], padded, span)  # blocks 0 and 1 now use the fused kernel


def turns_of_two_chats():
    """Every turn of two chats that share a long system turn. One turn comes twice."""
    system = {"role": "system", "content": " ".join(row["question"] for row in DEMO_ROWS[:40:5])}
    samples = []
    for rows in (DEMO_ROWS[100:104], DEMO_ROWS[500:503]):
        history = [system]
        for row in rows:
            samples.append(Sample(row["question"], "a", history=history))
            history = samples[-1].turns
    return [*samples[::-1], samples[1]]


@pytest.mark.parametrize("family", CAUSAL)
def test_turns_that_share_long_prefixes_equal_plain_transformers(tiny, family):
    check_against_transformers(tiny(family), [0, 2], False, "user", turns_of_two_chats())


def test_a_conversation_is_computed_once_even_in_attention(tiny, monkeypatch):
    backbone, queries, attend = backbone_of(tiny("llama"), batch_tokens=800), [], Attention.__call__
    prompts = [backbone.prompter.question(sample) for sample in turns_of_two_chats()]

    def counted(attention, q, *others):
        queries.append(q.shape[0] * q.shape[2])
        return attend(attention, q, *others)

    monkeypatch.setattr(Attention, "__call__", counted)
    read_states(backbone, prompts, [0])
    assert sum(len(prompt.ids) for prompt in prompts) > 800
    assert sum(queries) == len({tuple(p.ids[: n + 1]) for p in prompts for n in range(len(p.ids))})


def test_prompts_without_a_long_prefix_stay_within_the_budget_when_padded():
    alone = [[n] * (1000 if n == 50 else 10) for n in range(200)]
    sharing = [[999] * 400 + [n] for n in range(100)]
    batches = list(causal_batches(alone + sharing, 4096))
    assert sorted(index for batch in batches for index in batch) == list(range(300))
    assert len(next(batch for batch in batches if 50 in batch)) <= 4 and max(map(len, batches)) > 50


def test_sharing_a_long_prefix_gives_the_same_gradients(tiny):
    backbone = backbone_of(tiny("llama"))
    sequences = [backbone.prompter.question(sample).ids for sample in turns_of_two_chats()]
    weight = backbone.blocks[0].self_attn.k_proj.weight

    def gradient(packing):
        with backbone.packed():
            logits = backbone.model(**packing.model_inputs()).logits
        return torch.autograd.grad(logits.square().mean(), weight)[0]

    packing = backbone.pack(sequences)
    weight.requires_grad_(True)
    try:
        assert packing.owned
        assert_near(gradient(packing), gradient(replace(packing, owned=None)))
    finally:
        weight.requires_grad_(False)


@pytest.mark.parametrize(
    ("padded", "span"), [(False, "user"), pytest.param(True, "all", marks=pytest.mark.long)]
)
def test_real_smollm_equals_plain_transformers(padded, span):
    check_against_transformers(SMOLLM, [14], padded, span)


def test_the_last_layer_is_read_before_the_final_norm(tiny):
    backbone, reference = backbone_of(tiny("llama"), span="all"), reference_model(tiny("llama"))
    prompts = [backbone.prompter.question(SAMPLES[0])]
    states = read_states(backbone, prompts, [DEPTH - 1])[DEPTH - 1][0].states
    ((hidden, _),) = plain_outputs(reference, prompts, padded=False)
    assert_near(reference.model.norm(states), hidden[-1])
    assert not torch.allclose(states, hidden[-1], atol=0.1)


def test_one_pass_stops_at_the_deepest_layer_and_computes_the_prefix_once(tiny):
    backbone = backbone_of(tiny("llama"))
    prompts = [backbone.prompter.question(Sample(text, "a")) for text in ("alpha", "7 beta gamma", "?")]
    seen = []
    hooks = [
        block.register_forward_pre_hook(
            lambda _, inputs, index=index: seen.append((index, inputs[0].shape[:2]))
        )
        for index, block in enumerate(backbone.blocks)
    ]
    read_states(backbone, prompts, [0, 1])
    for hook in hooks:
        hook.remove()
    prefix = prompts[0].span.start
    tokens = prefix + sum(len(prompt.ids) - prefix for prompt in prompts)
    assert prefix > 10
    assert seen == [(0, (1, tokens)), (1, (1, tokens))]


def test_batch_size_does_not_change_states(tiny):
    def states(batch_tokens):
        backbone = backbone_of(tiny("llama"), batch_tokens=batch_tokens)
        found = read_states(backbone, [backbone.prompter.question(sample) for sample in SAMPLES], [2])
        return torch.cat([text.states for text in found[2]])

    assert_near(states(1), states(4096))


def test_bfloat16_states_stay_bfloat16_and_pool_in_float32(tiny):
    def pooled(dtype):
        backbone = backbone_of(tiny("llama"), dtype=dtype)
        texts = read_states(
            backbone, [backbone.prompter.question(sample) for sample in SAMPLES], [1], attention=True
        )[1]
        assert texts[0].states.dtype == getattr(torch, dtype)
        return Pooler(find_pooler("attention"))(TokenBatch.of(texts))

    half, full = pooled("bfloat16"), pooled("float32")
    assert half.dtype == torch.float32
    assert torch.cosine_similarity(half, full).min() > 0.99


@pytest.mark.parametrize(
    ("gpus", "mps", "expected"), [(1, True, "cuda"), (0, True, "mps"), (0, False, "cpu")]
)
def test_the_best_device_is_chosen(monkeypatch, gpus, mps, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert choose_device("auto").type == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_shards_return_every_pair_bit_for_bit(tmp_path, dtype):
    def text(number):  # beyond float16's range, as a first token can be
        return TokenStates(
            (torch.randn(number % 5 + 1, 6) * 1e5).to(dtype), torch.full([number % 5 + 1], number / 1)
        )

    pairs = [(text(i), text(i + 1000)) for i in range(60)]
    artifact = Artifact(Workspace.create(str(tmp_path)), "states", "key")
    index = [
        {"key": str(start), "split": "train", "start": start, "stop": start + 10}
        for start in range(0, 60, 10)
    ]
    with artifact.draft({}) as out:
        write_table(out, "shard_index", index)
    for shard in index:
        with Artifact(artifact.workspace, "shards", shard["key"]).draft({}) as out:
            questions, answers = zip(*pairs[shard["start"] : shard["stop"]], strict=True)
            write_shard(out, list("abcdefghij"), [Question(own, "") for own in questions], answers)

    shards = Shards(artifact)
    read = list(shards.pairs("train", random.Random(0)))
    order = [int(pair.question.received[0]) for pair in read]
    assert (shards.count("train"), shards.count("test"), shards.width) == (60, 0, 6)
    assert order != sorted(order) == list(range(60))
    for number, pair in zip(order, read, strict=True):
        assert all(torch.equal(a.states, b.states) for a, b in zip(pair[1:], pairs[number], strict=True))


@pytest.mark.parametrize("family", CAUSAL)
def test_the_lower_blocks_alone_give_the_same_states(tiny, family, capfd):
    whole = backbone_of(tiny(family))
    capfd.readouterr()
    lower = load_backbone(whole.config, blocks=2)
    assert len(lower.blocks) == 2 and "UNEXPECTED" not in capfd.readouterr().err
    assert all(
        module is not lower.model.lm_head or module.weight is lower.model.get_input_embeddings().weight
        for module in lower.model.modules()
        if isinstance(module, torch.nn.Linear)
    )
    prompts = [whole.prompter.chat([], row["question"], []) for row in DEMO_ROWS[:3]]
    for own, other in zip(
        *(read_states(model, prompts, [1], attention=True)[1] for model in (lower, whole)), strict=True
    ):
        assert torch.equal(own.states, other.states) and torch.equal(own.received, other.received)
