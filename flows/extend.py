"""Add an expert to a bundle, from new data. The other experts and the router stay as they are."""

from pathlib import Path

from flows.cells import build_samples, plan_vectors
from flows.config import StudyConfig
from flows.labels import check_judge
from flows.planning.plan import Plan, check_out, plan_without_clusters
from flows.runtime.flow import managed_flow
from flows.runtime.run import execute
from flows.systems import system_of
from router_core.backbone.architecture import read_architecture
from router_core.backbone.prompts import Prompter
from router_core.bundle.editing import Addition, extend_bundle, free_id, read_reference
from router_core.bundle.folder import Bundle
from router_core.bundle.identity import base_config, encoder_config
from router_core.bundle.naming import cluster_title
from router_core.bundle.packing import ExpertFolder
from router_core.errors import InputError
from tasks.stages.experts.adapters import Adapter, ImportedAdapter
from tasks.stages.experts.estimate import announce_training
from tasks.stages.experts.subsets import Subset
from tasks.stages.pooling.vectors import read_novelty


@managed_flow("add-expert", run_name="{config.name}")
def add_expert(
    config: StudyConfig,
    bundle: str,
    out: str,
    workspace: str = "workspace",
    name: str | None = None,
    adapter: str | None = None,
) -> Addition:
    """Train the expert on the config's sources, unless `adapter` names a finished one."""
    opened = Bundle.open(bundle)
    plan, lora = plan_addition(config, opened, out, workspace, adapter)
    expert, layer = free_id(opened), opened.manifest.routing.layer
    general = plan_vectors(plan, plan.config.representations[0], plan.layers[0], config.seed)
    regime = "plugin" if layer is not None and lora.first_block > layer else "all_layers"
    system = system_of(
        plan, {"system": "added", "regime": regime}, "added", {expert: (Subset(plan.samples), lora)}
    )

    with execute("study", config.name, plan.config, workspace, plan.config.compute) as run:
        run.expect([general, system.scores])
        check_judge([system.scores.verdicts], run.workspace)
        build_samples(run, plan, replies=adapter is None)
        run.stage([(general, {})])
        announce_training(
            run.builder.outdated(a for a, _ in system.adapters()), run.workspace, run.builder.workers
        )
        run.stage([*system.adapters(), (system.scores, system.columns)])

        rows = plan.samples.load(run.workspace)
        vectors = read_novelty(general, run.workspace, [row.sample_id for row in rows])
        with lora.artifact(run.workspace).on_disk() as folder:
            added = ExpertFolder(expert, name or cluster_title(rows, {}), folder)
            return extend_bundle(
                opened, Path(out), added, vectors, [row.split for row in rows], config.routing
            )


def plan_addition(
    config: StudyConfig, bundle: Bundle, out: str, workspace: str, adapter: str | None
) -> tuple[Plan, Adapter | ImportedAdapter]:
    """The bundle decides how prompts are read, and which blocks a new adapter takes."""
    check_out(out, workspace)
    read_reference(bundle)
    manifest, routing, wanted = bundle.manifest, bundle.manifest.routing, config.backbone
    pinned = base_config(manifest, wanted.model, wanted.device, wanted.dtype)
    backbone = pinned.model_copy(update=wanted.model_dump(include=set(wanted.operational)))
    if Prompter(backbone, read_architecture(backbone)).template != manifest.prompting.template:
        raise InputError(f"{wanted.model!r} has another chat template than the bundle. Name an exact copy.")
    sections = {
        "backbone": backbone,
        "layers": [routing.layer or 0],
        "representations": ["encoder" if routing.encoder else "average"],
        "experts": config.experts.model_copy(update={"regimes": ["all_layers"], "representations": None}),
    }
    if routing.encoder:
        sections["encoder"] = encoder_config(routing.encoder, config.encoder.device, config.encoder.dtype)
    plan = plan_without_clusters(config.model_copy(update=sections))
    backbone = plan.config.backbone
    if adapter:
        return plan, ImportedAdapter.of(adapter, "added", backbone)
    first_block = min(min(expert.layers) for expert in manifest.experts)
    lora = Adapter(Subset(plan.samples), backbone, plan.lora, first_block, plan.steps, config.seed, "added")
    return plan, lora
