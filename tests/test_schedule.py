"""A trunk finds its own learning rate and length, keeps to a time limit, and goes on when it gets more."""

import json
import logging
import shutil
import time
from itertools import islice
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load
from studies import shared_config, stages_built, values, written
from test_branches import NO, YES, changed_blocks, held_out, train, train_trunk, weights
from test_resume import CheckpointStore
from tiny import backbone_of
from torch.optim.optimizer import register_optimizer_step_pre_hook

from flows.config import StudyConfig, TrainConfig
from flows.study import study
from flows.train import train as train_flow
from router_core import InputError, Sample
from router_core.bundle.folder import Bundle
from router_core.durations import parse_duration
from router_core.experts import training
from router_core.experts.config import LoraSettings
from router_core.experts.examples import to_examples
from router_core.experts.loss import measure_fit
from router_core.experts.optimizer import Gradients
from router_core.experts.schedule import (
    Check,
    Schedule,
    kinds,
    levelled_at,
    probe_steps,
    total_steps,
    trunk_steps,
)
from router_core.experts.training import Branching
from router_core.experts.trunk import probe_rates, trunk_training
from router_core.pace import Pace
from router_core.progress import progress
from storage.garbage import collect
from storage.report.recommendation import recommendation
from storage.warehouse import run_results
from storage.workspace import Workspace
from tasks.engine import run_bar

PACE = Pace(10.0, 0.0, 0.01, 0.01, 0.01, 0.0, 4, 4)


@pytest.fixture
def llama(tiny):
    return backbone_of(tiny("llama"))


@pytest.mark.parametrize(
    ("wrong", "step"),
    [
        ([1000, 800, 600], None),
        ([1000, 800, 790, 780, 400], 3),
        ([1000, 1200, 1100], 2),
        ([434, 395, 378], None),  # the calls, long before they level off
        ([139, 117, 119, 95, 100, 101], 5),  # of 44 rows, while 256 others improved at every check
        ([9, 0, 0], 2),
        ([5], None),
    ],
)
def test_a_trunk_has_levelled_off_once_a_check_gains_little(wrong, step):
    assert levelled_at([Check(n, tokens, loss=n) for n, tokens in enumerate(wrong)]) == step


@pytest.mark.parametrize(
    ("calls", "step"),
    [
        ([114, 113, 106, 96, 81], None),  # those of the mix, whose whole answers went from 2 to 10 of 45
        ([106, 96, 81, 80, 78], 4),
        ([30, 34, 28], 2),  # within chance
        ([60, 100, 45, 80], 3),  # a bad check makes no later one a gain
    ],
)
def test_prose_does_not_hide_that_short_answers_still_improve(calls, step):
    assert levelled_at([Check(n, 1860 + own, 1.0, (1860, own)) for n, own in enumerate(calls)]) == step


def test_rows_are_checked_by_source_and_format_and_rare_kinds_together(llama):
    calls = [Sample(f"call {n}", '{"name": "f"}', "call") for n in range(17)]
    rows = [*held_out(YES * 2 + calls), *held_out(NO * 3, "t"), *held_out(NO, "u"), *held_out(YES[:1], "v")]
    assert [*map(len, kinds(rows))] == [16, 17, 24, 9]
    with trunk_training(llama, (YES, rows), LoraSettings(), 0, CheckpointStore()) as trunk:
        check = trunk._check()
    whole, of_calls = (measure_fit(llama, to_examples(llama.prompter, own), 8) for own in (rows, calls))
    assert (check.wrong_tokens, check.loss) == pytest.approx(whole)
    assert check.by_kind[1] == of_calls.wrong_tokens < check.wrong_tokens


def test_no_trunk_levels_off_within_its_first_pass():
    assert [*islice(Schedule(1000).checks(), 4)] == [707, 1000, 1414, 2000]
    assert [*islice(Schedule(3).checks(), 2)] == [34, 48]


@pytest.mark.parametrize("share", [0.1, 0.6, 2 / 3, 0.9])
def test_a_trunks_length_survives_as_total_steps(share):
    assert all(trunk_steps(total_steps(steps, share), share) == steps for steps in range(1, 3000))


def test_the_probes_and_the_rival_add_at_most_half_to_the_shipped_steps():
    for total in range(1, 1000):
        assert 3 * probe_steps(total, 3) + total - trunk_steps(total, 2 / 3) <= total / 2
    assert [probe_steps(total, 3) for total in (60, 72, 216, 10**5)] == [0, 4, 12, 12]
    assert probe_steps(60, 3, asked_for=True) == 4


def test_probes_reject_a_rate_that_is_too_low_or_too_high(llama):
    settings = {rate: LoraSettings(learning_rate=rate) for rate in (1e-6, 3e-3, 1e3)}
    losses = probe_rates(llama, YES, settings, steps=6, seed=0)
    assert min(losses, key=losses.get) == 3e-3


