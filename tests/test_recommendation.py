"""The advice at the end of `train`, on runs with made-up results."""

import shlex

import pytest
from made_up_runs import CONFIG, ROUTED, answers, made_up_run, sample

from flows.commands.summary import print_summary
from flows.runtime.form_words import for_its_reader
from storage.report.recommendation import recommendation
from storage.report.verdict import verdict
from storage.warehouse import run_results
from storage.workspace import Workspace

SERVE = "funnel-router serve '/models/my bundle'"


def right(count, of=100):
    return [1.0] * count + [0.0] * (of - count)


def trained(folder, routed, base=None, single=None, ship=None, train=200, levelled=False, **more):
    """Experts that took 100 steps of 8 examples, as did one adapter."""
    scorer, fields = more.pop("scorer", "exact"), more.pop("fields", lambda number: {})
    samples = [sample(n, **fields(n)) for n in range(len(routed))]
    samples += [sample(n + 1000, "train", **fields(n)) for n in range(train)]
    fit = {"steps": 100, "train_rows": train, "validation_loss": 1.0}
    tables = [
        ("answers", {"system": "routed", **ROUTED}, answers(routed, scorer)),
        ("adapters", {"system": "routed", "expert": "trunk"}, [fit | {"levelled": levelled}]),
        ("adapters", {"system": "single_adapter"}, [fit]),
        ("answers", {"system": "base"}, answers(base or [], scorer)),
        ("answers", {"system": "single_adapter", "regime": "all_layers"}, answers(single or [], scorer)),
        ("answers", {"system": "lookup"}, answers(more.pop("lookup", []), scorer)),
        ("choices", {}, [{"setting": "ship", "value": ship, "chosen": True, "reason": "why"}] * bool(ship)),
        ("choices", {}, [{"setting": "total steps", "reason": reason} for reason in more.pop("length", [])]),
    ]
    return made_up_run(folder, samples, tables, **more)


def advice(workspace):
    with run_results(workspace) as results:
        return recommendation(results)


