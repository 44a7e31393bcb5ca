"""`train --from`: keep a bundle's router, ids and names, and retrain the experts whose rows have changed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from flows.planning.retraining import Retraining
from flows.quality_check import PREVIOUS, bundle_scores, compare_scores, given_bundle, publish_checked
from flows.retraining_notes import note_changes, note_fit, note_gains, note_pruning, note_still_wrong
from flows.runtime.building import build_confidence, build_samples
from flows.runtime.run import Run
from flows.runtime.timing import announce_time
from router_core.bundle.draft import Draft
from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import CONFIDENCE
from router_core.bundle.profile import question_digest, read_profiles
from router_core.bundle.publishing import has_rare_ngrams, publish
from router_core.data.known_rows import row_hash
from router_core.data.sample import StudySample
from router_core.evaluation.endings import check_replies_end
from router_core.evaluation.profiles import renewed_profiles, score_experts
from router_core.experts.examples import training_items
from router_core.retraining.changes import Change, find_changes
from storage.ledgers import trained_with
from tasks.engine.step import Step
from tasks.stages.bundle import stored_expert
from tasks.stages.evaluation.answers import SystemAnswers
from tasks.stages.evaluation.confidence import Confidence
from tasks.stages.evaluation.scores import Scores
from tasks.stages.evaluation.verdicts import check_judge
from tasks.stages.experts.branches import RetrainedBranch, steps_and_replay
from tasks.stages.experts.given_bundle import BundleAnswers, BundleRoutes, BundleSubset, PrunedRouter
from tasks.stages.experts.systems import Answerer, System
from tasks.stages.trunk import BundleTrunk

Rows = Mapping[str, Sequence[StudySample]]  # each expert's training rows

_CHECKED_ROWS = 200
_FEW_ROWS, _CORRECTION_VIEWS = 100, 4


def retrain(run: Run, job: Retraining, out: str, force: bool) -> Bundle:
    plan, bundle, ledger = job.plan, job.bundle, job.ledger

    # Removed rows leave the router, and so do the rare n-grams that an earlier release kept.
    given, backbone, removed = (
        given_bundle(plan, bundle),
        plan.config.backbone,
        ledger.removed(plan.samples.rows),
    )
    pruned = None
    if removed or has_rare_ngrams(bundle):
        pruned = PrunedRouter(given, plan.samples, backbone, bool(removed), ledger.prompts)

    # That router gives each new row its expert.
    routes = BundleRoutes(pruned or given, plan.samples, backbone, ledger.digest, job.settled)
    previous, previous_columns = bundle_scores(plan, bundle, backbone)
    run.record_plan([routes, previous])
    check_judge([previous.verdicts], run.workspace)
    build_samples(run, plan, learns_answers=True)
    run.build([routes])
    samples, route_of = plan.samples.load(run.workspace), routes.load(run.workspace)
    train = [sample for sample in samples if sample.split == "train"]
    rows = {i: [s for s in train if route_of[s.sample_id][0] == i] for i in job.learners}

    # Experts whose rows have changed go on training. The others keep their answers, too.
    changes = find_changes(ledger, job.owners, {i: [*map(row_hash, own)] for i, own in rows.items()})
    new = {i: _unlearned(job, rows[i], change) for i, change in changes.items() if change.is_due}
    views = _views(job, [row for own in new.values() for row in own])
    branches = {i: _branch(job, routes, i, rows, views, changes[i]) for i in new}
    experts = {i: Answerer(BundleSubset(routes, i), branch) for i, branch in branches.items()}
    system = System("routed", {"system": "routed"}, plan.samples, experts)
    own_answers = plan.evaluator.answer([system])[0].by_expert if experts else {}
    kept_answers, at_once = previous.answers, plan.config.experts.generation_batch_size
    if pruned:
        kept_answers = {PREVIOUS: BundleAnswers(pruned, plan.samples, backbone, at_once)}
    ((scores, columns),) = plan.evaluator.score([SystemAnswers(system, {**kept_answers, **own_answers})])
    checked = _checked_rows(job, system, [row for own in new.values() for row in own])
    confidence = _confidence(job, system, routes, scores)
    later: list[Step] = [step for step in (checked, confidence) if step]
    run.record_plan([scores, *later])
    announce_time(run, plan, [previous, scores, *later])
    run.build([(previous, previous_columns)])
    run.build((branch, {"system": "retrained", "expert": i}) for i, branch in branches.items())
    run.build([(scores, columns)])
    answers = scores.load(run.workspace)
    check_replies_end(plan.config.backbone, samples, answers, branches)

    learned = {i: c.rows or c.learned for i, c in changes.items() if c.rows or i in job.routed_experts}
    kept = ledger.recipe.model_dump(include={"split_rule", "is_steady"})
    recipe = trained_with(plan.recorded_config()).model_copy(update=kept)
    updated = ledger.model_copy(update={"recipe": recipe}).with_rows(samples, learned)
    note_changes(run, job, changes)
    note_gains(run, job, branches, previous, scores)
    if checked:
        run.build_aside([checked])  # a score on training rows would mislead
        note_still_wrong(run, job, checked)
    note_pruning(run, bundle, len(removed))
    note_fit(run, job, train, [s for s in train if route_of[s.sample_id][1]], set(updated.later))

    adapters = [stored_expert(i, b.name, b.artifact(run.workspace)) for i, b in branches.items()]
    tested = score_experts(samples, answers)
    profiles = renewed_profiles(
        read_profiles(bundle), {i: rows[i] for i in job.routed_experts}, tested, branches
    )
    files = updated.to_file() | (pruned.load(run.workspace) if pruned else {})
    files |= build_confidence(run, confidence, "routed") if confidence else {}
    draft = Draft.derived_from(bundle, adapters, files, profiles).with_answer_limit(backbone.answer_limit)
    if removed:
        draft = _without_other_questions(draft, {sample.question for sample in samples})
    if force:
        written = publish(draft, Path(out), force=True)
    elif not (branches or pruned) and Path(out).resolve() == bundle.folder.resolve():  # the same weights
        written = publish(draft, Path(out), compared=bundle)
    else:
        written = publish_checked(run, plan, draft, scores, out, previous)
    comparison = compare_scores(run, ledger, previous, scores)
    if written.folder == Path(out).absolute() and comparison and comparison.is_worse:
        sentence = comparison.sentence(f"The bundle at {out}", f"the {PREVIOUS} one")
        run.note("fresh_start" if Path(out).resolve() == bundle.folder.resolve() else "worse", sentence)
    return written


def _unlearned(job: Retraining, rows: Sequence[StudySample], change: Change) -> list[StudySample]:
    names = change.added | (job.corrections if change.unsure else set())
    return [row for row in rows if row_hash(row) in names]


def _views(job: Retraining, new: Sequence[StudySample]) -> dict[str, int]:
    """A few new rows are taken for corrections too, since nobody would retrain for them otherwise."""
    few = len(new) <= _FEW_ROWS
    return {r.sample_id: _CORRECTION_VIEWS if few or row_hash(r) in job.corrections else 1 for r in new}


def _branch(
    job: Retraining, routes: BundleRoutes, expert_id: str, of: Rows, views: Mapping[str, int], change: Change
) -> RetrainedBranch:
    """It trains only the blocks in which the expert may differ from the others, so routing is unaffected."""
    config, bundle, manifest = job.plan.config, job.bundle, job.bundle.manifest
    expert, trunk = next(e for e in manifest.experts if e.id == expert_id), manifest.trunk
    first_block = trunk.first_branch_block if trunk and expert_id in trunk.shared_by else min(expert.layers)
    if trunk and expert_id == trunk.expert and manifest.routing.layer is not None:
        first_block = max(first_block, manifest.routing.layer + 1)

    # A mere fallback has learned every expert's rows, so it replays those too.
    has_own, fresh = expert_id in job.routed_experts, [r for r in of[expert_id] if r.sample_id in views]
    subset = BundleSubset(routes, expert_id if has_own else None)
    rows = of[expert_id] if has_own or not fresh else [row for own in of.values() for row in own]
    own_views = {row.sample_id: views[row.sample_id] for row in fresh}
    new = len(training_items(config.backbone, [row for row in fresh for _ in range(views[row.sample_id])]))
    old = len(training_items(config.backbone, [row for row in rows if row.sample_id not in own_views]))
    passes = config.retrain.passes if job.ledger.first_rows else 1
    steps, replay = steps_and_replay(
        new, old, passes, config.experts.examples_per_step, change.merged or change.unsure
    )
    # The rate at which the bundle's branches started, or the like of it.
    settings = config.experts.lora(config.experts.default_steps(len(rows), 1))
    rate = settings.learning_rate * config.experts.branch_rate / (1 if job.ledger.recipe.is_steady else 3)
    return RetrainedBranch(
        BundleTrunk.of_expert(bundle, expert),
        subset,
        config.backbone,
        settings.model_copy(update={"learning_rate": rate}),
        first_block,
        steps,
        config.seed,
        expert.name,
        replay,
        views=own_views,
    )


def _checked_rows(job: Retraining, retrained: System, new: Sequence[StudySample]) -> Scores | None:
    """The retrained experts' answers to all corrections, and to the first of the other new rows."""
    corrected = [row.sample_id for row in new if row_hash(row) in job.corrections]
    ids = [*dict.fromkeys([*corrected, *(row.sample_id for row in new)])][
        : max(len(corrected), _CHECKED_ROWS)
    ]
    system = replace(retrained, name="new rows", split="train", limit=tuple(sorted(ids)))
    return job.plan.evaluator([system])[0][0] if ids else None


def _confidence(job: Retraining, retrained: System, routes: BundleRoutes, test: Scores) -> Confidence | None:
    """None if the bundle's calibration still holds."""
    if not retrained.experts and CONFIDENCE in job.bundle.manifest.files:
        return None
    kept = {e.id: BundleTrunk.of_expert(job.bundle, e) for e in job.bundle.manifest.experts}
    ids = dict.fromkeys([*job.learners, job.bundle.manifest.routing.fallback])
    experts = {i: retrained.experts.get(i) or Answerer(BundleSubset(routes, i), kept.get(i)) for i in ids}
    ((validation, _),) = job.plan.evaluator([replace(retrained, experts=experts).on_validation])
    return Confidence(validation, test, routes, tuple(experts))


def _without_other_questions(draft: Draft, questions: set[str]) -> Draft:
    """An expert's examples and typical prompts may be rows that were removed."""
    digests = {*map(question_digest, questions)}
    kept = [e.model_copy(update={"examples": [q for q in e.examples if q in questions]}) for e in draft.kept]
    profiles = {
        i: profile.model_copy(update={"typical": [d for d in profile.typical if d in digests]})
        for i, profile in draft.profiles.items()
    }
    return replace(draft, kept=kept, profiles=profiles)
