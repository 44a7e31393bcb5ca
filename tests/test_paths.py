"""The choice between the packed and the unpacked path, and the memory that attention takes."""

import logging
from dataclasses import replace

import pytest
import torch
from test_states import SAMPLES, assert_near, check_against_transformers
from tiny import backbone_of, reference_model, save_model
from torch.utils._python_dispatch import TorchDispatchMode

from router_core import InputError
from router_core.backbone.attention import Attention
from router_core.backbone.model import load_backbone
from router_core.backbone.packing import Packing
from router_core.backbone.prompts import Prompt
from router_core.backbone.states import read_states

ATTEND, INPUTS = Packing.attend, Packing.model_inputs
FAULTS = {
    "sinks": (
        "attend",
        lambda self, b, a, *qkv: ATTEND(self, b, replace(a, sinks=None), *qkv),
        "other states",
    ),
    "window": (
        "attend",
        lambda self, b, a, *qkv: ATTEND(self, b, replace(a, window=None), *qkv),
        "other states",
    ),
    "positions": ("model_inputs", lambda self: INPUTS(self) | {"position_ids": None}, "other states"),
    "crash": ("attend", lambda *_: [][0], "fails on a packed batch (IndexError)"),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_packed_path_falls_back_and_says_so(tiny, fault, dtype, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    sound = load_backbone(backbone_of(tiny("gpt_oss"), dtype=dtype).config)
    assert sound.packs and "runs on the packed path" in caplog.text
    prompts = [sound.prompter.question(sample) for sample in SAMPLES]
    expected = read_states(sound, prompts, [2])[2]

    method, broken, reason = FAULTS[fault]
    monkeypatch.setattr(Packing, method, broken)
    backbone = load_backbone(sound.config)
    assert not backbone.packs and "unpacked path" in caplog.text and reason in caplog.text
    if dtype == "float32":
        for own, other in zip(read_states(backbone, prompts, [2])[2], expected, strict=True):
            assert_near(own.states, other.states)


def test_a_window_that_only_a_mask_applies_is_noticed(tiny, monkeypatch):
    config = backbone_of(tiny("mistral")).config
    monkeypatch.setattr("router_core.backbone.architecture.Architecture.windowed", [True] * 4)
    assert not load_backbone(config).packs


def test_the_attention_pooler_works_on_the_unpacked_path_where_a_block_has_attention(tiny):
    backbone, reference = backbone_of(tiny("qwen3_5")), reference_model(tiny("qwen3_5"))
    prompts = [backbone.prompter.question(sample) for sample in SAMPLES]
    for prompt, found in zip(prompts, read_states(backbone, prompts, [1], attention=True)[1], strict=True):
        weights = reference(input_ids=torch.tensor([prompt.ids]), output_attentions=True).attentions[0]
        assert_near(found.received, weights[0].mean(dim=(0, 1))[prompt.span])
    with pytest.raises(InputError, match=r"Block 2 of .* has no attention weights"):
        read_states(backbone, prompts, [1, 2], attention=True)


def test_attention_sinks_take_their_share_of_the_attention(tiny):
    check_against_transformers(tiny("gpt_oss"), [0, 1], False, "user")


LONG = 1536  # tokens, which attention takes in three parts


class LargestTensor(TorchDispatchMode):
    rows = 0
    """The most rows of any matrix whose rows are about as long as the prompt."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.ndim > 1 and result.shape[-1] >= LONG:
            self.rows = max(self.rows, result.shape[-2])
        return result


@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma3", "gpt_oss", "qwen3_5"])
def test_a_long_prompt_gets_an_attention_matrix_only_for_a_pooler_that_reads_it(family, tmp_path):
    model = save_model(family, tmp_path, context=8192)
    ids = torch.randint(5, 700, [LONG], generator=torch.Generator().manual_seed(0)).tolist()
    found = {}
    for attention in (False, True):
        backbone = backbone_of(model)
        with LargestTensor() as largest:
            found[attention] = read_states(
                backbone, [Prompt(ids, slice(0, LONG), "")], [1], attention=attention
            )
        assert (largest.rows == LONG) if attention else (largest.rows <= 512)
    with torch.no_grad():
        expected = reference_model(model)(torch.tensor([ids]), output_hidden_states=True).hidden_states[2][0]
    torch.testing.assert_close(found[False][1][0].states, expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("window", [None, 300, 700])
def test_long_queries_after_cached_keys_equal_one_call(window):
    q, k, v = (torch.randn(1, heads, n, 8) for heads, n in ((4, 1100), (2, 1500), (2, 1500)))
    attention = Attention(0.3, window=window)
    assert_near(attention(q, k, v), attention.weights(q, k) @ v.repeat_interleave(2, dim=1))
