"""What `train --from` tells its user: what it has learned, and how well."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

from flows.planning.retraining import Retraining
from flows.quality_check import compare_scores
from flows.runtime.run import Run
from router_core.bundle.folder import Bundle
from router_core.bundle.publishing import has_rare_ngrams
from router_core.data.known_rows import prompt_part, row_hash
from router_core.data.sample import Sample, StudySample
from router_core.evaluation.scorers import graded_scorers
from router_core.retraining.changes import Change, reasons_to_start_afresh
from tasks.stages.evaluation.scores import Scores

_LISTED = 10


def note_pruning(run: Run, bundle: Bundle, removed: int) -> None:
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


def note_changes(run: Run, job: Retraining, changes: Mapping[str, Change]) -> None:
    names, total = job.bundle.names, len(job.bundle.manifest.experts)
    if retrained := [f"{names[i]} ({change.summary})" for i, change in changes.items() if change.is_due]:
        listed = "; ".join(retrained)
        run.note("retrained", f"Retrained {len(retrained)} of {total} experts, for these rows: {listed}.")
    else:
        run.note("unchanged", "No expert's rows have changed, so every adapter is as it was.")
    if released := job.plan.samples.revision.released:
        run.note(
            "released",
            f"{released} rows have left the validation or test split, so that their corrections are learned.",
        )
    if emptied := [names[i] for i in job.routed_experts if changes[i].learned and not changes[i].rows]:
        run.note(
            "emptied", f"No training row is left for {', '.join(emptied)}. `edit --drop` removes an expert."
        )


def note_gains(run: Run, job: Retraining, retrained: Iterable[str], previous: Scores, now: Scores) -> None:
    answers, listed = now.load(run.workspace), []
    for expert_id in retrained:
        own = {name for name, row in answers.items() if row["expert"] == expert_id}
        found = compare_scores(run, job.ledger, previous, now, own)
        gain = found and f"{found.old:.3f} to {found.new:.3f} on {found.n} questions ({found.verdict})"
        listed.append(f"{job.bundle.names[expert_id]}, {gain or 'no test question'}")
    if listed:
        run.note("compared", f"Each retrained expert's test score, before and now: {'; '.join(listed)}.")


def note_still_wrong(run: Run, job: Retraining, checked: Scores) -> None:
    """Corrections come first. Where the scorer gives partial credit, only the very answer is right."""
    answers = checked.load(run.workspace)
    rows = [row for row in job.plan.samples.rows if row.sample_id in answers]
    kinds = {
        "corrected prompts": [row for row in rows if row_hash(row) in job.corrections],
        "new prompts that were checked": [row for row in rows if row_hash(row) not in job.corrections],
    }
    missed = {k: [row for row in own if answers[row.sample_id]["score"] != 1] for k, own in kinds.items()}
    counts = [f"{len(own) - len(missed[k])} of the {len(own)} {k}" for k, own in kinds.items() if own]
    is_graded = any(row["scorer"] in graded_scorers() for row in answers.values())
    text = (
        f"{' and '.join(counts)} now get {'their answer word for word' if is_graded else 'the right answer'}."
    )
    if wrong := [row for own in missed.values() for row in own]:
        place = _save(
            run, "unlearned", ({**_record(r), "reply": answers[r.sample_id]["answer"]} for r in wrong)
        )
        listed = ", ".join(repr(row.question[:60]) for row in wrong[:_LISTED])
        more = f" and {len(wrong) - _LISTED} more" if len(wrong) > _LISTED else ""
        text += f" These do not: {listed}{more}. Their replies are in {place}."
    run.note("learned", text)


def note_fit(
    run: Run, job: Retraining, train: Sequence[StudySample], unfit: Sequence[StudySample], later: set[str]
) -> None:
    """`unfit` are the training rows that go to the fallback. They are saved for `add-expert` to read."""
    if unfit:
        place = _save(run, "unfit", map(_record, unfit))
        learns = job.bundle.manifest.routing.fallback in job.learners
        fate = "the fallback learns them" if learns else "they go to the base model, which cannot learn them"
        run.note(
            "unfit",
            f"{len(unfit)} training rows fit no expert, so {fate}. One is {unfit[0].question[:60]!r}. "
            f"They are in {place}, for `add-expert`.",
        )
    present = [name for name in map(row_hash, train) if prompt_part(name) in later]
    if reasons := list(reasons_to_start_afresh(job.ledger.first_rows, present, {*map(row_hash, unfit)})):
        run.note("fresh_start", f"A fresh start would be better: {', and '.join(reasons)}.")


def _record(row: StudySample) -> dict[str, Any]:
    """As a data file has it."""
    names = [field.name for field in fields(Sample) if field.name != "split"]
    return {name: value for name in names if (value := getattr(row, name))}


def _save(run: Run, folder: str, records: Iterable[dict[str, Any]]) -> str:
    """As JSON lines in the workspace. Returns the place."""
    lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    run.workspace.write_bytes(name := f"{folder}/{run.id}.jsonl", lines.encode())
    return run.workspace.location(name)
