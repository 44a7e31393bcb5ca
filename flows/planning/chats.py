"""Check the rows against the model's chat template and token limits, before a run starts."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from router_core.backbone.architecture import read_architecture
from router_core.backbone.config import BackboneConfig
from router_core.backbone.limits import Lengths, answer_limit, is_skipped, ruinous_cuts, with_limits
from router_core.backbone.prompts import Prompter
from router_core.backbone.replies import reply_tokens
from router_core.data.reasoning import split_reasoning
from router_core.data.sample import Sample, StudySample
from router_core.errors import InputError, error_context
from router_core.evaluation.scorers.call import call_match
from tasks.stages.data.samples import Samples

logger = logging.getLogger(__name__)

_MEASURED_ROWS = 300  # per source, in random order: enough to see a share of 0.1


def _with_thinking(backbone: BackboneConfig, rows: Sequence[Sample]) -> BackboneConfig:
    if backbone.thinking is not None:
        return backbone
    return backbone.model_copy(update={"thinking": backbone.chat_format == "model" and bool(_reasoned(rows))})


def fitted_prompter(
    backbone: BackboneConfig,
    rows: Sequence[StudySample],
    learns_answers: bool,
    least_answer: int | None = None,
) -> Prompter:
    """Its config has the defaults that depend on the rows: `thinking` and the token limits.

    `least_answer` is the limit of a bundle that the run builds on. That bundle's prompts must still fit.
    """
    architecture, given = read_architecture(backbone), backbone
    backbone = _with_thinking(backbone, rows)
    if least_answer:
        room = max(least_answer, architecture.context - backbone.prompt_limit)
        own = Prompter(backbone.model_copy(update={"max_answer_tokens": least_answer}), architecture)
        answer = min(backbone.max_answer_tokens or answer_limit(own, rows), room)
        backbone = backbone.model_copy(update={"max_answer_tokens": answer})
    prompter = Prompter(with_limits(Prompter(backbone, architecture), rows, learns_answers), architecture)
    for name in ("max_tokens", "max_answer_tokens"):
        if (getattr(given, name) or 0) > (most := getattr(prompter, name)):
            logger.warning("The model's context leaves only %d tokens for backbone.%s.", most, name)
    return prompter


def check_chats(prompter: Prompter, samples: Samples, learns_answers: bool, has_router: bool) -> None:
    for source in samples.sources:
        rows = [row for row in samples.rows if row.source == source]
        lengths = [_measure(prompter, samples, row, learns_answers) for row in rows[:_MEASURED_ROWS]]
        # A template may reject some orders of roles.
        for row in {tuple(turn["role"] for turn in row.turns): row for row in rows}.values():
            _measure(prompter, samples, row, learns_answers)
        if learns_answers and (reason := ruinous_cuts(prompter, lengths, has_router)):
            raise InputError(f"{source}: {reason}")
    for note in template_notes(prompter, samples.rows):
        logger.warning(note)


def without_long_answers(prompter: Prompter, samples: Samples) -> Samples:
    """They go before anything is clustered, so that no expert is made for rows that it cannot learn."""
    skipped = []
    for row in samples.rows:
        with _at_origin(samples, row):
            if is_skipped(prompter, row):
                skipped.append(row.sample_id)
    return samples.without(skipped)


def template_notes(prompter: Prompter, rows: Sequence[Sample]) -> Iterator[str]:
    """What the rows hold that the template or the settings leave out, and what happens to it."""
    model, own_format = prompter.config.model, prompter.config.chat_format == "model"
    if any(row.tools for row in rows) and not prompter.chats.shows_tools:
        fate = "they are listed in the system turn" if own_format else "this bundle's format leaves them out"
        yield f"The chat template of {model} ignores tools, so {fate}."
    if own_format and any("tool_calls" in row.message for row in rows) and not prompter.chats.writes_calls:
        yield f"The chat template of {model} has no format for calls, so they go into <tool_call> tags."
    if (count := _reasoned(rows)) and not prompter.config.thinking:
        yield f"The reasoning of {count} replies is not learned, because backbone.thinking is off."
    spoken = next(
        (row for row in rows if "tool_calls" in row.message and row.message["content"].strip()), None
    )
    if spoken and spoken.message["content"].strip() not in prompter.text(reply_tokens(prompter, spoken)):
        yield f"The text beside a call is not learned, because {model}'s format for calls has no room for it."
    for key, what in (("tool_calls", "calls"), ("reasoning_content", "thinking")):
        row = next((row for row in rows if key in row.message), None)
        if row and not _can_be_scored(prompter, row):
            yield (
                f"The built-in scorers cannot read how {model} writes {what}, so such replies will score too "
                "low. Pass your own --scorer."
            )


def _can_be_scored(prompter: Prompter, row: Sample) -> bool:
    """Whether a perfect reply would be read as the gold answer."""
    thinking, answer = split_reasoning(prompter.text(reply_tokens(prompter, row)))
    if "tool_calls" in row.message:
        return bool(call_match(row, answer))
    return bool(thinking) or not prompter.config.thinking


def _reasoned(rows: Sequence[Sample]) -> int:
    return sum("reasoning_content" in row.message for row in rows)


def _measure(prompter: Prompter, samples: Samples, row: StudySample, with_answer: bool) -> Lengths:
    with _at_origin(samples, row):
        return Lengths.of(prompter, row, with_answer)


@contextmanager
def _at_origin(samples: Samples, row: StudySample) -> Iterator[None]:
    """Add the row's file and line to an error. They are looked up only then."""
    try:
        yield
    except InputError:
        with error_context(": ".join(samples.origins()[row.sample_id])):
            raise
