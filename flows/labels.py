"""The parts of a study that an endpoint may do: topics for the samples, and verdicts on the answers."""

from collections.abc import Sequence

from flows.planning.plan import Plan
from storage.workspace import Workspace
from tasks.engine.step import Step
from tasks.stages.endpoint import EndpointStep
from tasks.stages.evaluation.tags import LlmTags, NearestTags
from tasks.stages.pooling.encoder import EncodedVectors


def plan_tags(plan: Plan) -> list[Step]:
    """The step that tags, if any row needs a topic."""
    config = plan.config
    if plan.categories is None:
        return []
    if config.tagger.available:
        return [LlmTags(plan.samples, plan.categories, endpoint=config.tagger, vllm=config.vllm)]
    return [NearestTags(EncodedVectors(plan.samples, config.encoder), plan.categories)]


def check_judge(verdicts: Sequence[EndpointStep | None], workspace: Workspace) -> None:
    """The judge comes last. If it will be needed, a wrong URL should not wait for days of training."""
    needed = next((step for step in verdicts if step and not step.artifact(workspace).exists()), None)
    if needed and needed.endpoint.url:
        with needed.connect(workspace) as judge:
            judge.check()
