"""The gate: a new bundle does not replace one that is clearly better on the test questions."""

import logging
import shlex
from pathlib import Path

from flows.planning.checks import refused_folder
from flows.planning.plan import Plan
from flows.runtime.run import Run
from router_core.backbone.config import BackboneConfig
from router_core.bundle.folder import Bundle
from router_core.bundle.identity import base_config, encoder_config
from router_core.bundle.ledger import Ledger
from router_core.bundle.manifest import HEAD, MANIFEST
from router_core.data.known_rows import prompt_part, row_hash
from router_core.errors import InputError, TasksFailed
from router_core.evaluation.comparison import Comparison, Pair
from router_core.experts.files import ADAPTER_WEIGHTS, file_digest
from storage.adapters import adapter_folder
from storage.ledgers import find_ledger
from tasks.engine.step import Columns, with_inputs
from tasks.stages.evaluation.answers import SystemAnswers
from tasks.stages.evaluation.scores import Scores
from tasks.stages.experts.given_bundle import BundleAnswers, GivenBundle
from tasks.stages.experts.systems import System

logger = logging.getLogger(__name__)

PREVIOUS, REFUSED = "previous", "refused"
_MAX_QUESTIONS = 1000


def destination(run: Run, plan: Plan, new: Scores, out: str, known: Scores | None = None) -> str:
    """Where the bundle with the scores `new` goes: to `out`, or beside it if the gate refuses it.

    `known` has the scores of a bundle that the run has already tested. It may be the one at `out`.
    """
    if not (Path(out) / MANIFEST).exists():
        return out
    try:
        old = Bundle.open(Path(out))
        backbone = _backbone_of(old, plan.config.backbone)
        if old.manifest.routing.encoder:
            encoder_config(old.manifest.routing.encoder, backbone.device, backbone.dtype)
    except InputError as error:
        run.note("gate", f"The bundle at {out} was replaced without a check, because it cannot run. {error}")
        return out
    if _has_these_weights(run, old, new):
        return out

    if not (known and bundle_scores(plan, old, backbone)[0].key == known.key):
        known, _ = bundle_scores(plan, old, backbone, _MAX_QUESTIONS)
        run.record_plan([known])
        run.builder.build([known])  # SQL does not show it: that bundle may have trained on some of the rows
        try:
            run.builder.raise_failures()
        except (InputError, TasksFailed) as error:
            raise InputError(
                f"The bundle at {out} could not be compared with the new one, so it is kept. To replace it, "
                f"run again with --force, which reuses the training. The cause: {error}"
            ) from error
    ledger = find_ledger(old, run.workspace)
    comparison = compare_scores(run, ledger, known, new)
    if comparison is None:
        run.note("gate", f"The bundle at {out} was replaced without a check: it trained on every test row.")
        return out
    sentence = comparison.sentence("The new bundle", f"the one at {out}")
    if ledger is None:
        sentence += " That bundle may have trained on some of them, so only a loss of half its score counts."
    if not comparison.is_worse or (ledger is None and comparison.difference > -abs(comparison.old) / 2):
        run.note("gate", f"{sentence} So it replaces that one.")
        return out
    beside = str(refused_folder(out))
    run.note(
        REFUSED,
        f"{sentence} So that one is kept, and the new one is at {beside}. To see where they differ, run "
        f"`funnel-router compare {shlex.join([out, beside])} FILE`. "
        "To replace it anyway, train with --force.",
    )
    return beside


def bundle_scores(
    plan: Plan, bundle: Bundle, backbone: BackboneConfig, limit: int | None = None
) -> tuple[Scores, Columns]:
    """The step that scores a finished bundle on the run's test questions, as the run scores its own."""
    answers = BundleAnswers(given_bundle(plan, bundle), plan.samples, backbone, limit)
    system = System(PREVIOUS, {"system": PREVIOUS}, plan.samples, {}, limit=limit)
    return plan.evaluator.score([SystemAnswers(system, {PREVIOUS: answers})])[0]


def given_bundle(plan: Plan, bundle: Bundle) -> GivenBundle:
    return GivenBundle.of(bundle, copied=plan.config.compute.ray_address is not None)


def compare_scores(run: Run, ledger: Ledger | None, old: Scores, new: Scores) -> Comparison | None:
    """On the test questions that, by the old bundle's ledger, it has not been trained on."""
    trained = ledger.trained_prompts if ledger else set()
    before, after = old.load(run.workspace), new.load(run.workspace)
    pairs = [
        Pair(before[row.sample_id]["score"], after[row.sample_id]["score"], row.unit)
        for row in new.samples.of_split(run.workspace, "test")
        if row.sample_id in before and prompt_part(row_hash(row)) not in trained
    ]
    scored = [pair for pair in pairs if None not in pair]  # a judge may have given no verdict
    return Comparison.of(scored, new.seed) if scored else None


def _has_these_weights(run: Run, bundle: Bundle, scores: Scores) -> bool:
    """Whether the run has only repeated the one that made the bundle, so that there is nothing to compare."""
    files, weights = bundle.manifest.files, set()
    heads = [step for step in with_inputs([scores]).values() if step.stage == "head"]
    if any(head.artifact(run.workspace).manifest()["files"][HEAD] != files[HEAD] for head in heads):
        return False
    for adapter in filter(None, (answers.adapter for answers in scores.answers.values())):
        with adapter_folder(adapter.artifact(run.workspace)) as folder:
            weights.add(file_digest(folder / ADAPTER_WEIGHTS))
    return weights == {digest for name, digest in files.items() if name.endswith(ADAPTER_WEIGHTS)}


def _backbone_of(bundle: Bundle, run: BackboneConfig) -> BackboneConfig:
    """The run's model if it is a copy of the bundle's, which may have moved. Else the bundle's own."""
    try:
        return base_config(bundle.manifest, run.model, run.device, run.dtype)
    except InputError:
        return base_config(bundle.manifest, None, run.device, run.dtype)
