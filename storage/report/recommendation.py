"""What to do with the bundle that `train` wrote."""

import math
import shlex
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from router_core.evaluation.bootstrap import MIN_UNITS
from router_core.evaluation.comparison import Comparison
from router_core.evaluation.judge import JUDGE
from router_core.evaluation.scorers import SCORERS, graded_scorers
from router_core.experts.schedule import TIME_LIMIT
from storage.report.names import ONE_ADAPTER, Row, in_sentence, measure_title
from storage.report.verdict import (
    answers_by_system,
    best_routed,
    compare,
    scored,
    ship_choice,
    shipped_system,
)
from storage.warehouse import RunResults

_NEAR_ZERO = 0.05
_FEW_PASSES, _MANY_PASSES = 4, 10
_FLOORS = ("base", "lookup", "majority")  # a bundle is of no use unless it beats these


@dataclass(frozen=True)
class _Evidence:
    """How the system in the bundle did on the test rows."""

    scorers: set[str]
    score: float
    questions: int
    units: int
    overlaps: int
    """The questions that chrF has scored."""
    against: dict[str, Comparison]

    @classmethod
    def of(cls, results: RunResults, system: str, seed: int) -> Self:
        routed = best_routed(results)
        answers = answers_by_system(results, routed[0]) if routed else {}
        own = scored(answers.pop(system, {}))
        scorers = {row["scorer"] for row in own.values()}
        if "majority" not in answers and scorers <= {*SCORERS, JUDGE}:
            # These scorers give the gold answer 1, and no answer less than 0.
            answers["majority"] = {row["sample_id"]: row for row in results.rows("blind_guesses")}
        against = {name: pair for name, theirs in answers.items() if (pair := compare(own, theirs, seed))}
        score = fmean([row["score"] for row in own.values()] or [0.0])
        units, overlaps = (
            {row["unit"] for row in own.values()},
            [r for r in own.values() if r["scorer"] == "chrf"],
        )
        return cls(scorers, score, len(own), len(units), len(overlaps), against)

    @property
    def measure(self) -> str:
        return measure_title(*self.scorers) if len(self.scorers) == 1 else "mean score"

    @property
    def is_near_zero(self) -> bool:
        return self.questions > 0 and 0 <= self.score < _NEAR_ZERO

    @property
    def is_mostly_wrong(self) -> bool:
        return self.scorers <= {*SCORERS, JUDGE} - {*graded_scorers()} and self.score < 0.5

    def summary(self) -> str:
        remark = ", which is about 0" if self.is_near_zero else ""
        return f"The bundle's {self.measure} on {self.questions} test questions is {self.score:.3f}{remark}."

    def caveats(self) -> list[str]:
        if not self.overlaps:
            return []
        part = "" if self.overlaps == self.questions else f" on {self.overlaps} of the test questions"
        return [
            f"Correctness was not measured{part}, because chrF only counts overlap with the gold answer. "
            "A judge or your own scorer can measure it."
        ]

    def versus(self, *rivals: str) -> list[str]:
        return [
            pair.sentence("The bundle", in_sentence(rival), self.measure)
            for rival in rivals
            if (pair := self.against.get(rival))
        ]


def recommendation(results: RunResults) -> list[str]:
    """Plain sentences: the advice, its reasons, and what to run next. Empty unless `train` has finished."""
    run, kinds = results.rows("report_runs")[0], {note["kind"] for note in results.notes}
    if not run["bundle"]:
        return []
    serve = f"funnel-router serve {shlex.quote(run['bundle'])}"
    afresh = "Next, run the same command again without --from."
    if "refused" in kinds:
        return [
            "Recommendation: keep the previous bundle.",
            "The new one was refused, for the reason above, and has not replaced it.",
            afresh if "fresh_start" in kinds else f"Next, leave its server running, or start one: {serve}",
        ]
    if run["state"] != "completed" or not (results.written or kinds & {"retrained", "fresh_start"}):
        return []
    if "fresh_start" in kinds:
        return [
            "Recommendation: train a new bundle without --from.",
            "The previous bundle no longer fits the data, for the reason above.",
            afresh,
        ]

    choice = ship_choice(results)
    system = shipped_system(choice)
    found = _Evidence.of(results, system, run["seed"])
    if "worse" in kinds:
        return ["Recommendation: keep the previous bundle.", "The new one is worse, as shown above.", afresh]
    if "unchanged" in kinds and not found.is_near_zero:
        advice = ["Recommendation: keep serving the bundle.", found.summary(), f"If no server runs: {serve}"]
    elif kinds & {"retrained", "unchanged"}:
        advice = _after_retraining(found, serve, afresh)
    else:
        (training,) = results.rows("training_length")
        advice = _improve(found, training, run["files"]) or _ship(found, system, choice, training, serve)
    return [*advice[:2], *found.caveats(), *advice[2:]]


