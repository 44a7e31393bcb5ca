"""How samples fit the token limits, and which limits would fit them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from router_core.backbone.prompts import Prompter
from router_core.backbone.replies import reply_tokens
from router_core.data.sample import Sample, StudySample

_AROUND_A_REPLY = 64  # more tokens than a template adds to a reply's text


@dataclass(frozen=True)
class Lengths:
    """A sample's tokens, before anything is dropped or cut."""

    prompt: int
    answer: int
    prompt_is_cut: bool
    """Whether dropping old turns is not enough, or takes most of the prompt away."""

    @classmethod
    def of(cls, prompter: Prompter, sample: Sample, with_answer: bool = True) -> "Lengths":
        prompt = prompter.question(sample)
        answer = len(reply_tokens(prompter, sample)) if with_answer else 0
        return cls(len(prompt.ids) + prompt.lost, answer, prompt.cut or prompt.lost > len(prompt.ids))

    def truncations(self, prompter: Prompter) -> Iterator[str]:
        if self.prompt > prompter.max_tokens:
            yield f"its prompt is over {prompter.max_tokens} tokens (backbone.max_tokens)."
        if self.answer > prompter.max_answer_tokens:
            yield long_answer(prompter)


def is_skipped(prompter: Prompter, row: StudySample) -> bool:
    """Whether training leaves the row out. A cut answer has no end, so it would teach not to stop."""
    if row.split == "test" or prompter.config.max_cut_rows == 1:
        return False
    text = row.reply + row.message.get("reasoning_content", "")
    # A token has at least one byte, so most replies need not be tokenized.
    if "tool_calls" not in row.message and len(text.encode()) + _AROUND_A_REPLY <= prompter.max_answer_tokens:
        return False
    return len(reply_tokens(prompter, row)) > prompter.max_answer_tokens


def long_answer(prompter: Prompter) -> str:
    return f"its answer is over {prompter.max_answer_tokens} tokens (backbone.max_answer_tokens)."


def ruinous_cuts(prompter: Prompter, rows: Sequence[Lengths]) -> str | None:
    """If more than `max_cut_rows` of the rows would be cut: why that matters, and the remedy."""
    prompts = [row.prompt_is_cut for row in rows]
    answers = [row.answer > prompter.max_answer_tokens for row in rows]
    share = sum(map(max, prompts, answers)) / len(rows)
    if share <= prompter.config.max_cut_rows:
        return None
    prompt, answer = max(row.prompt for row in rows), max(row.answer for row in rows)
    harms, settings = [], []
    for name, cut, longest, harm in (
        ("max_tokens", prompts, prompt, "a cut prompt may lack what its answer needs"),
        ("max_answer_tokens", answers, answer, "a longer answer is not learned"),
    ):
        if any(cut):
            harms.append(
                f"backbone.{name} is {getattr(prompter, name)}, rows need up to {longest}, and {harm}."
            )
            settings.append(f"--set backbone.{name}={_round_up(longest)}")
    reserved = _round_up(answer) if any(answers) else prompter.max_answer_tokens
    fits = prompt + reserved <= prompter.context and reserved <= prompter.context // 2
    remedy = (
        f"Pass {' '.join(settings)}."
        if fits
        else f"The model's context of {prompter.context} tokens is too short for the longest rows. "
        "Raise the limits as far as it allows, shorten the rows, or use another model."
    )
    return (
        f"{share:.0%} of the rows would be cut. {' '.join(harms)} {remedy} "
        "Or allow that share with backbone.max_cut_rows. At 1, cut answers are learned too, and replies "
        "may then not end."
    )


def _round_up(tokens: int) -> int:
    return 64 * math.ceil(tokens / 64)
