"""Separate a reply's thinking from its answer."""

import re

_OPENING = re.compile(r"\s*(?:<(think|thinking|reasoning)>|(\[THINK\])|(<\|begin_of_thought\|>))")
_CLOSING = {2: "[/THINK]", 3: "<|end_of_thought|>"}  # by the group that matched
_SOLUTION = re.compile(r"<\|begin_of_solution\|>(.*?)(?:<\|end_of_solution\|>)?", re.DOTALL)


def split_reasoning(reply: str) -> tuple[str, str]:
    """Return the thinking and the answer. A block that never closes leaves no answer.

    Some chat templates open the block in the prompt, so the reply may have only the closing tag.
    """
    if opening := _OPENING.match(reply):
        closing = _CLOSING.get(opening.lastindex or 0, f"</{opening[1]}>")
        thinking, _, answer = reply[opening.end() :].partition(closing)
    else:
        thinking, closed, answer = reply.partition("</think>")
        if not closed or "<think>" in thinking:  # a text about the tags
            return "", reply
    solution = _SOLUTION.fullmatch(answer.strip())
    return thinking.strip(), (solution[1] if solution else answer).strip()