def _after_retraining(found: _Evidence, serve: str, afresh: str) -> list[str]:
    if found.is_near_zero:
        return ["Recommendation: train a new bundle without --from.", found.summary(), afresh]
    return [
        "Recommendation: reload the server with the retrained bundle.",
        *(found.versus("previous") or [found.summary() if found.questions else "No test row has a score."]),
        "Next, send SIGHUP to the server of this bundle, with its process id for PID: kill -HUP PID",
        f"If none is running, start one: {serve}",
    ]


def _ship(found: _Evidence, system: str, choice: Row | None, training: Row, serve: str) -> list[str]:
    sentences = [f"Recommendation: ship {in_sentence(system)}."]
    sentences += found.versus("base") or [found.summary(), "The base model was not scored."]
    sentences += found.versus("lookup")
    if choice:
        sentences += [f"It holds {in_sentence(system)}, because {choice['reason']}."]
    rivals = [name for name in (*ONE_ADAPTER, "routed") if name in found.against][:1]
    sentences += found.versus(*rivals)
    if not choice and not rivals:
        sentences += ["One adapter was not trained, so this run does not show that routing pays."]
    elif not choice and found.against[rivals[0]].is_worse:
        sentences += [
            "To let train choose between the two, keep experts.ship at best and single_adapter among "
            "experts.baselines."
        ]
    if stop := _cut_short(training):
        sentences += [*stop, f"For a better model, {_longer(training)}"]
    if found.is_mostly_wrong:
        sentences += ["Still, most of its answers are wrong. More rows or a larger base model may help."]
    return [*sentences, f"Next, run: {serve}"]


def _improve(found: _Evidence, training: Row, files: list[str]) -> list[str]:
    """Empty if the bundle is good enough."""
    more_data = f"Next, add rows to {shlex.join(files) or 'the data'}, and run the same command again."
    stop = _cut_short(training)
    if found.units < MIN_UNITS:
        return [
            "Recommendation: get more data.",
            f"The test split has {found.units} independent questions with a score, and it takes at least "
            f"{MIN_UNITS} to tell whether the bundle works. About a tenth of the rows become test rows.",
            *([found.summary()] if found.questions else []),
            *stop,
            more_data,
        ]
    unbeaten = [name for name in _FLOORS if name in found.against and found.against[name].verdict != "better"]
    needs_steps, why = _what_limits(training)
    if found.is_near_zero or unbeaten:
        reasons = [found.summary()] if found.is_near_zero else found.versus(*unbeaten)
    elif found.is_mostly_wrong and needs_steps:
        reasons = [f"{found.summary()} So most of its answers are wrong.", *found.versus("base", "lookup")]
    else:
        return []
    if not needs_steps:
        return ["Recommendation: get more data.", *reasons, why, *stop, more_data]
    return [
        "Recommendation: train for more steps.",
        *reasons,
        why,
        *stop,
        f"Next, {_longer(training)}",
    ]


def _passes(training: Row) -> float:
    return (training["taken"] or 0) * training["batch_size"] / max(training["examples"], 1)


def _ran_out_of_time(training: Row) -> bool:
    return (training["reason"] or "").startswith(TIME_LIMIT)


def _cut_short(training: Row) -> list[str]:
    limit = TIME_LIMIT if _ran_out_of_time(training) else "its step limit"
    if _passes(training) < 1:
        return [f"Training was cut short: it stopped at {limit}, before it had seen every example."]
    if training["levelled"] is False or _ran_out_of_time(training):
        return [f"Training was cut short: it stopped at {limit}, before the model had stopped improving."]
    return []


def _what_limits(training: Row) -> tuple[bool, str]:
    """Whether more steps are likelier to help than more rows, and why."""
    passes = _passes(training)
    length = f"Training made {passes:.2f} passes over its {training['examples']:,} examples"
    if passes >= _MANY_PASSES:
        return False, f"{length}, so more rows are likelier to help than more steps."
    if _cut_short(training):
        return True, f"{length}."
    if not training["levelled"]:
        return passes < _FEW_PASSES, f"{length}."
    return False, f"{length}. The model had stopped improving on the validation rows."


def _longer(training: Row) -> str:
    """At least twice the steps, and enough for three passes. A config can set only one of the two keys."""
    if _ran_out_of_time(training):
        return (
            "run the same command again with more --time, or without it. Training goes on where it stopped."
        )
    key = "total_steps" if training["total_steps"] else "steps"
    factor = max(2.0, 3 / (_passes(training) or 3))
    setting = f"experts.{key}={math.ceil(training[key] * factor)}"
    return f"run the same command again with this at its end: --set {setting}"
