"""A branch continues a trunk above the routing layer."""

from collections import Counter
from itertools import islice, repeat

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from test_experts import SAMPLES, plain_loss
from test_resume import CheckpointStore
from tiny import CAUSAL, backbone_of, reference_model

from router_core import Sample
from router_core.data.sample import StudySample
from router_core.experts.adapters import branch_of, saved_adapter
from router_core.experts.batches import mix_in, share_steps
from router_core.experts.config import LoraSettings
from router_core.experts.examples import to_examples
from router_core.experts.loss import Fit, measure_fit, reply_losses
from router_core.experts.lower_states import LowerStates
from router_core.experts.optimizer import OPTIMIZER
from router_core.experts.training import AdapterSpec, Branching, train_adapter
from router_core.experts.trunk import trunk_training
from router_core.experts.validation import BestCheckpoint

YES, NO = ([Sample(f"question {n}", answer) for n in range(8)] for answer in ("yes", "no"))


def train(backbone, folder, rows=SAMPLES, validation=SAMPLES, steps=3, first_block=0, dropout=0, **options):
    settings = LoraSettings(learning_rate=1e-2, dropout=dropout, checkpoint_seconds=0)
    store = options.pop("store", None)
    spec = AdapterSpec(rows, validation, settings, first_block, steps, seed=0, **options)
    return train_adapter(backbone, spec, folder, store=store)


def held_out(rows, source="s"):
    named = {"sample_id": "", "source": source, "split": "validation", "unit": ""}
    return [StudySample(**vars(row) | named) for row in rows]


def train_trunk(backbone, folder, rows=SAMPLES, validation=SAMPLES, steps=3, dropout=0, store=None):
    validation = held_out(validation)
    settings = LoraSettings(learning_rate=1e-2, dropout=dropout, checkpoint_seconds=0 if store else 300)
    with trunk_training(backbone, (rows, validation), settings, 0, store or CheckpointStore()) as training:
        training.run("trunk", steps, lambda history: history.steps >= steps)
        return training.save(folder)


def weights(folder):
    return {name: w.clone() for name, w in load_file(folder / "adapter_model.safetensors").items()}


def changed_blocks(folder, trunk):
    before = weights(trunk)
    return {
        int(name.split(".")[4]) for name, w in weights(folder).items() if not torch.equal(w, before[name])
    }


@pytest.fixture
def llama(tiny):
    return backbone_of(tiny("llama"))


@pytest.fixture
def trunk(llama, tmp_path):
    train_trunk(llama, tmp_path / "trunk", YES + NO, steps=10)
    return tmp_path / "trunk"


@pytest.mark.parametrize("family", CAUSAL)
def test_cached_lower_states_give_pefts_loss_and_gradients(tiny, family, tmp_path):
    backbone = backbone_of(tiny(family))
    train_trunk(backbone, tmp_path)
    examples = to_examples(backbone.prompter, [*SAMPLES, SAMPLES[0]])
    reference = PeftModel.from_pretrained(reference_model(tiny(family)), tmp_path, is_trainable=True)
    expected = plain_loss(reference, examples)
    expected.backward()

    with branch_of(backbone, tmp_path, 2) as adapter, backbone.packed():
        lower = LowerStates(backbone, 2)
        reply_losses(backbone, examples[::-2], lower)  # so that the batch has cached and new examples
        loss = reply_losses(backbone, examples, lower).mean()
        loss.backward()
        gradients = {name: p.grad for name, p in adapter.named_parameters() if p.requires_grad}

    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    assert len(gradients) == 2 * 7 * 2
    for name, gradient in gradients.items():
        torch.testing.assert_close(gradient, reference.get_parameter(name).grad, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("max_bytes", "passes"), [(10**9, 1), (0, 3)])
def test_the_lower_blocks_run_once_per_example_while_memory_lasts(llama, trunk, max_bytes, passes):
    calls, examples = Counter(), to_examples(llama.prompter, SAMPLES)
    with branch_of(llama, trunk, 2), llama.blocks[1].mlp.register_forward_hook(lambda *_: calls.update("x")):
        lower = LowerStates(llama, 2, max_bytes)
        losses = [measure_fit(llama, examples, len(examples), lower) for _ in range(3)]
    assert calls["x"] == passes and len(set(losses)) == 1


