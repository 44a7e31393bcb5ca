"""Make a bundle from existing adapters. The router learns how well each answers the training questions."""

from pathlib import Path
from typing import get_args

import regex

from flows.config import StudyConfig
from flows.pipeline import pipeline
from flows.planning.checks import check_out, check_servable, warn_of_cluster_settings
from flows.planning.plan import Plan, plan_without_clusters
from flows.runtime.building import build_poolers, build_samples
from flows.runtime.flow import managed_flow
from flows.runtime.run import Run, start_run
from router_core.bundle.profile import Profiles
from router_core.bundle.publishing import check_replaceable, publish
from router_core.data.sample import Split
from router_core.errors import InputError
from router_core.evaluation.endings import check_replies_end
from router_core.evaluation.profiles import profile_experts, score_experts
from storage.tables import read_table
from tasks.stages.bundle import BundleRouter, stored_expert, with_typical_first
from tasks.stages.evaluation.feedback import (
    Feedback,
    FitHeadToScores,
    PickedScores,
    Policy,
    RepresentationChoice,
)
from tasks.stages.evaluation.verdicts import check_judge
from tasks.stages.experts.adapters import ImportedAdapter
from tasks.stages.experts.subsets import Subset
from tasks.stages.experts.systems import Answerer, System

# Adapters may differ by topic, which the Funnel keeps, or by language, which the average keeps.
_DEFAULT_REPRESENTATIONS = ["funnel", "average"]
Adapters = dict[str, ImportedAdapter]  # by their id in the bundle


@managed_flow("adopt", run_name="{config.name}")
def adopt(
    config: StudyConfig, adapters: list[str], out: str, workspace: str = "workspace", force: bool = False
) -> str:
    """Each adapter is a PEFT folder or a Hub id, optionally with `NAME=` in front. Returns the run's id.

    Args:
        config: The base model, and the data that the router learns from.
        adapters: At least two adapters of that base model.
        out: The folder to write the bundle to.
        workspace: The folder or s3:// URL for results and cached work.
        force: Replace a bundle that is at `out`.
    """
    plan, imported = plan_adoption(config, adapters, out, workspace, force)
    warn_of_cluster_settings(config, "adopt")
    config = plan.config

    with start_run("study", config.name, plan.recorded_config(), workspace, config.compute, out) as run:
        build_samples(run, plan, learns_answers=False)
        steps = pipeline(plan, run.decide)
        train, test = _score_adapters(plan, imported, "train"), _score_adapters(plan, imported, "test")
        heads = {
            h.vectors.representation: FitHeadToScores(
                h.vectors, h.novelty, h.false_alarms, train, max_rows=h.max_rows, combined=h.combined
            )
            for h in steps.heads
        }
        run.record_plan([*heads.values(), *test.values()], plan.recorded_config(steps.training))
        check_judge((scores.verdicts for scores in train.values()), run.workspace)
        build_poolers(run, [head.vectors for head in heads.values()])

        name = next(iter(heads))
        if len(heads) > 1 and plan.validation_rows:
            name = run.decide(RepresentationChoice(heads, _score_adapters(plan, imported, "validation")))
        head, ids = heads[name], list(imported)
        _compare_policies(run, head, imported, test, config.seed)
        rows = plan.samples.of_split(run.workspace, "test")
        for expert_id, scores in test.items():
            check_replies_end(config.backbone, rows, scores.load(run.workspace), [expert_id])

        fallback, artifact = ids[head.fallback(run.workspace)], head.artifact(run.workspace)
        router = BundleRouter(
            config.backbone,
            config.encoder,
            artifact,
            name,
            head.vectors.layer,
            ids,
            fallback,
            turns=config.turns,
        )
        experts = [
            stored_expert(i, adapter.name, adapter.artifact(run.workspace)) for i, adapter in imported.items()
        ]
        publish(router.draft(experts, _profiles(run, head, test, config.seed)), Path(out), force=force)
    return run.id


def plan_adoption(
    config: StudyConfig, adapters: list[str], out: str, workspace: str, force: bool
) -> tuple[Plan, Adapters]:
    check_out(out, workspace)
    if not force:
        check_replaceable(Path(out), None)
    if len(adapters) < 2:
        raise InputError(f"Routing needs at least 2 adapters to choose from, not {len(adapters)}.")
    explicit = "representations" in config.model_fields_set or config.experts.representations
    if not explicit:
        config = config.changed({"representations": _DEFAULT_REPRESENTATIONS})
    check_servable(config.representations)
    plan = plan_without_clusters(config)
    if explicit and len(config.representations) > 1 and not plan.validation_rows:
        raise InputError(
            "The representation is chosen on the validation split, which is empty. Name just one, with "
            "--set representations=funnel."
        )
    imported: Adapters = {}
    for number, text in enumerate(adapters):
        named = None if Path(text).is_dir() else regex.fullmatch(r"([\w\p{N} -]+)=(.+)", text)
        name, place = named.groups() if named else (Path(text).resolve().name, text)
        adapter = ImportedAdapter.of(place, name, plan.config.backbone)
        for other in imported.values():
            if other.digest == adapter.digest:
                raise InputError(f"The adapters {other.place!r} and {place!r} are the same. Leave one out.")
            if other.name == name:
                raise InputError(f"Two adapters are named {name!r}. Name each, as in NAME={place}.")
        imported[f"c{number}"] = adapter
    return plan, imported


def _score_adapters(plan: Plan, imported: Adapters, split: Split) -> Feedback:
    """Every adapter answers every question of the split."""
    samples = plan.samples
    systems = [
        System(f"{adapter.name} {split}", {}, samples, {expert_id: Answerer(Subset(samples), adapter)}, split)
        for expert_id, adapter in imported.items()
    ]
    scores = plan.evaluator(systems)
    return {expert_id: step for expert_id, (step, _) in zip(imported, scores, strict=True)}


def _profiles(run: Run, head: FitHeadToScores, test: Feedback, seed: int) -> Profiles:
    """An adapter's rows are the training rows that are routed to it. One adapter is the best single one."""
    workspace, train = run.workspace, head.samples.of_split(run.workspace, "train")
    picks = list(zip(train, head.picks(workspace, [row.sample_id for row in train]), strict=True))
    members = {i: [row for row, pick in picks if pick == number] for number, i in enumerate(test)}
    policies = PickedScores("routed", head, test, seed), PickedScores("best_single", head, test, seed)
    routed, single = (
        {row["sample_id"]: row for row in read_table(policy.artifact(workspace), "answers")}
        for policy in policies
    )
    scores = score_experts(head.samples.of_split(workspace, "test"), routed, single)
    return profile_experts(with_typical_first(members, head.artifact(workspace)), scores)


def _compare_policies(run: Run, head: FitHeadToScores, imported: Adapters, test: Feedback, seed: int) -> None:
    """Score each adapter on the test split, and then each way to choose among them."""
    layer = head.vectors.layer
    plugin = layer is not None and all(adapter.first_block > layer for adapter in imported.values())
    regime = {"regime": "plugin" if plugin else "all_layers"}
    router = {
        "partition_id": f"feedback-{head.key[:6]}",
        "representation": head.vectors.representation,
        "layer": layer,
        "k": len(imported),
    }
    run.build([(head, router)])
    run.build((scores, {"system": f"adapter {imported[i].name}", **regime}) for i, scores in test.items())
    run.build(
        (
            PickedScores(policy, head, test, seed),
            {"system": policy, **regime, **(router if policy == "routed" else {})},
        )
        for policy in get_args(Policy)
    )
