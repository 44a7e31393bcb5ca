"""Say at the start how long a whole run will take, and keep it within its time limit."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace

from flows.planning.draft import DraftPipeline, draft_pipeline, to_build
from flows.planning.plan import Plan, uses_vllm
from flows.planning.steps import Steps
from flows.runtime.run import Run
from router_core.durations import duration_in_words
from router_core.errors import InputError
from tasks.engine.step import Step, with_inputs
from tasks.stages.adapter_step import AdapterStep
from tasks.stages.estimate import Estimator
from tasks.stages.experts.schedule import MIN_TRUNK_STEPS, Deadline, LengthChoice
from tasks.stages.partition.choices import Choice
from tasks.stages.trunk import Trunk

logger = logging.getLogger(__name__)

_ENDING_SECONDS = 15  # to write the bundle and the report

Goals = Callable[[Steps], Iterable[Step]]


def announce_time(run: Run, plan: Plan, goals: Iterable[Step]) -> None:
    """For a run that builds on a bundle, and makes no choices."""
    waiting = to_build(goals, run.workspace).values()
    if estimator := _estimator(run, plan, waiting, has_router=True):
        run.builder.bar.expect(seconds := estimator.seconds(waiting))
        _announce(run, plan, sum(seconds.values()))


class TimedRun:
    """A run of the pipeline. Its estimate is renewed after each choice."""

    def __init__(self, run: Run, plan: Plan, goals: Goals) -> None:
        """Raises `InputError` if the run cannot fit into its time limit."""
        self._run, self._plan, self._goals = run, plan, goals
        self.draft = draft = draft_pipeline(plan, run.workspace)
        self._estimator = _estimator(run, plan, self._waiting(draft))
        if self._estimator is None:
            return
        length, trunk = _undecided_length(draft), draft.steps.trunk
        if plan.seconds:
            self._check_time(plan.seconds, length)
        assumed = ""
        if length and length.has_validation and isinstance(trunk, Trunk):
            assumed = f", if validation stops improving after {trunk.steps} steps"
        _announce(run, plan, sum(self._seconds(draft).values()), assumed)
        self._expect()

    def decide(self, choice: Choice) -> str:
        if isinstance(choice, LengthChoice) and self._estimator and self._plan.seconds:
            # Only the work that follows the trunk then has to be estimated.
            self._run.builder.build(step for step in self._waiting(self.draft) if _needs_no_training(step))
            self._run.builder.raise_failures()
            fixed, per_step = self._after_trunk(choice)
            workers, end = self._estimator.workers, self._run.builder.bar.started + self._plan.seconds
            fixed += self._estimator.validation(1.0) / workers  # of the trunk, when it is saved
            step = self._estimator.pace.step / workers
            choice = replace(
                choice, deadline=Deadline(end - _ENDING_SECONDS, step, fixed / step, per_step / step)
            )
        value = self._run.decide(choice)
        if self._estimator:
            self.draft = draft_pipeline(self._plan, self._run.workspace)
            self._expect()
        return value

    def _check_time(self, limit: float, length: LengthChoice | None) -> None:
        least = self._least_steps(length) if length else 0
        needed = sum(self._seconds(self._at(least) if length else self.draft).values())
        if (needed := needed + self._run.builder.bar.spent + _ENDING_SECONDS) <= limit:
            return
        why, remedy = ", with the shortest training" if length else "", "less data"
        if least > MIN_TRUNK_STEPS:
            why, remedy = f", to finish the cached trunk of {least} steps", "a new --workspace"
        raise InputError(
            f"This run needs about {duration_in_words(needed)}{why}. Give it more --time, or {remedy}."
        )

    def _at(self, trunk_steps: int) -> DraftPipeline:
        return draft_pipeline(self._plan, self._run.workspace, trunk_steps)

    def _waiting(self, draft: DraftPipeline) -> list[Step]:
        return [*to_build([*draft.choices, *self._goals(draft.steps)], self._run.workspace).values()]

    def _least_steps(self, length: LengthChoice) -> int:
        history = length.trunk.history(self._run.workspace)
        return min(max(history.steps, MIN_TRUNK_STEPS), length.expected_end(history))

    def _seconds(self, draft: DraftPipeline) -> dict[str, float]:
        assert self._estimator
        seconds = self._estimator.seconds(self._waiting(draft))
        if (length := _undecided_length(draft)) and draft.steps.trunk:  # that choice does the training
            seconds[length.key] = seconds.pop(draft.steps.trunk.key, 0.0)
        return seconds

    def _after_trunk(self, length: LengthChoice) -> tuple[float, float]:
        """The seconds that follow a trunk of no steps, and those that each of its steps adds."""
        short = self._least_steps(length) + 1  # so that nothing is cached
        rests = []
        for steps in (short, short + length.schedule.typical):
            seconds = self._seconds(self._at(steps))
            rests.append(sum(seconds.values()) - seconds.get(length.key, 0.0))
        per_step = (rests[1] - rests[0]) / length.schedule.typical
        return rests[0] - per_step * short, per_step

    def _expect(self) -> None:
        length = _undecided_length(self.draft)
        per_step = self._after_trunk(length)[1] if length else 0.0
        self._run.builder.bar.expect(self._seconds(self.draft), per_step, self._plan.seconds)


def _undecided_length(draft: DraftPipeline) -> LengthChoice | None:
    return next((choice for choice in draft.undecided if isinstance(choice, LengthChoice)), None)


def _needs_no_training(step: Step) -> bool:
    return not any(isinstance(needed, AdapterStep | Choice) for needed in with_inputs([step]).values())


def _estimator(run: Run, plan: Plan, waiting: Iterable[Step], has_router: bool = False) -> Estimator | None:
    answers = plan.config.experts.generation_batch_size
    return Estimator.measure(list(waiting), answers, run.workspace, run.builder.workers, has_router)


def _announce(run: Run, plan: Plan, seconds: float, assumed: str = "") -> None:
    seconds += run.builder.bar.spent + _ENDING_SECONDS
    if plan.seconds and seconds > plan.seconds:
        seconds, assumed = plan.seconds, ", as --time allows no more"
    where = f" on {count} workers" if (count := run.builder.workers.count) > 1 else ""
    if uses_vllm(plan.config, plan.until) or plan.judge or plan.config.tagger.available:
        where += ", plus the time of vLLM and of endpoints"
    logger.info("Estimated time for the whole run: %s%s%s.", duration_in_words(seconds), where, assumed)