def test_a_killed_or_continued_trunk_has_the_same_weights(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("router_core.experts.schedule._SHORTEST_PASS", 3)
    options = {"rows": YES + NO, "validation": YES, "dropout": 0.2}
    whole = train_trunk(llama, tmp_path / "whole", steps=7, **options)
    store = CheckpointStore(kill_at=2)
    with pytest.raises(KeyboardInterrupt):
        train_trunk(llama, tmp_path / "a", steps=5, store=store, **options)
    train_trunk(llama, tmp_path / "short", steps=5, store=store, **options)
    assert train_trunk(llama, tmp_path / "a", steps=7, store=store, **options) == whole
    assert store.writes == 7 and [*whole.curves["validation"]] == [2, 3, 4, 6, 7]
    assert changed_blocks(tmp_path / "a", tmp_path / "whole") == set()
    assert changed_blocks(tmp_path / "short", tmp_path / "whole") == {0, 1, 2, 3}


def test_the_rate_stays_in_the_trunk_and_falls_in_a_decay(llama, tmp_path):
    rates = []
    with register_optimizer_step_pre_hook(lambda own, *_: rates.append(own.param_groups[0]["lr"])):
        train_trunk(llama, tmp_path / "trunk", YES, [], steps=3)
        train(llama, tmp_path / "a", YES, [], steps=2, branching=Branching(tmp_path / "trunk", after_steps=3))
    assert rates == [0.01, 0.01, 0.01, 0.01, 0.005]


def test_a_trunk_saves_the_average_of_its_last_steps(llama, tmp_path):
    store, states = CheckpointStore(), []
    for steps in range(1, 5):
        train_trunk(llama, tmp_path, YES, [], steps, store=store)
        states.append(load(store.content)["weight.1"])  # the first B, which starts at zero
    shares = torch.tensor([1.0, 9, 45, 165])  # step (step + 1) ... (step + 7) / 8!
    saved = weights(tmp_path)["base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight"]
    torch.testing.assert_close(saved, torch.stack(states, dim=-1) @ (shares / shares.sum()))


def test_the_one_adapter_goes_on_with_the_rows_that_the_trunk_has_not_seen(llama, tmp_path, monkeypatch):
    rows, seen, examples_of = [Sample(f"question {n}", "yes") for n in range(40)], [], training.examples_of
    monkeypatch.setattr(training, "examples_of", lambda p, item: seen.extend(item) or examples_of(p, item))
    train_trunk(llama, tmp_path / "trunk", rows, [], steps=3)
    train(llama, tmp_path / "a", rows, [], steps=2, branching=Branching(tmp_path / "trunk", after_steps=3))
    assert sorted(row.question for row in seen) == sorted(row.question for row in rows)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("30m", 1800), ("1h30m", 5400), (" 1.5 H ", 5400), ("2 hours 5 min", 7500)],
)
def test_a_time_is_read_as_people_type_it(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["30", "", "0m", "-5m", "1:30", "5ms", "1h30", "1,5h"])
def test_a_time_that_could_mean_two_things_is_refused(text):
    with pytest.raises(InputError, match="such as 90s, 30m"):
        parse_duration(text)


def test_the_bar_corrects_the_estimate_and_hides_the_tasks_own_bars(monkeypatch, capsys):
    clock, step = SimpleNamespace(time=lambda: 0), SimpleNamespace(key="a", stage="adapter")
    monkeypatch.setattr(run_bar, "time", clock)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    bar = run_bar.RunBar()
    bar.expect({"a": 1080, "b": 660}, per_step=30)
    with bar.building("trunk", [step]), progress("own", 10, "step") as own:
        assert bar._bar.desc == "about 29 min left, trunk"
        clock.time = lambda: 1140  # twice as slow as expected
        own.update(5)
        assert bar._bar.desc == "about 40 min left, trunk 5/10"
        own.total = 20
        own.update(0)
        assert bar._bar.desc == "about 86 min left, trunk 5/20"
        own.last_print_t = own.start_t = 0  # as if it had run for long
        own.update(1)
    bar.close()
    assert "own" not in capsys.readouterr().err


def open_ended(tiny):
    config = shared_config(tiny) | {"representations": ["average"], "partition": {"k": 2}}
    config["sources"][0]["limit"] = 500
    config["backbone"]["max_answer_tokens"] = 2
    return TrainConfig.parse(config | {"experts": {"batch_size": 4, "baselines": ["single_adapter"]}})


def weights_of(bundle):
    return {
        name: digest for name, digest in Bundle.open(bundle).manifest.files.items() if "adapter_model" in name
    }


