"""The fused LoRA layers, the loss in parts and gradient checkpointing, against PEFT and plain autograd."""

from collections import Counter
from copy import deepcopy

import pytest
import torch
from peft import LoraConfig, PeftModel, inject_adapter_in_model
from test_experts import SAMPLES, plain_loss
from test_families import OTHER_PACKED, OTHER_UNPACKED, TRAINED
from tiny import backbone_of, reference_model
from torch.nn import Sequential

from router_core.backbone.attention import Attention
from router_core.backbone.config import BackboneConfig
from router_core.experts import fused_lora as fused
from router_core.experts import loss, optimizer
from router_core.experts.adapters import new_adapter
from router_core.experts.config import LoraSettings
from router_core.experts.examples import to_examples
from router_core.experts.optimizer import new_optimizer


def lora_layer(base, **options):
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=8, target_modules=["0"], init_lora_weights=False, **options)
    model = torch.nn.Sequential(base)
    model.is_loaded_in_4bit = type(base).__name__ == "Linear4bit"
    return inject_adapter_in_model(config, model)


def outputs_and_gradients(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return [y, *torch.autograd.grad(y.float().square().sum(), [x, *weights])]


def nf4():
    bitsandbytes = pytest.importorskip("bitsandbytes")
    layer = bitsandbytes.nn.Linear4bit(64, 64, quant_type="nf4", compute_dtype=torch.float32).to("cpu")
    layer.support_avx512bf16_for_cpu = False  # in eval mode it would switch to a layout without gradients
    return layer


@pytest.mark.parametrize("base", [lambda: torch.nn.Linear(64, 24), nf4], ids=["linear", "nf4"])
def test_a_fused_layer_equals_peft_with_the_same_dropout(base, monkeypatch):
    model, x = lora_layer(base(), lora_dropout=0.25), torch.randn(2, 5, 64)
    dropped = torch.randint(64, (10, 18))
    mask = torch.zeros(10, 64, dtype=torch.bool).scatter(1, dropped, True).view_as(x)
    monkeypatch.setattr(fused.Dropout, "draw", lambda *_: (dropped, 0.75))
    with fused.fused_lora(Sequential(model), 5):
        found = outputs_and_gradients(model, x)
        without_dropout = model.eval()(x)
    torch.testing.assert_close(without_dropout, model(x), atol=1e-5, rtol=1e-4)
    model[0].lora_dropout["default"].register_forward_hook(lambda _, __, given: given * ~mask / 0.75)
    torch.testing.assert_close(found, outputs_and_gradients(model, x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True}])
def test_other_kinds_of_lora_keep_pefts_code(options):
    model, x = lora_layer(torch.nn.Linear(8, 8), **options), torch.randn(3, 8)
    with fused.fused_lora(Sequential(model), 3):
        found = outputs_and_gradients(model, x)
    torch.testing.assert_close(found, outputs_and_gradients(model, x))


