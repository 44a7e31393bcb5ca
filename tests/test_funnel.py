import copy
import math
from dataclasses import dataclass

import pytest
import torch

from router_core.backbone.tokens import SampleStates, TokenBatch, TokenStates
from router_core.pooling.alignment import alignment, follow, info_nce
from router_core.pooling.config import FunnelConfig
from router_core.pooling.distillation import Scale
from router_core.pooling.folded import FoldedFunnel
from router_core.pooling.funnel import Funnel, FunnelBlock
from router_core.pooling.funnel_training import train_funnel


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def text(length, centre=0.0):
    return TokenStates(torch.randn(length, 12) + centre, torch.ones(length))


def lively(module):
    """Weights at which attention is far from uniform, so that a wrong score would show."""
    for name, parameter in module.named_parameters():
        torch.nn.init.normal_(parameter, std=1.5 if "queries" in name else 0.3)
    return module


def test_the_paper_sized_funnel_has_64_16_1_slots_and_302_million_parameters():
    with torch.device("meta"):
        funnel = Funnel(4096, 4096)
        latents = funnel(torch.empty(2, 9, 4096), torch.ones(2, 9, dtype=torch.bool))
    assert [tuple(part.shape) for part in latents] == [(2, 64, 4096), (2, 16, 4096), (2, 1, 4096)]
    assert round(sum(parameter.numel() for parameter in funnel.parameters()) / 1e6, 1) == 302.4


def test_a_block_is_torchs_four_head_attention_and_a_residual_mlp():
    block, batch = lively(FunnelBlock(5, 12, 16)), TokenBatch.of([text(7), text(3)])
    attention = torch.nn.MultiheadAttention(16, 4, kdim=12, vdim=12, batch_first=True)
    attention.load_state_dict(
        {
            "q_proj_weight": block.query.weight,
            "k_proj_weight": block.key.weight,
            "v_proj_weight": block.value.weight,
            "in_proj_bias": torch.cat([block.query.bias, block.key.bias, block.value.bias]),
            "out_proj.weight": block.output.weight,
            "out_proj.bias": block.output.bias,
        }
    )
    latents, _ = attention(block.queries.expand(2, -1, -1), batch.states, batch.states, ~batch.real)
    expected = latents + block.mlp[2](torch.nn.functional.gelu(block.mlp[0](latents)))
    torch.testing.assert_close(block(batch.states, batch.real), expected, atol=1e-4, rtol=1e-4)


def test_the_folded_funnel_equals_the_literal_one_padded_or_not():
    funnel, texts = lively(Funnel(12, 16)).double(), [text(1), text(9), text(40)]
    batch = TokenBatch.of(texts)
    folded = FoldedFunnel(funnel)(TokenBatch(batch.states.double(), batch.received, batch.real))
    for vector, one in zip(folded, texts, strict=True):
        literal = funnel(one.states.double()[None], torch.ones(1, len(one.states), dtype=torch.bool))
        torch.testing.assert_close(vector, literal[-1][0, 0], atol=1e-9, rtol=1e-9)
    assert not torch.allclose(folded[1], folded[2], atol=0.01)


def test_the_loss_is_equation_4_worked_by_hand():
    questions, answers = torch.tensor([[2.0, 0.0], [0.0, 5.0]]), torch.tensor([[3.0, 4.0], [0.0, 0.5]])
    # Cosines: the first question has 0.6 with its answer and 0 with the other; the second 1 and 0.8.
    first = math.exp(0.6 / 0.25) / (math.exp(0.6 / 0.25) + math.exp(0 / 0.25))
    second = math.exp(1 / 0.25) / (math.exp(0.8 / 0.25) + math.exp(1 / 0.25))
    assert info_nce(questions, answers, 0.25).item() == pytest.approx(
        -(math.log(first) + math.log(second)) / 2
    )


def test_all_three_blocks_are_aligned_and_the_teacher_gets_no_gradient():
    student, teacher = lively(Funnel(12, 16)), lively(Funnel(12, 16))  # the teacher could take gradients
    questions, answers = (TokenBatch.of([text(4), text(6), text(2)]) for _ in range(2))
    loss, _ = alignment(student, teacher, questions, answers, 0.25, micro_batch_size=3)
    loss.backward()

    blocks = zip(
        student(questions.states, questions.real), teacher(answers.states, answers.real), strict=True
    )
    assert loss.item() == pytest.approx(
        sum(info_nce(q.mean(1), a.mean(1), 0.25).item() for q, a in blocks) / 3
    )
    assert all(parameter.grad is None for parameter in teacher.parameters())
    assert all(block.queries.grad.abs().sum() > 0 for block in student.blocks)


