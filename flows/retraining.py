"""`train --from`: keep a bundle's router, ids and names, and retrain the experts whose rows have changed."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path

from flows.planning.retraining import Retraining
from flows.quality_check import PREVIOUS, bundle_scores, compare_scores, given_bundle, publish_checked
from flows.runtime.building import build_samples
from flows.runtime.run import Run
from flows.runtime.timing import announce_time
from router_core.bundle.draft import Draft
from router_core.bundle.folder import Bundle
from router_core.bundle.profile import question_digest, read_profiles
from router_core.bundle.publishing import has_rare_ngrams, publish
from router_core.data.known_rows import prompt_part, row_hash
from router_core.data.sample import Sample, StudySample
from router_core.evaluation.endings import check_replies_end
from router_core.evaluation.profiles import renewed_profiles, score_experts
from router_core.experts.examples import training_items
from router_core.retraining.changes import Change, find_changes, outdated, reasons_to_start_afresh
from storage.ledgers import trained_with
from tasks.stages.bundle import stored_expert
from tasks.stages.evaluation.answers import SystemAnswers
from tasks.stages.evaluation.verdicts import check_judge
from tasks.stages.experts.branches import RetrainedBranch, steps_and_replay
from tasks.stages.experts.given_bundle import BundleAnswers, BundleRoutes, BundleSubset, PrunedRouter
from tasks.stages.experts.systems import Answerer, System
from tasks.stages.trunk import BundleTrunk

Rows = Mapping[str, Sequence[StudySample]]  # each expert's training rows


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
    known = {row: now for earlier, now in job.owners.items() for row in ledger.learned[earlier]}
    known |= {prompt_part(row): expert_id for row, expert_id in known.items()}
    routes = BundleRoutes(pruned or given, plan.samples, backbone, ledger.digest, known)
    previous, previous_columns = bundle_scores(plan, bundle, backbone)
    run.record_plan([routes, previous])
    check_judge([previous.verdicts], run.workspace)
    build_samples(run, plan, learns_answers=True)
    run.build([routes])
    samples, route_of = plan.samples.load(run.workspace), routes.load(run.workspace)
    train = [sample for sample in samples if sample.split == "train"]
    rows = {i: [s for s in train if route_of[s.sample_id][0] == i] for i in job.routed_experts}

    # Experts whose rows have changed go on training. The others keep their answers, too.
    changes = find_changes(ledger, job.owners, {i: [*map(row_hash, own)] for i, own in rows.items()})
    branches = {
        i: _branch(job, BundleSubset(routes, i), rows[i], changes[i])
        for i in outdated(changes, ledger, plan.config.retrain.min_growth)
    }
    experts = {i: Answerer(branch.subset, branch) for i, branch in branches.items()}
    system = System("routed", {"system": "routed"}, plan.samples, experts)
    own_answers = plan.evaluator.answer([system])[0].by_expert if experts else {}
    kept_answers = {PREVIOUS: BundleAnswers(pruned, plan.samples, backbone)} if pruned else previous.answers
    ((scores, columns),) = plan.evaluator.score([SystemAnswers(system, {**kept_answers, **own_answers})])
    run.record_plan([scores])
    announce_time(run, plan, [previous, scores])
    run.build([(previous, previous_columns)])
    run.build((branch, {"system": "retrained", "expert": i}) for i, branch in branches.items())
    run.build([(scores, columns)])
    answers = scores.load(run.workspace)
    check_replies_end(plan.config.backbone, samples, answers, branches)

    learned: dict[str, frozenset[str]] = {
        i: c.rows if i in branches else c.learned for i, c in changes.items()
    }
    kept = ledger.recipe.model_dump(include={"split_rule", "is_steady"})
    recipe = trained_with(plan.recorded_config()).model_copy(update=kept)
    updated = ledger.model_copy(update={"recipe": recipe}).with_rows(samples, learned)
    _note_changes(run, job, changes, list(branches))
    _note_pruning(run, bundle, len(removed))
    _note_fit(run, job, train, [s for s in train if route_of[s.sample_id][1]], set(updated.later))

    adapters = [stored_expert(i, b.name, b.artifact(run.workspace)) for i, b in branches.items()]
    tested = score_experts(samples, answers)
    profiles = renewed_profiles(read_profiles(bundle), rows, tested, branches)
    files = updated.to_file() | (pruned.load(run.workspace) if pruned else {})
    draft = Draft.derived_from(bundle, adapters, files, profiles).with_answer_limit(backbone.answer_limit)
    if removed:
        draft = _without_other_questions(draft, {sample.question for sample in samples})
    written = (
        publish(draft, Path(out), force=True)
        if force
        else publish_checked(run, plan, draft, scores, out, previous)
    )
    comparison = compare_scores(run, ledger, previous, scores)
    if written.folder == Path(out).absolute() and comparison and comparison.is_worse:
        sentence = comparison.sentence(f"The bundle at {out}", f"the {PREVIOUS} one")
        run.note("fresh_start" if Path(out).resolve() == bundle.folder.resolve() else "worse", sentence)
    return written


def _branch(
    job: Retraining, subset: BundleSubset, rows: Sequence[StudySample], change: Change
) -> RetrainedBranch:
    """It trains only the blocks in which the expert may differ from the others, so routing is unaffected."""
    config, bundle, expert_id = job.plan.config, job.bundle, subset.expert_id
    expert, trunk = next(e for e in bundle.manifest.experts if e.id == expert_id), bundle.manifest.trunk
    first_block = trunk.first_branch_block if trunk and expert_id in trunk.shared_by else min(expert.layers)

    new_ids = frozenset(row.sample_id for row in rows if row_hash(row) in change.added)
    new, old = (
        len(training_items(config.backbone, [row for row in rows if (row.sample_id in new_ids) == is_new]))
        for is_new in (True, False)
    )
    passes = config.retrain.passes if job.ledger.first_rows else 1
    steps, replay = steps_and_replay(
        new, old, passes, config.experts.batch_size, change.merged or change.unsure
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
        new_ids,
    )


def _without_other_questions(draft: Draft, questions: set[str]) -> Draft:
    """An expert's examples and typical prompts may be rows that were removed."""
    digests = {*map(question_digest, questions)}
    kept = [e.model_copy(update={"examples": [q for q in e.examples if q in questions]}) for e in draft.kept]
    profiles = {
        i: profile.model_copy(update={"typical": [d for d in profile.typical if d in digests]})
        for i, profile in draft.profiles.items()
    }
    return replace(draft, kept=kept, profiles=profiles)