def test_a_branch_changes_only_the_upper_blocks_and_goes_on_from_the_trunks_optimizer(llama, trunk, tmp_path):
    options = {"first_block": 2, "branching": Branching(trunk), "keep_best": True}
    assert train(llama, tmp_path / "a", YES, YES, **options).kept_step == 3
    assert changed_blocks(tmp_path / "a", trunk) == {2, 3}
    (trunk / OPTIMIZER).unlink()
    train(llama, tmp_path / "b", YES, YES, **options)
    assert changed_blocks(tmp_path / "b", tmp_path / "a") == {2, 3}


def test_a_branch_of_one_step_learns_from_its_own_rows_and_not_from_the_trunks_last(llama, trunk, tmp_path):
    """Every weight moves against its own gradient. With the trunk's momentum, many would not."""
    with branch_of(llama, trunk, 2) as adapter, llama.packed():
        reply_losses(llama, to_examples(llama.prompter, YES)).mean().backward()
        gradients = {
            n.replace(".default", ""): p.grad for n, p in adapter.named_parameters() if p.requires_grad
        }
    train(llama, tmp_path / "a", YES, steps=1, first_block=2, branching=Branching(trunk))
    before, after = weights(trunk), weights(tmp_path / "a")
    gains = torch.cat([((before[name] - after[name]) * own).flatten() for name, own in gradients.items()])
    assert (gains > 0).float().mean() > 0.99


def test_a_checkpoint_with_more_right_tokens_wins_even_at_a_higher_loss():
    fits = iter([Fit(10, 0.5), Fit(7, 0.9), Fit(7, 0.8), Fit(8, 0.1)])
    best = BestCheckpoint([], lambda: next(fits))
    for step in range(4):
        best.check(step)
    assert best.position["step"] == 2


def test_a_branch_that_does_harm_keeps_the_trunks_weights(llama, trunk, tmp_path):
    options = {"first_block": 2, "steps": 8, "branching": Branching(trunk), "keep_best": True}
    assert train(llama, tmp_path / "a", YES, NO * 3, **options).kept_step == 0
    assert changed_blocks(tmp_path / "a", trunk) == set()
    assert train(llama, tmp_path / "few", YES, NO, **options).kept_step > 0  # too few rows to tell


def test_the_best_checkpoint_is_saved_and_not_the_last(llama, tmp_path):
    """The validation answers start like the training answers, so their loss first falls and then rises."""
    rows, validation = ([Sample(f"question {n}", f"the answer is {a}") for n in range(8)] for a in "xq")
    best, last = (train(llama, tmp_path / str(k), rows, validation, 40, keep_best=k) for k in (True, False))
    assert 0 < best.kept_step < last.kept_step == 40 and best.validation_loss < last.validation_loss
    with saved_adapter(llama, tmp_path / "True"):
        assert measure_fit(llama, to_examples(llama.prompter, validation), 8).loss == pytest.approx(
            best.validation_loss
        )


def test_other_clusters_rows_keep_a_branch_from_forgetting_them(llama, trunk, tmp_path):
    def loss_on_others(share):
        branching = Branching(trunk, NO, share)
        return train(llama, tmp_path / "a", YES, NO, 20, first_block=2, branching=branching).validation_loss

    assert loss_on_others(0.25) < 0.75 * loss_on_others(0)


def test_a_killed_branch_resumes_with_its_best_checkpoint(llama, trunk, tmp_path):
    for validation in (YES, NO * 3):  # the best is the last step, or the trunk
        options = {"first_block": 2, "steps": 6, "branching": Branching(trunk), "keep_best": True}
        whole, store = train(llama, tmp_path / "a", YES, validation, **options), CheckpointStore(kill_at=4)
        with pytest.raises(KeyboardInterrupt):
            train(llama, tmp_path / "b", YES, validation, store=store, **options)
        resumed = train(llama, tmp_path / "b", YES, validation, store=store, **options)
        for split, curve in vars(whole).pop("curves").items():
            assert resumed.curves[split] == pytest.approx(curve, rel=1e-3)
        assert vars(whole).pop("levelled") is resumed.levelled is None
        assert {name: getattr(resumed, name) for name in vars(whole)} == pytest.approx(vars(whole), rel=1e-3)
        assert store.writes == 6
        torch.testing.assert_close(weights(tmp_path / "a"), weights(tmp_path / "b"), atol=1e-3, rtol=0)


def test_rows_and_steps_are_shared_out_exactly():
    assert "".join(islice(mix_in(repeat("a"), repeat("b"), 0.25), 8)) == "aaabaaab"
    assert share_steps(10, [50, 30, 20]) == [5, 3, 2]
    assert sum(share_steps(10, [1] * 7)) == 10