GOOD = {"routed": right(90), "base": right(10), "single": right(80)}
ZERO = {"routed": right(0), "base": right(0)}
MORE_DATA = "add rows to '/data/my faq.csv'"
CASES = {
    "experts": (GOOD | {"ship": "experts"}, "ship the experts", "0.900 against 0.100", SERVE),
    "one adapter": (GOOD | {"ship": "single_adapter"}, "ship one adapter", "0.800 against 0.100", SERVE),
    "forced": (GOOD | {"routed": right(60)}, "ship the experts", "loses to one adapter", SERVE),
    "no baselines": ({"routed": right(90)}, "ship the experts", "base model was not scored", SERVE),
    "only the unshipped one is good": (
        GOOD | {"single": right(0), "ship": "single_adapter"},
        "train for more steps",
        "0.000, which is about 0",
        "--set experts.steps=100",
    ),
    "few units": (
        GOOD | {"fields": lambda n: {"unit": f"u{n % 9}"}},
        "get more data",
        "9 independent questions",
        MORE_DATA,
    ),
    "no verdicts": ({"routed": [None] * 50}, "get more data", "0 independent questions", MORE_DATA),
    "half a pass": (ZERO | {"train": 1600}, "train for more steps", "0.50 passes", "experts.steps=300"),
    "total_steps": (
        ZERO | {"config": CONFIG | {"experts": CONFIG["experts"] | {"steps": None, "total_steps": 100}}},
        "train for more steps",
        "before the model had stopped improving",
        "--set experts.total_steps=200",
    ),
    "out of time": (
        ZERO | {"length": ["the time limit stopped the trunk"], "levelled": None},
        "train for more steps",
        "it stopped at the time limit",
        "with more --time",
    ),
    "overfitted": (ZERO | {"levelled": True}, "get more data", "stopped improving", MORE_DATA),
    "many passes": (ZERO | {"train": 40}, "get more data", "20.00 passes", MORE_DATA),
    "clearly above 0, but barely": (
        {"routed": [0.04] * 100, "base": right(0), "scorer": "chrf", "levelled": True},
        "get more data",
        "chrF on 100 test questions is 0.040",
        MORE_DATA,
    ),
    "wide interval": (
        GOOD | {"base": right(89), "levelled": True},
        "get more data",
        "no clear difference from the base model",
        MORE_DATA,
    ),
    "below the base model": (
        GOOD | {"base": right(100)},
        "train for more steps",
        "loses to the base",
        "--set",
    ),
    "always the commonest answer": (
        GOOD | {"fields": lambda n: {"answer": "yes" if n % 100 < 90 else "no"}},
        "train for more steps",
        "the most common answer: exact match 0.900 against 0.900",
        "--set",
    ),
    "no better than a lookup": (
        GOOD | {"lookup": right(89)},
        "train for more steps",
        "no clear difference from the lookup without a model",
        "--set",
    ),
    "better than a lookup": (GOOD | {"lookup": right(50)}, "ship the experts", "beats the lookup", SERVE),
    "mostly wrong, still learning": (GOOD | {"routed": right(40)}, "train for more steps", "0.400", "--set"),
    "a hard task": (GOOD | {"routed": right(40), "levelled": True}, "ship the experts", "0.400", SERVE),
    "mostly wrong": (GOOD | {"routed": right(40), "levelled": True}, "ship the experts", "are wrong", SERVE),
    "a scorer below 0": (
        {"routed": [-1.0] * 100, "base": [-9.0] * 100, "scorer": "mine"},
        "ship the experts",
        "mine -1.000 against -9.000",
        SERVE,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_advice_follows_the_evidence(tmp_path, case):
    run, headline, reason, command = CASES[case]
    first, *reasons, last = advice(trained(tmp_path, **run))
    assert first == f"Recommendation: {headline}."
    assert reason in " ".join(reasons) and command in last
    assert "ship" in headline or "ship" not in " ".join([*reasons, last])


@pytest.mark.parametrize(
    ("run", "cut_short", "unmeasured"),
    [({"levelled": True}, False, False), ({}, True, False), ({"train": 1600, "scorer": "chrf"}, True, True)],
)
def test_the_advice_to_ship_says_what_is_not_done(tmp_path, run, cut_short, unmeasured):
    said = " ".join(advice(trained(tmp_path, **GOOD, **run)))
    assert said.startswith("Recommendation: ship") and ("--set experts.steps" in said) == cut_short
    assert ("was cut short" in said, "Correctness was not measured" in said) == (cut_short, unmeasured)


def test_in_a_deployment_the_advice_names_the_fields_of_the_form(tmp_path, monkeypatch):
    last = advice(trained(tmp_path, **ZERO))[-1]
    refusal = "Choose another --out, or add --force. Try `funnel-router train a --from b`."
    assert [for_its_reader(last), for_its_reader(refusal)] == [last, refusal]
    monkeypatch.setenv("PREFECT__RUNTIME__DEPLOYMENT__ID", "weekly")
    assert for_its_reader(last) == "Next, run the same deployment again with `config.experts.steps: 100`"
    assert for_its_reader(refusal) == refusal.replace("--out", "`out`").replace("--force", "`force`")
    assert for_its_reader(f"Next, run: {SERVE} --out") == f"Next, run: {SERVE} --out"


@pytest.mark.parametrize("about", [{"bundle": None}, {"state": "failed"}])
def test_a_run_without_a_bundle_gets_none(tmp_path, about):
    assert advice(trained(tmp_path, **GOOD, **about)) == []


@pytest.mark.parametrize(
    ("kinds", "score", "headline", "command"),
    [
        (["gate", "unfit"], 90, "reload the server", "kill -HUP"),
        (["refused"], 90, "keep the previous bundle", SERVE),
        (["fresh_start"], 90, "train a new bundle", "without --from"),
        (["fresh_start", "refused"], 90, "keep the previous bundle", "without --from"),
        (["worse"], 40, "keep the previous bundle", "without --from"),
        (["unchanged"], 70, "keep serving the bundle", SERVE),
        ([], 0, "train a new bundle", "without --from"),
    ],
)
def test_a_retraining_run_prints_its_notes_and_then_the_advice(
    tmp_path, capsys, kinds, score, headline, command
):
    """Its routed system has no partition."""
    tables = [
        ("answers", {"system": "routed"}, answers(right(score))),
        ("answers", {"system": "previous", "regime": "plugin"}, answers(right(70))),
    ]
    notes = [(kind, f"The note on {kind}\x1b[2J.") for kind in ["retrained", *kinds]]
    workspace = made_up_run(tmp_path, [sample(n) for n in range(100)], tables, notes=notes)
    sentences = advice(workspace)
    assert headline in sentences[0] and command in " ".join(sentences[-2:])

    with run_results(workspace) as results:
        (compared,) = verdict(results)
    assert f"the previous bundle: exact match {score / 100:.3f} against 0.700" in compared
    print_summary(str(tmp_path), results.run_id, "choices", "compute", "scores", "languages", verdict=True)
    shown = [text.replace("\x1b", "\\x1b") for _, text in notes]
    assert capsys.readouterr().out.splitlines() == [compared, "", *shown, *sentences]


def test_a_real_run_of_a_random_model_is_not_recommended(shared):
    first, *_, last = advice(Workspace.open(str(shared / "workspace")))
    assert first == "Recommendation: train for more steps."
    key, _, steps = shlex.split(last)[-1].partition("=")
    assert key == "experts.total_steps" and int(steps) >= 48
    page = (shared / "workspace/report.html").read_text(encoding="utf-8")
    assert page.index(first) < page.index("Findings")
