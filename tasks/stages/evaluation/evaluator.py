"""From systems to their scores."""

from collections.abc import Sequence
from dataclasses import dataclass

from router_core.backbone.config import BackboneConfig
from router_core.endpoint.config import EndpointConfig
from router_core.experts.config import ExpertsConfig
from router_core.extensions import Extension
from router_core.vllm.config import VllmConfig
from tasks.engine.step import Columns
from tasks.stages.evaluation.answers import SystemAnswers, generate_answers
from tasks.stages.evaluation.scores import Scores, score_answers
from tasks.stages.experts.systems import System


@dataclass(frozen=True)
class Evaluator:
    """Every system of a run is answered and scored with these settings."""

    backbone: BackboneConfig
    experts: ExpertsConfig
    vllm: VllmConfig
    scorer: Extension | None
    """None chooses the scorers from the data."""
    judge: EndpointConfig | None
    seed: int
    structured: bool
    """Whether a built-in scorer reads any answer as a sum or a structure."""

    def __call__(self, systems: Sequence[System]) -> list[tuple[Scores, Columns]]:
        return self.score(self.answer(systems))

    def answer(self, systems: Sequence[System]) -> list[SystemAnswers]:
        return generate_answers(systems, self.backbone, self.experts, self.vllm, self.scorer)

    def score(self, answers: Sequence[SystemAnswers]) -> list[tuple[Scores, Columns]]:
        return score_answers(answers, self.scorer, self.judge, self.vllm, self.seed, self.structured)
