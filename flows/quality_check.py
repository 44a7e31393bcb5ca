"""The quality check: `train` replaces a bundle only with one that it has found to be no worse."""

import shlex
from collections.abc import Container
from contextlib import suppress
from itertools import count
from pathlib import Path

from flows.planning.plan import Plan
from flows.runtime.run import Run
from router_core.backbone.config import BackboneConfig
from router_core.bundle.draft import Draft
from router_core.bundle.folder import Bundle
from router_core.bundle.identity import base_config, encoder_config
from router_core.bundle.ledger import Ledger
from router_core.bundle.manifest import HEAD
from router_core.bundle.publishing import check_content, held_bundle, publish
from router_core.data.known_rows import prompt_part, row_hash
from router_core.errors import InputError, TasksFailed
from router_core.evaluation.comparison import Comparison
from router_core.experts.files import ADAPTER_WEIGHTS, file_digest
from router_core.retraining.config import RetrainConfig
from storage.adapters import adapter_folder
from storage.ledgers import find_ledger
from storage.runs import all_runs
from storage.workspace import Workspace
from tasks.engine.step import Columns, Step, with_inputs
from tasks.stages.evaluation.answers import SystemAnswers
from tasks.stages.evaluation.scores import Scores
from tasks.stages.experts.given_bundle import BundleAnswers, GivenBundle
from tasks.stages.experts.systems import System

PREVIOUS, REFUSED = "previous", "refused"
_MAX_QUESTIONS = 1000


def check_comparable(plan: Plan, out: str, workspace: str, source: Bundle | None = None) -> None:
    """Before training: stop if the new bundle could not replace the one at `out`, however good it is.

    `source` is the bundle that the run retrains.
    """
    if (old := held_bundle(Path(out))) is None:
        return
    if obstacle := _obstacle(plan, old, Workspace.at(workspace), source):
        raise InputError(f"{obstacle} Choose another --out, or add --force to replace it.")


def comparison_steps(plan: Plan, out: str) -> list[Step]:
    """What the check will have to build, for a run's estimate."""
    if (old := held_bundle(Path(out))) is None:
        return []
    return [bundle_scores(plan, old, _backbone_of(old, plan.config.backbone), _MAX_QUESTIONS)[0]]


def publish_checked(
    run: Run, plan: Plan, draft: Draft, new: Scores, out: str, known: Scores | None = None
) -> Bundle:
    """Publish the draft, whose scores are `new`: at `out`, or beside it if the bundle there must stay.

    `known` has the scores of a bundle that the run has already tested. It may be the one at `out`.
    """
    old, source = held_bundle(Path(out)), draft.source
    if source and source.folder.resolve() == Path(out).resolve():
        old = source  # so `publish` notices if another command has changed it since
    if old is None or _has_these_weights(run, old, new):
        return publish(draft, Path(out), compared=old)
    if not (finding := _obstacle(plan, old, run.workspace, source)):
        comparison = _compare(run, plan, old, new, known)
        if comparison is None:
            finding = (
                f"The bundle at {out} was trained on every test question, so the two cannot be compared."
            )
        else:
            finding = comparison.sentence("The new bundle", f"the one at {out}")
            if not comparison.is_worse:
                written = publish(draft, Path(out), compared=old)
                run.note("checked", f"{finding} So it replaces that one.")
                return written

    beside, earlier = _refused_folder(out, run.workspace)
    beside.mkdir(old.folder.stat().st_mode, exist_ok=True)  # as private as the old one
    written = publish(draft, beside, compared=earlier)
    run.note(
        REFUSED,
        f"{finding} So that one is kept, and the new one is at {beside}. To see where they differ, run "
        f"`funnel-router compare {shlex.join([out, str(beside)])} FILE`. "
        "To replace it anyway, train with --force.",
    )
    return written


