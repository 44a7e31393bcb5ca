"""Measure how much time routing adds, for each of a study's representations (section 5.4 of the paper)."""

from flows.config import StudyConfig
from flows.planning.checks import check_adaptable, check_servable
from flows.planning.plan import Plan, plan_study
from flows.planning.steps import Steps
from flows.runtime.building import build_routers, build_trunk
from flows.runtime.flow import managed_flow
from flows.runtime.run import start_run
from router_core.backbone.architecture import read_architecture
from router_core.errors import InputError
from router_core.evaluation.taxonomy import TaggerConfig
from router_core.vllm.process import find_vllm
from router_core.vllm.ways import model_obstacle, setup_obstacle
from tasks.stages.latency import Latency
from tasks.stages.partition.head import FitHeadToClusters


@managed_flow("latency", run_name="{config.name}")
def latency(config: StudyConfig, workspace: str = "workspace") -> str:
    """Time the first layer and the first K of a study. Only a trunk is trained. Returns the run's id.

    Args:
        config: A study's settings. Its `latency` section says what is timed.
        workspace: The folder or s3:// URL for results and cached work.
    """
    plan = plan_latency(config)
    config = plan.config

    with start_run("latency", config.name, plan.recorded_config(), workspace, config.compute) as run:
        run.build([plan.samples])
        steps = build_trunk(run, plan, _timed_heads)
        heads = _timed_heads(steps)
        build_routers(run, [head.partition for head in heads], heads)

        pooled = [head for head in heads if head.vectors.layer is not None]
        encoder = next((head for head in heads if head.vectors.layer is None), None)
        for head in pooled:
            last = head is pooled[-1]  # routing outside the prefill is timed only once, beside this head
            step = Latency(
                head=head,
                encoder_head=encoder if last else None,
                two_pass=last,
                backbone=config.backbone,
                encoder=config.encoder,
                lora=steps.training.lora,
                config=config.latency,
                with_trunk=steps.trunk is not None,
                run_id=run.id,
                vllm=config.vllm,
            )
            run.build([(step, head.partition.columns)])
    return run.id


def _timed_heads(steps: Steps) -> list[FitHeadToClusters]:
    layer, k = steps.training.layers[0], steps.training.ks[0]
    return [head for head in steps.heads if head.vectors.layer in (None, layer) and head.partition.k == k]


def plan_latency(config: StudyConfig) -> Plan:
    check_servable(config.representations)
    plan = plan_study(config.changed({"tagger": TaggerConfig(enabled=False)}), "partition")
    architecture = read_architecture(plan.config.backbone)
    if config.representations == ["encoder"]:
        raise InputError("The latency flow needs a pooler, such as funnel, among the representations.")
    check_adaptable(config.backbone.model, architecture, plan.layers[0])
    if (longest := max(config.latency.prompt_tokens)) >= architecture.context:
        raise InputError(
            f"latency.prompt_tokens has {longest}, but the model reads at most {architecture.context - 1}."
        )
    if config.latency.engine == "vllm":
        find_vllm(config.vllm)
        if reason := model_obstacle(architecture, config.backbone.quantization) or setup_obstacle(
            config.vllm
        ):
            raise InputError(
                f"Routing inside vLLM cannot be timed, because {reason}. Change `vllm.executable` or "
                "`vllm.arguments`, or use --set latency.engine=transformers."
            )
    return plan
