import pytest
import torch
import transformers as tf

from router_core.backbone.prompts import Prompt
from router_core.errors import EngineError
from router_core.inference.request import GenerationRequest, Sampling
from router_core.inference.sampling import Sampler


def sampler(**options):
    return Sampler(GenerationRequest(Prompt([0], slice(0, 1), ""), 1, sampling=Sampling(seed=0, **options)))


@pytest.mark.parametrize(
    ("top_p", "top_k", "min_p"), [(1, 0, 0), (0.5, 0, 0), (0.9, 5, 0), (0.8, 0, 0.3), (0, 0, 0)]
)
def test_tokens_are_drawn_as_often_as_transformers_would_draw_them(top_p, top_k, min_p):
    logits = torch.randn(12, generator=torch.Generator().manual_seed(0))
    warpers = [tf.MinPLogitsWarper(min_p), tf.TopKLogitsWarper(top_k or 12), tf.TopPLogitsWarper(top_p)]
    expected = tf.LogitsProcessorList(warpers)(None, logits[None] / 1.5)[0].softmax(dim=0)
    draw = sampler(temperature=1.5, top_p=top_p, top_k=top_k, min_p=min_p)
    found = torch.tensor([draw(logits, []) for _ in range(4000)]).bincount(minlength=12) / 4000
    assert torch.equal(found > 0, expected > 0) and found == pytest.approx(expected, abs=0.025)


def test_broken_logits_fail_their_own_request():
    with pytest.raises(EngineError, match="no token a finite probability"):
        sampler(temperature=1)(torch.full([4], torch.nan), [])
