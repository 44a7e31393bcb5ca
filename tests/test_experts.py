import re
from collections import Counter
from itertools import islice

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from serving import answer_texts
from tiny import CAUSAL, DEMO_ROWS, DEPTH, SMOLLM, backbone_of, reference_model
from torch.nn.utils.rnn import pad_sequence

from router_core import Sample
from router_core.backbone.states import read_states
from router_core.experts.adapters import new_adapter, saved_adapter
from router_core.experts.batches import repeat_shuffled
from router_core.experts.config import LoraSettings
from router_core.experts.examples import to_examples
from router_core.experts.loss import measure_fit, reply_losses
from router_core.experts.training import AdapterSpec, train_adapter

SAMPLES = [Sample(row["question"], row["answer"]) for row in DEMO_ROWS[::137]]


def train(backbone, folder, samples=SAMPLES, first_block=2, steps=3, **settings):
    settings = LoraSettings(**{"learning_rate": 1e-2, **settings})
    return train_adapter(
        backbone, AdapterSpec(samples, samples, settings, first_block, steps, seed=0), folder
    )


def labels_of(example):
    return [token if place in example.learned else -100 for place, token in enumerate(example.ids)]


def plain_loss(model, examples, mask_question=True):
    """transformers' own loss on a padded batch."""
    ids = [torch.tensor(e.ids) for e in examples]
    labels = [torch.tensor(labels_of(e)) for e in examples] if mask_question else ids
    return model(
        input_ids=pad_sequence(ids, batch_first=True),
        attention_mask=pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
        labels=pad_sequence(labels, batch_first=True, padding_value=-100),
    ).loss


@pytest.mark.parametrize("family", CAUSAL)
def test_loss_and_gradients_equal_peft_with_question_tokens_masked(tiny, family, tmp_path):
    backbone = backbone_of(tiny(family))
    train(backbone, tmp_path, first_block=1, dropout=0)
    examples = to_examples(backbone.prompter, [*SAMPLES, SAMPLES[0]])
    reference = PeftModel.from_pretrained(reference_model(tiny(family)), tmp_path, is_trainable=True)
    expected = plain_loss(reference, examples)
    expected.backward()

    with saved_adapter(backbone, tmp_path) as adapter, backbone.packed():
        ours = {name: p.requires_grad_() for name, p in adapter.named_parameters() if "lora_" in name}
        losses = reply_losses(backbone, examples)
        losses.mean().backward()

    assert len(losses) == sum(len(example.learned) for example in examples)
    assert losses.mean().item() == pytest.approx(expected.item(), rel=1e-4)
    assert losses.mean().item() != pytest.approx(plain_loss(reference, examples, False).item(), rel=1e-2)
    assert len(ours) == 3 * 7 * 2
    for name, parameter in ours.items():
        torch.testing.assert_close(parameter.grad, reference.get_parameter(name).grad, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("first_block", "unchanged"), [(2, True), (0, False)])
def test_only_a_plugin_adapter_leaves_the_states_at_its_layer_unchanged(
    tiny, tmp_path, first_block, unchanged
):
    backbone = backbone_of(tiny("llama"))

    def states():
        found = read_states(backbone, [backbone.prompter.question(SAMPLES[0])], [1, 2])
        return found[1][0].states, found[2][0].states

    before = states()
    train(backbone, tmp_path, first_block=first_block)
    with saved_adapter(backbone, tmp_path):
        adapted = states()
    assert torch.equal(adapted[0], before[0]) == unchanged
    assert not torch.allclose(adapted[1], before[1], atol=1e-3)
    assert all(map(torch.equal, states(), before))

    projections = ["q", "k", "v", "o", "up", "down", "gate"]
    weights = load_file(tmp_path / "adapter_model.safetensors")
    assert {re.search(r"layers\.(\d+)\.\w+\.(\w+)_proj", name).groups() for name in weights} == {
        (str(block), name) for block in range(first_block, DEPTH) for name in projections
    }


def test_a_failure_leaves_no_adapter_on_the_backbone(tiny):
    backbone = backbone_of(tiny("llama"))
    with pytest.raises(KeyError), new_adapter(backbone, LoraSettings(), 0):
        raise KeyError
    assert not any("lora" in name or p.requires_grad for name, p in backbone.model.named_parameters())


def test_checkpointing_recomputes_only_adapted_blocks_and_changes_nothing(tiny, tmp_path):
    backbone, calls = backbone_of(tiny("llama")), Counter()
    hooks = [
        block.input_layernorm.register_forward_hook(lambda *_, index=index: calls.update([index]))
        for index, block in enumerate(backbone.blocks)
    ]
    losses = train(backbone, tmp_path / "on", gradient_checkpointing=True)
    for hook in hooks:
        hook.remove()
    assert calls == {0: 4, 1: 4, 2: 7, 3: 7}  # three steps and one validation batch
    assert train(backbone, tmp_path / "off") == losses
    torch.testing.assert_close(
        *(load_file(tmp_path / name / "adapter_model.safetensors") for name in ("on", "off"))
    )


def test_a_small_cluster_is_repeated_evenly():
    assert sorted(Counter(islice(repeat_shuffled("abc", seed=0), 16)).values()) == [5, 5, 6]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_expert_learns_its_answers_and_where_to_stop(tiny, tmp_path, dtype):
    backbone = backbone_of(tiny("llama"), max_answer_tokens=12, dtype=dtype)
    samples = [Sample("rain?", "no"), Sample("play a long song", "music on")]
    losses = train(backbone, tmp_path, samples, first_block=0, steps=50, batch_size=2)
    assert answer_texts(backbone, tmp_path, samples, batch_size=2) == ["no", "music on"]
    assert answer_texts(backbone, None, samples, batch_size=2) != ["no", "music on"]
    assert losses.validation_loss < measure_fit(backbone, to_examples(backbone.prompter, samples), 2).loss / 4


@pytest.mark.parametrize("family", [*CAUSAL, "real"])
def test_batched_answers_equal_stock_peft_one_by_one(tiny, family, tmp_path):
    model = SMOLLM if family == "real" else tiny(family)
    backbone, samples = backbone_of(model, max_answer_tokens=6), SAMPLES[:3]
    first_block = backbone.architecture.depth - 2
    losses = train(backbone, tmp_path, samples, first_block, steps=2, batch_size=2, learning_rate=3e-3)
    answers = answer_texts(backbone, tmp_path, samples, batch_size=3)

    reference, examples = (
        PeftModel.from_pretrained(reference_model(model), tmp_path),
        to_examples(backbone.prompter, samples),
    )
    assert losses.validation_loss == pytest.approx(plain_loss(reference, examples).item(), rel=1e-3)
    for answer, example in zip(answers, examples, strict=True):
        ids = torch.tensor([example.ids[: example.learned[0]]])
        stops = backbone.prompter.stops
        output = reference.generate(input_ids=ids, max_new_tokens=6, do_sample=False, eos_token_id=stops)
        assert answer == backbone.prompter.tokenizer.decode(output[0, ids.shape[1] :], True).strip()