def test_the_teacher_is_a_moving_average():
    student, teacher = Funnel(12, 16), Funnel(12, 16)
    before = copy.deepcopy(teacher)
    follow(teacher, student, FunnelConfig().ema)
    for now, old, fast in zip(teacher.parameters(), before.parameters(), student.parameters(), strict=True):
        torch.testing.assert_close(now, 0.95 * old + 0.05 * fast)


@dataclass
class Held:
    by_split: dict
    width: int = 12

    def count(self, split):
        return len(self.by_split[split])

    def pairs(self, split, shuffle=None):
        return iter(self.by_split[split])


def test_training_trades_the_questions_language_for_the_answers_topic():
    axes = torch.eye(12)
    topics, languages = torch.arange(320) % 2, torch.arange(320) // 2 % 2
    pairs = [
        SampleStates("", text(8, 2 * axes[topic] + 4 * axes[2 + language]), text(8, 4 * axes[topic]))
        for topic, language in zip(topics, languages, strict=True)
    ]
    data = Held({"train": pairs[:256], "validation": pairs[256:]})

    def train(learning_rate):
        config = FunnelConfig(recipe="paper", width=16, batch_size=16, epochs=4, learning_rate=learning_rate)
        student, curves = train_funnel(data, None, config, 0, torch.device("cpu"))
        vectors = FoldedFunnel(student)(TokenBatch.of([pair.question for pair in pairs[256:]]))
        gaps = [
            (vectors[label[256:] == 0] - vectors[label[256:] == 1]).mean(0).norm()
            for label in (topics, languages)
        ]
        return gaps[0] / gaps[1], curves

    (trained, curves), (untrained, _) = train(3e-3), train(1e-9)
    assert untrained < 1 and trained > 3
    assert [(c.epoch, c.split) for c in curves] == [
        (e, s) for e in (1, 2, 3, 4) for s in ("train", "validation")
    ]
    assert curves[-1].loss < curves[1].loss
    assert train(3e-3)[1] == curves


def test_a_distilled_funnel_reads_raw_states_with_a_huge_feature_and_points_at_unseen_targets(monkeypatch):
    loud, targets = torch.tensor([1.0] * 11 + [1e4]), {str(n): torch.eye(3)[n % 3] for n in range(320)}
    texts = [text(n % 9 + 4, 2 * torch.eye(12)[n % 3] + 5) for n in range(320)]
    pairs = [SampleStates(str(n), TokenStates(t.states * loud, t.received), t) for n, t in enumerate(texts)]
    data = Held({"train": pairs[:256], "validation": pairs[256:]})

    def held_out_cosine():
        config = FunnelConfig(width=16, batch_size=16, epochs=4, learning_rate=0.01)
        student, curves = train_funnel(data, targets, config, 0, torch.device("cpu"))
        vectors = FoldedFunnel(student)(TokenBatch.of([pair.question for pair in pairs[256:]]))
        cosine = (torch.nn.functional.normalize(vectors)[range(64), torch.arange(256, 320) % 3]).mean().item()
        assert cosine == pytest.approx(curves[-1].cosine, abs=1e-3)
        return cosine

    assert held_out_cosine() > 0.9
    monkeypatch.setattr(Scale, "of", lambda pairs: Scale(torch.zeros(12), torch.ones(12)))
    assert held_out_cosine() < 0.7


@pytest.mark.parametrize(
    ("settings", "rows", "expected"),
    [
        ({"recipe": "paper"}, 100, (3, 3e-4)),
        ({}, 50_000, (8, 1e-3)),
        ({}, 768, (25, 1e-3)),
        ({}, 10, (40, 1e-3)),
        ({"epochs": 2, "learning_rate": 0.5}, 10, (2, 0.5)),
    ],
)
def test_each_recipe_has_its_own_defaults(settings, rows, expected):
    config = FunnelConfig(**settings).with_defaults(rows)
    assert (config.epochs, config.learning_rate) == expected