def _note_pruning(run: Run, bundle: Bundle, removed: int) -> None:
    if removed:
        run.note(
            "removed",
            f"{removed} removed questions have left the router, with their n-grams and their vectors. "
            "The adapters keep what they learned from them, until you train without --from.",
        )
    if has_rare_ngrams(bundle):
        run.note(
            "cleaned",
            "The router had n-grams from which training text could be read. They are gone, so a few prompts "
            "may go to another expert.",
        )


def _note_changes(run: Run, job: Retraining, changes: Mapping[str, Change], retrained: Sequence[str]) -> None:
    names, total = job.bundle.names, len(job.bundle.manifest.experts)
    if retrained:
        listed = "; ".join(f"{names[i]} ({changes[i].summary})" for i in retrained)
        run.note("retrained", f"Retrained {len(retrained)} of {total} experts, for these rows: {listed}.")
    else:
        run.note("unchanged", "No expert's rows have changed enough, so every adapter is as it was.")
    if waiting := {names[i]: len(c.added) for i, c in changes.items() if c.added and i not in retrained}:
        run.note(
            "waiting",
            f"{sum(waiting.values())} new rows are not learned yet, because their experts have so few: "
            f"{', '.join(f'{count} in {name}' for name, count in waiting.items())}. "
            "To learn them now, add `--set retrain.min_growth=0`.",
        )
    if emptied := [names[i] for i, change in changes.items() if change.learned and not change.rows]:
        run.note(
            "emptied", f"No training row is left for {', '.join(emptied)}. `edit --drop` removes an expert."
        )


def _note_fit(
    run: Run, job: Retraining, train: Sequence[StudySample], unfit: Sequence[StudySample], later: set[str]
) -> None:
    """`unfit` are the training rows that go to the fallback. They are saved for `add-expert` to read."""
    if unfit:
        names = [field.name for field in fields(Sample) if field.name != "split"]
        records = ({name: value for name in names if (value := getattr(row, name))} for row in unfit)
        lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        run.workspace.write_bytes(name := f"unfit/{run.id}.jsonl", lines.encode())
        learns = job.bundle.manifest.routing.fallback in job.routed_experts
        run.note(
            "unfit",
            f"{len(unfit)} training rows fit no expert, so "
            f"{'the fallback gets them' if learns else 'they are not learned'}. One is "
            f"{unfit[0].question[:60]!r}. They are in {run.workspace.location(name)}, for `add-expert`.",
        )
    present = [name for name in map(row_hash, train) if prompt_part(name) in later]
    if reasons := list(reasons_to_start_afresh(job.ledger.first_rows, present, {*map(row_hash, unfit)})):
        run.note("fresh_start", f"A fresh start would be better: {', and '.join(reasons)}.")