def _refused_folder(out: str, workspace: Workspace) -> tuple[Path, Bundle | None]:
    """`NAME-refused`, and the refused bundle in it. If it holds anything else, `NAME-refused-2`."""
    runs = (found for found in all_runs(workspace) if any(note["kind"] == REFUSED for note in found.notes))
    refused = {written["fingerprint"] for found in runs for written in found.written}
    folder = Path(out).with_name(first := f"{Path(out).name}-refused")
    for number in count(2):
        with suppress(InputError):
            check_content(folder)
            if (held := held_bundle(folder)) is None or held.fingerprint in refused:
                break
        folder = folder.with_name(f"{first}-{number}")
    return folder, held


def _obstacle(plan: Plan, old: Bundle, workspace: Workspace, source: Bundle | None) -> str | None:
    """Why scores on the run's test questions would not show whether it is safe to replace `old`."""
    try:
        old.check()
        backbone = _backbone_of(old, plan.config.backbone)
        if old.manifest.routing.encoder:
            encoder_config(old.manifest.routing.encoder, backbone.device, backbone.dtype)
    except InputError as error:
        return f"The bundle at {old.folder} cannot run, so a new one cannot be compared with it. {error}"
    if source and source.fingerprint == old.fingerprint:
        return None  # the retraining has checked its rows, with the user's own limit
    if (ledger := find_ledger(old, workspace)) is None:
        return f"The bundle at {old.folder} does not list its training rows, so no comparison would be fair."
    experts = ledger.learned.keys() - {*old.manifest.routing.dropped}
    # An added expert has data of its own, which the command that first trained the bundle does not name.
    added = sorted(experts & {*old.manifest.routing.added} & {*old.names})
    for part, ids in (("", [*experts]), *((f"the expert {old.names[i]} of ", [i]) for i in added)):
        missing, learned = ledger.count_missing(plan.samples.rows, ids)
        if missing > RetrainConfig().max_missing * learned:
            return (
                f"The files lack {missing} of the {learned} questions that {part}the bundle at {old.folder} "
                "was trained on, and a new bundle would forget them."
            )
    return None


def _compare(run: Run, plan: Plan, old: Bundle, new: Scores, known: Scores | None) -> Comparison | None:
    backbone = _backbone_of(old, plan.config.backbone)
    if not (known and bundle_scores(plan, old, backbone)[0].key == known.key):
        known, _ = bundle_scores(plan, old, backbone, _MAX_QUESTIONS)
        run.record_plan([known])
        try:
            run.build_aside([known])  # that bundle may have trained on some of the rows
        except (InputError, TasksFailed) as error:
            raise InputError(
                f"The bundle at {old.folder} could not be compared with the new one, so it is kept. To "
                f"replace it, run again with --force, which reuses the training. The cause: {error}"
            ) from error
    return compare_scores(run, find_ledger(old, run.workspace), known, new)


def bundle_scores(
    plan: Plan, bundle: Bundle, backbone: BackboneConfig, limit: int | None = None
) -> tuple[Scores, Columns]:
    """The step that scores a finished bundle on the run's test questions, as the run scores its own."""
    at_once = plan.config.experts.generation_batch_size
    answers = BundleAnswers(given_bundle(plan, bundle), plan.samples, backbone, at_once, limit)
    system = System(PREVIOUS, {"system": PREVIOUS}, plan.samples, {}, limit=limit)
    return plan.evaluator.score([SystemAnswers(system, {PREVIOUS: answers})])[0]


def given_bundle(plan: Plan, bundle: Bundle) -> GivenBundle:
    return GivenBundle.of(bundle, copied=plan.config.compute.ray_address is not None)


def compare_scores(
    run: Run, ledger: Ledger | None, old: Scores, new: Scores, only: Container[str] | None = None
) -> Comparison | None:
    """On the test questions that, by the old bundle's ledger, it has not been trained on. `only` has ids."""
    trained = ledger.trained_prompts if ledger else set()
    test = [r for r in new.samples.of_split(run.workspace, "test") if only is None or r.sample_id in only]
    units = {row.sample_id: row.unit for row in test if prompt_part(row_hash(row)) not in trained}
    return Comparison.between(old.by_row(run.workspace), new.by_row(run.workspace), units, new.seed)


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
