"""How samples fit the token limits, and which limits would fit them."""

import json
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from router_core.backbone.config import BackboneConfig
from router_core.backbone.prompts import Prompter
from router_core.backbone.replies import reply_tokens
from router_core.data.sample import Sample, StudySample
from router_core.errors import InputError
from router_core.progress import progress

_AROUND_A_PROMPT, _AROUND_A_REPLY = 512, 64  # more tokens than a template adds to the text
# A row is an outlier if it is over twice as long as 99% of its source. One must not set the cost of all.
_USUAL_SHARE, _OUTLIER_FACTOR = 0.99, 2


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


def with_limits(prompter: Prompter, rows: Sequence[StudySample], learns_answers: bool) -> BackboneConfig:
    """The prompter's config, in which the limits that are not set fit the rows."""
    config = prompter.config
    answer = config.max_answer_tokens or answer_limit(prompter, rows if learns_answers else ())
    prompt = config.max_tokens or _fitting(rows, config.prompt_limit, partial(_prompt_tokens, prompter))
    return config.model_copy(update={"max_tokens": prompt, "max_answer_tokens": answer})


def answer_limit(prompter: Prompter, rows: Sequence[StudySample]) -> int:
    """The prompter's own limit, or a higher one that fits the rows."""
    own = prompter.config.answer_limit
    return max(own, min(_fitting(rows, own, partial(_answer_tokens, prompter)), prompter.context // 2))


def _fitting(rows: Sequence[StudySample], least: int, tokens: Callable[[Sample, int], int]) -> int:
    by_source = defaultdict(list)
    with progress("token limits", len(rows), "row") as bar:
        for row in rows:
            with suppress(InputError):  # a later check reports it, with the row's file and line
                by_source[row.source].append(tokens(row, least))
            bar.update()
    longest = 0
    for lengths in by_source.values():
        usual = max(least, sorted(lengths)[math.ceil(_USUAL_SHARE * len(lengths)) - 1])
        longest = max(longest, *(length for length in lengths if length <= _OUTLIER_FACTOR * usual))
    return _round_up(longest) if longest > least else least


def _prompt_tokens(prompter: Prompter, row: Sample, limit: int) -> int:
    """0 if it certainly fits the limit. A token has at least one byte, so most rows need no tokenizing."""
    text = json.dumps([row.turns[:-1], row.tools], ensure_ascii=False)
    if len(text.encode()) + _AROUND_A_PROMPT <= limit:
        return 0
    return len(prompter.chat(row.history, row.user_turn, row.tools, row.tool_turns, sys.maxsize).ids)


def _answer_tokens(prompter: Prompter, row: Sample, limit: int) -> int:
    """0 if it certainly fits the limit."""
    text = row.reply + row.message.get("reasoning_content", "")
    if "tool_calls" not in row.message and len(text.encode()) + _AROUND_A_REPLY <= limit:
        return 0
    return len(reply_tokens(prompter, row))


def is_skipped(prompter: Prompter, row: StudySample) -> bool:
    """Whether training leaves the row out. A cut answer has no end, so it would teach not to stop."""
    if row.split == "test" or prompter.config.max_cut_rows == 1:
        return False
    return _answer_tokens(prompter, row, prompter.max_answer_tokens) > prompter.max_answer_tokens


def long_answer(prompter: Prompter) -> str:
    return f"its answer is over {prompter.max_answer_tokens} tokens (backbone.max_answer_tokens)."


def ruinous_cuts(prompter: Prompter, rows: Sequence[Lengths], has_router: bool = False) -> str | None:
    """If more than `max_cut_rows` of the rows would be cut: why that matters, and the remedy.

    With `has_router`, the run builds on a bundle, which decides `max_tokens`.
    """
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
    if prompt + reserved > prompter.context or reserved > prompter.context // 2:
        remedy = (
            f"The model's context of {prompter.context} tokens is too short for the longest rows. "
            "Shorten them, or use another model."
        )
    elif has_router and (any(prompts) or prompter.max_tokens + reserved > prompter.context):
        remedy = "The bundle's router was fitted with its own limit on prompts, so train a new bundle."
    else:
        remedy = f"Pass {' '.join(settings)}."
    return (
        f"{share:.0%} of the rows would be cut. {' '.join(harms)} {remedy} "
        "Or allow that share with backbone.max_cut_rows. At 1, cut answers are learned too, and replies "
        "may then not end."
    )


def _round_up(tokens: int) -> int:
    return 64 * math.ceil(tokens / 64)