@pytest.fixture
def steps_taken(monkeypatch):
    """Counts the training steps. Each takes ten seconds, and so did the trial's."""
    taken, compute, started = [], Gradients.compute, time.time()
    monkeypatch.setattr(Gradients, "compute", lambda self, batch: taken.append(1) or compute(self, batch))
    monkeypatch.setattr("tasks.stages.estimate.measure_pace", lambda *_: PACE)
    clock = SimpleNamespace(time=lambda: started + 10 * len(taken))
    for module in ("tasks.engine.run_bar", "tasks.stages.experts.schedule"):
        monkeypatch.setattr(f"{module}.time", clock)
    monkeypatch.setattr("router_core.checkpoints.time", SimpleNamespace(monotonic=lambda: 10 * len(taken)))
    return taken


def test_a_run_keeps_to_its_time_and_goes_on_to_the_weights_of_one_without_a_limit(
    tiny, tmp_path, steps_taken, caplog
):
    config, workspace = open_ended(tiny), tmp_path / "workspace"

    def run(out, space=workspace, **options):
        before = len(steps_taken)
        run_id = train_flow(config, str(tmp_path / out), str(space), **options)
        with run_results(Workspace.open(str(space)), run_id) as results:
            return len(steps_taken) - before, " ".join(recommendation(results))

    with pytest.raises(
        InputError, match=r"needs about \d+ min, with the shortest training. Give it more --time"
    ):
        run("short", time="5m")
    assert not steps_taken
    first, advice = run("short", time="20m")
    assert 10 * first == pytest.approx(1200, rel=0.05)
    assert "it stopped at the time limit" in advice and "with more --time" in advice
    assert run("again", time="20m")[0] == 0

    cut = dict(values(workspace, "SELECT part, steps FROM compute WHERE system = 'single_adapter'"))
    collect(Workspace.open(str(workspace)), states=False, delete=True)
    caplog.set_level(logging.INFO)
    caplog.clear()
    second, advice = run("longer")
    assert "cut short" not in advice and caplog.text.count("Estimated time for the whole run") == 1
    whole, _ = run("whole", tmp_path / "other")
    assert weights_of(tmp_path / "longer") == weights_of(tmp_path / "whole") != weights_of(tmp_path / "short")
    assert second == whole - cut["trunk"] - cut["rate search"]

    parts = dict(values(workspace, "SELECT part, steps FROM compute WHERE system = 'single_adapter'"))
    assert whole == sum(parts.values()) + parts["adapters"] <= 1.5 * (parts["trunk"] + parts["adapters"])
    ((seconds,),) = values(workspace, "SELECT DISTINCT seconds FROM compute WHERE part = 'trunk'")
    assert seconds >= 10 * parts["trunk"] > seconds / 2  # both commands count, and each only once
    assert values(workspace, "SELECT DISTINCT levelled FROM adapters WHERE expert = 'trunk'") == [(True,)]

    # The recorded settings give the same adapters.
    ((recorded,),) = values(workspace, "SELECT config -> '$.experts' FROM runs")
    config, before = (
        TrainConfig.parse(config.model_dump(exclude_unset=True) | {"experts": json.loads(recorded)}),
        written(workspace),
    )
    assert run("fixed")[0] == 0 and "adapter" not in stages_built(workspace, before)


def test_without_enough_validation_rows_a_run_makes_three_passes(tiny, tmp_path):
    config = open_ended(tiny).changed({"experts.baselines": [], "experts.batch_size": 2})
    config = config.changed({"sources": [config.sources[0].model_copy(update={"limit": 60})]})
    train_flow(config, str(tmp_path / "bundle"), str(tmp_path / "workspace"))
    ((rows,),) = values(tmp_path / "workspace", "SELECT count(*) FROM samples WHERE split = 'train'")
    ((steps, reason),) = values(
        tmp_path / "workspace", "SELECT value, reason FROM choices WHERE setting = 'total steps'"
    )
    assert int(steps) == 3 * -(-rows // 2) and "fewer than 32 validation rows" in reason
    assert values(tmp_path / "workspace", "SELECT sum(steps) FROM adapters") == [(int(steps),)]


def test_a_shorter_trunk_leaves_the_longer_ones_checkpoint(shared, tiny, tmp_path, steps_taken):
    workspace, config = shutil.copytree(shared / "workspace", tmp_path / "workspace"), shared_config(tiny)
    config |= {"representations": ["average"]}
    for total, trunk in ((6, 4), (27, 18 - 16)):
        steps_taken.clear()
        config["experts"]["total_steps"] = total
        study(StudyConfig.parse(config), str(workspace), until="partition")
        assert len(steps_taken) == trunk and len([*workspace.glob("checkpoints/*")]) == 1


def test_a_time_limit_is_not_ignored(shared, tiny, tmp_path, steps_taken):
    config, places = TrainConfig.parse(shared_config(tiny)), (str(tmp_path / "out"), str(tmp_path / "w"))
    with pytest.raises(InputError, match="--from trains none"):
        train_flow(config, *places, from_bundle=str(shared / "bundle"), time="1h")
    with pytest.raises(InputError, match=r"needs about \d+ min. Give it more --time"):
        train_flow(config, *places, time="3m")
    assert not steps_taken
