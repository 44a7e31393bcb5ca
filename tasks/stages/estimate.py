"""Run a few real steps, to tell how long each of a run's tasks will take, and how much memory it needs."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Self

import torch
from prefect import task

from router_core.backbone.config import BackboneConfig
from router_core.backbone.model import shared_backbone
from router_core.errors import InputError
from router_core.experts.config import LoraSettings
from router_core.experts.examples import training_items
from router_core.experts.schedule import Schedule
from router_core.experts.validation import MAX_VALIDATION_ROWS
from router_core.memory import is_out_of_memory
from router_core.pace import Pace, measure_pace, trained_share
from storage.workspace import Workspace
from tasks.engine.devices import use_own_device
from tasks.engine.monitoring import measured
from tasks.engine.step import Step
from tasks.engine.workers import Workers
from tasks.stages.evaluation.answers import Answers, VllmAnswers
from tasks.stages.experts.adapters import Adapter
from tasks.stages.experts.branches import Branch
from tasks.stages.experts.given_bundle import BundleAnswers
from tasks.stages.experts.schedule import RateChoice
from tasks.stages.experts.systems import TrainedAdapter
from tasks.stages.pooling.encoder import EncodedVectors
from tasks.stages.pooling.finder import TrainedFinder
from tasks.stages.pooling.states import Shard, States
from tasks.stages.pooling.targets import EncoderTargets
from tasks.stages.pooling.training import TrainedFunnel
from tasks.stages.trunk import Trunk

logger = logging.getLogger(__name__)

# Rough figures, for what the trial does not time. They are set for a small model on a CPU.
_TASK_SECONDS, _ENCODER_SECONDS = 0.3, 5.0
_ENCODER_PROMPTS = 0.1  # encoding a text, in forward passes of a prompt
_FUNNEL_PROMPTS = 0.016  # training the Funnel on a row, likewise
_FINDER_COPIES, _WRAPPED_PROMPTS = 600, 2.5  # the most that it reads, and the cost of each, likewise
_ADAPTER_SLOWDOWN = 1.25  # of decoding
_BASE_ANSWER_TOKENS = 80  # an untrained model answers at length


@dataclass(frozen=True)
class Estimator:
    pace: Pace
    depth: int
    rows: Counter[str]
    """By split."""
    examples: int
    """In the training split."""
    answers_at_once: int
    workspace: Workspace
    workers: int = 1

    @classmethod
    def measure(
        cls,
        steps: Sequence[Step],
        answers_at_once: int,
        workspace: Workspace,
        workers: Workers,
        has_router: bool,
    ) -> Self | None:
        """None if these steps train no adapter. Raises `InputError` if not even one example fits in memory.

        With `has_router`, the run builds on a bundle, which decides the model and the limit on prompts.
        """
        if not (adapters := [step for step in steps if isinstance(step, TrainedAdapter)]):
            return None
        largest = min(adapters, key=lambda adapter: adapter.first_block)

        @task(task_run_name="measure a few steps", persist_result=False, retries=workers.config.retries)
        def trial() -> tuple[Pace, int, str]:
            use_own_device()
            return _trial(largest, answers_at_once, workspace, has_router)

        pace, depth, memory = workers.submit(trial, "gpu")()
        logger.info("Peak memory in a few trial steps: %s.", memory)
        rows = largest.samples.load(workspace)
        examples = training_items(largest.backbone, [row for row in rows if row.split == "train"])
        sizes = Counter[str](row.split for row in rows)
        return cls(pace, depth, sizes, len(examples), answers_at_once, workspace, workers.count)

    def seconds(self, steps: Iterable[Step]) -> dict[str, float]:
        """By key. The shards of hidden states have no keys yet, so they come under their stage."""
        steps = list(steps)
        deepest = {
            s.batch: s for s in sorted((s for s in steps if isinstance(s, States)), key=lambda s: s.layer)
        }
        shards = sum(self._states(states) for states in deepest.values())
        each = {s.key: _TASK_SECONDS + self._work(s) / (self.workers if s.divisible else 1) for s in steps}
        return each | {Shard.stage: shards}

    def _work(self, step: Step) -> float:
        pace, rows = self.pace, self.rows.total()
        match step:
            case RateChoice():
                return len(step.settings) * (pace.attaching + step.steps * pace.step)
            case Trunk():
                done = step.history(self.workspace).steps
                done = done if done <= step.steps else 0
                due = Schedule(math.ceil(self.examples / step.settings.batch_size)).checks()
                checks = 1 + sum(done < check for check in takewhile(lambda check: check < step.steps, due))
                return 2 * pace.attaching + (step.steps - done) * pace.step + checks * self.validation(1.0)
            case Adapter() | Branch():
                training = step.steps * pace.step * trained_share(step.first_block, self.depth)
                checks = 2 if isinstance(step, Branch) and step.keeps_best else 1
                return 2 * pace.attaching + training + checks * self.validation(step.subset.share)
            case VllmAnswers():
                return 0.0
            case Answers():
                most = len(step.limit) if isinstance(step.limit, tuple) else step.limit or rows
                asked = min(self.rows[step.split], most) * step.subset.share
                if step.adapter:
                    return self._answers(asked, pace.answer_tokens, pace.longest_answer, _ADAPTER_SLOWDOWN)
                limit = step.backbone.answer_limit
                return self._answers(
                    asked, min(limit, max(pace.answer_tokens, _BASE_ANSWER_TOKENS)), limit, 1
                )
            case BundleAnswers():
                asked = min(self.rows["test"], step.limit or rows)
                return self._answers(asked, pace.answer_tokens, pace.longest_answer, _ADAPTER_SLOWDOWN)
            case EncodedVectors() | EncoderTargets():
                return _ENCODER_SECONDS + rows * _ENCODER_PROMPTS * pace.prompt
            case TrainedFinder():
                copies = min(self.rows["train"], _FINDER_COPIES)
                return copies * _WRAPPED_PROMPTS * pace.prompt * (step.layer + 1) / self.depth
            case TrainedFunnel():
                return (step.config.epochs or 1) * (rows - self.rows["test"]) * _FUNNEL_PROMPTS * pace.prompt
        return 0.0

    def _states(self, states: States) -> float:
        each = self.pace.example if states.answers else self.pace.prompt
        return self.rows.total() * each * (states.layer + 1) / self.depth

    def validation(self, share: float) -> float:
        """One check, of an adapter with this share of the rows."""
        examples_per_row = self.examples / self.rows["train"]
        return (
            min(share * self.rows["validation"], MAX_VALIDATION_ROWS) * examples_per_row * self.pace.example
        )

    def _answers(self, asked: float, tokens: float, longest: int, slowdown: float) -> float:
        """The last answers run on in a batch that is no longer full."""
        pace, tail = self.pace, (longest + tokens) / 2 * min(asked, 1)
        decoding = (
            asked * tokens / self.answers_at_once + tail
        ) * pace.decoding + asked * tokens * pace.per_answer
        return asked * pace.prompt + slowdown * decoding


def _trial(
    adapter: TrainedAdapter, answers_at_once: int, workspace: Workspace, has_router: bool
) -> tuple[Pace, int, str]:
    """The pace, the model's depth and the peak memory."""
    config, settings, backbone = adapter.backbone, adapter.settings, None
    train = adapter.samples.of_split(workspace, "train")
    try:
        backbone = shared_backbone(config)
        with measured() as cost:
            pace = measure_pace(backbone, train, settings, adapter.first_block, answers_at_once)
    except RuntimeError as error:  # a step has split its batch by now, down to single examples
        if not is_out_of_memory(error):
            raise
        raise InputError(_does_not_fit(config, settings, backbone is not None, has_router)) from None

    memory = f"{cost['peak_memory_mb'] / 1e3:.1f} GB in this process"
    if (device := backbone.model.device).type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        memory = f"{cost['peak_gpu_mb'] / 1e3:.1f} GB of the GPU's {total / 1e9:.1f} GB"
    return pace, backbone.architecture.depth, memory


def _does_not_fit(config: BackboneConfig, settings: LoraSettings, loaded: bool, has_router: bool) -> str:
    """It names only the remedies that are left, those that change the results least first."""
    remedies = []
    if loaded and settings.gradient_checkpointing is False:
        remedies.append("--set experts.gradient_checkpointing=true")
    if config.dtype == "float32":
        remedies.append("--set backbone.dtype=bfloat16")
    if config.quantization == "none" and not has_router:
        remedies.append("--set backbone.quantization=nf4")
    if loaded:
        prompts = "" if has_router else f"backbone.max_tokens (now {config.prompt_limit}) or "
        remedies.append(f"a lower {prompts}backbone.max_answer_tokens (now {config.answer_limit})")
    remedies.append("a new bundle on a smaller model" if has_router else "a smaller model")
    what = f"train {config.model!r} on even one example at a time" if loaded else f"load {config.model!r}"
    return (
        f"There is not enough memory to {what}. If no other program is using the device, try: "
        f"{'; '.join(remedies)}."
    )