def test_a_bfloat16_layer_keeps_float32_weights_but_no_float32_activations():
    model, x, kept = lora_layer(torch.nn.Linear(64, 24), lora_dropout=0.0), torch.randn(7, 64), []
    half = deepcopy(model)
    half[0].base_layer.bfloat16()
    with fused.fused_lora(Sequential(half), 7):
        found = outputs_and_gradients(half, x.bfloat16())
        with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
            half(x.bfloat16())
    assert [part.dtype for part in found] == [torch.bfloat16] * 2 + [torch.float32] * 2
    assert {part.dtype for part in kept if len(part) == len(x)} == {torch.bfloat16}
    for part, expected in zip(found, outputs_and_gradients(model, x), strict=True):
        assert (part - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(("tokens", "window"), [(9, None), (9, 4), (260, None)])
def test_attention_in_bfloat16_has_the_gradients_of_float32(tokens, window):
    torch.manual_seed(0)
    given, results = [torch.randn(2, heads, tokens, 8) for heads in (6, 2, 2)], []
    for dtype in (torch.bfloat16, torch.float32):
        parts = [part.to(dtype).requires_grad_() for part in given]
        output = Attention(0.3, window=window)(*parts)
        results.append([output, *torch.autograd.grad(output.float().square().sum(), parts)])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("share", [0.05, 0.6])
def test_dropout_loses_the_share_that_it_makes_up_for_and_depends_on_the_position_alone(share):
    torch.manual_seed(0)
    (dropout := fused.Dropout(4000)).positions = torch.tensor([*range(4000), 7])
    dropped, kept = dropout.draw(torch.empty(4001, 200), share)
    masks = torch.ones(4001, 200).scatter(1, dropped, 0)
    assert kept == pytest.approx(1 - share, abs=0.003)
    torch.testing.assert_close(masks.mean(dim=0), torch.full([200], kept), atol=0.03, rtol=0)
    torch.testing.assert_close(masks.T.corrcoef(), torch.eye(200), atol=0.08, rtol=0)
    assert masks[-1].equal(masks[7]) and not masks[-1].equal(masks[8])


def gradients_of(backbone, examples, folder=None, **settings):
    """The loss, the gradients and how often the last block's adapter ran, with random weights."""
    settings, calls = LoraSettings(**settings), Counter()
    torch.manual_seed(0)
    with new_adapter(backbone, settings, 0) as adapter:
        weights = {name: weight for name, weight in adapter.named_parameters() if weight.requires_grad}
        for weight in weights.values():
            torch.nn.init.normal_(weight, std=0.05)
        if folder:
            adapter.save_pretrained(folder, save_embedding_layers=False)
        layer = next(module for module in backbone.blocks[-1].modules() if hasattr(module, "lora_A"))
        layer.register_forward_pre_hook(lambda *_: calls.update("x"))
        backbone.model.train(bool(settings.dropout))
        found = optimizer.Gradients(backbone, settings, new_optimizer(backbone, settings), None)
        return found.compute(examples), {name: weight.grad for name, weight in weights.items()}, calls["x"]


@pytest.mark.parametrize("family", [*TRAINED, *OTHER_PACKED, *OTHER_UNPACKED, "gemma2"])
def test_a_family_has_pefts_gradients_in_parts_and_with_checkpointing(tiny, family, tmp_path, monkeypatch):
    backbone, sizes = backbone_of(tiny(family), max_answer_tokens=8), []
    examples = to_examples(backbone.prompter, SAMPLES[:2])
    monkeypatch.setattr(loss, "MAX_LOGITS", 5 * 704)
    head = backbone.model.get_output_embeddings()
    with head.register_forward_hook(lambda _, __, logits: sizes.append(logits.shape[1])):
        found, ours, calls = gradients_of(backbone, examples, tmp_path, dropout=0)
    assert (sizes, calls) == ([5, 5, 5, 1], 1)

    reference = PeftModel.from_pretrained(reference_model(tiny(family)), tmp_path, is_trainable=True).eval()
    expected = plain_loss(reference, examples)
    expected.backward()
    assert found == pytest.approx(expected.item(), rel=1e-4)
    theirs = {name: reference.get_parameter(name).grad for name in ours}
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=1e-3)

    on, off = (gradients_of(backbone, examples, dropout=0.3, gradient_checkpointing=c) for c in (True, False))
    assert (on[2], off[2]) == (2, 1)
    torch.testing.assert_close(on[:2], off[:2])
    if family != "gpt2":  # it has dropout of its own
        one_by_one = gradients_of(backbone, examples, dropout=0.3, batch_size=1)
        torch.testing.assert_close(one_by_one[:2], off[:2], atol=2e-4, rtol=1e-3)


def test_no_logits_are_kept_for_the_backward_pass(tiny):
    backbone, logits = backbone_of(tiny("llama")), []
    head = backbone.model.get_output_embeddings()

    def watch(_, __, output):
        logits.append(output)
        output.register_hook(lambda _: logits.clear())

    with new_adapter(backbone, LoraSettings(), 0), backbone.packed(), head.register_forward_hook(watch):
        losses = loss.reply_losses(backbone, to_examples(backbone.prompter, SAMPLES))
    assert losses.requires_grad and logits == []  # their backward pass is already done


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_checkpointing_turns_on_when_one_example_does_not_fit_unless_it_is_off(tiny, family, monkeypatch):
    backbone, sizes = backbone_of(tiny(family), max_answer_tokens=8), []
    examples = to_examples(backbone.prompter, SAMPLES[:4])
    expected = gradients_of(backbone, examples, dropout=0, batch_size=4)

    def small(backbone, batch, lower):
        """Has no room for the activations inside a block."""
        sizes.append(len(batch))

        def keep(tensor):
            if tensor.ndim == 3 and tensor.shape[-1] == backbone.model.config.intermediate_size:
                raise torch.OutOfMemoryError
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            return loss.reply_losses(backbone, batch, lower)

    monkeypatch.setattr(optimizer, "reply_losses", small)
    torch.testing.assert_close(gradients_of(backbone, examples, dropout=0, batch_size=4)[:2], expected[:2])
    assert sizes == [4, 2, 1, 4]
    with pytest.raises(torch.OutOfMemoryError):
        gradients_of(backbone, examples, gradient_checkpointing=False)


def test_nf4_starts_with_checkpointing_unless_it_is_off():
    found = [
        LoraSettings(gradient_checkpointing=given).starts_with_checkpointing(
            BackboneConfig(model="any", quantization=quantization)
        )
        for quantization in ("none", "nf4")
        for given in (None, True, False)
    ]
    assert found == [False, True, False, True, True, False]
