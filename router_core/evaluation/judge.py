"""The request to the judge (section 5.3). It contains only the input, the answer and the gold reference."""

import random

from router_core.data.reasoning import split_reasoning
from router_core.data.sample import Sample
from router_core.endpoint.requests import Request, fenced, record

JUDGE = "judge"
CRITERIA = (
    "Agreement: the answer reaches the same conclusion as the reference, or picks the same option.",
    "Completeness: it gives all that the input asks for and that the reference treats as essential.",
    "Consistency: none of its statements contradicts the reference.",
    "Commitment: it settles on one answer, and neither evades nor lists alternatives.",
)
_SCHEMA = record(reason={"type": "string", "maxLength": 200}, correct={"type": "boolean"})


def is_judged(sample: Sample) -> bool:
    return sample.format != "call"


def judge_request(sample: Sample, answer: str, seed: int) -> Request:
    """The criteria are shuffled per question but not per system, so that comparisons stay paired."""
    criteria = random.Random(f"{seed} {sample.user_turn}").sample(CRITERIA, len(CRITERIA))
    model_input = sample.turns[:-1] if sample.history or sample.tool_turns else sample.user_turn
    answer, reference = (split_reasoning(reply)[1] for reply in (answer, sample.reply))
    lines = [
        "Decide whether an answer to an input is correct, given the gold reference.",
        "Wording, length and language do not matter. A correct answer meets all of these criteria:",
        *(f"- {criterion}" for criterion in criteria),
        fenced(input=model_input, answer=answer, reference=reference),
        'Reply in JSON: "reason", one short sentence, and then "correct", true or false.',
    ]
    return Request("\n".join(lines), _SCHEMA, seed=seed)
