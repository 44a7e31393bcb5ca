"""Separate a reply's thinking from its answer. A reply that only talks about the tags has no thinking."""

import re

from router_core.data.markup import outside_code

_OPENING = re.compile(r"\s*(?:<(think|thinking|reasoning)>|(\[THINK\])|(<\|begin_of_thought\|>))")
_CLOSING = {2: "[/THINK]", 3: "<|end_of_thought|>"}  # by the group that matched
_SOLUTION = re.compile(r"<\|begin_of_solution\|>(.*?)(?:<\|end_of_solution\|>)?", re.DOTALL)
_HARMONY = re.compile(
    r"(?:<\|start\|>assistant)?(?:<\|channel\|>analysis<\|message\|>(.*?)(?:<\|end\|>|\Z)\s*+)?"
    r"(?:(?:<\|start\|>assistant)?<\|channel\|>final<\|message\|>(.*?)(?:<\|return\|>|<\|end\|>)?)?",
    re.DOTALL,
)
# What follows an opening tag that is the subject of a sentence, as in "<think>...</think> tags hold ...".
_AS_SUBJECT = re.compile(
    r"(?:(?:\.\.\.|…|/| \.\.\. )?[<\[]/\w+[>\]])?"
    r"(?:,| ?(?:标签|標籤|タグ|태그)| (?:tags?|blocks?|tokens?|elements?|is|are|was|and|or"
    r"|opens|starts|begins|marks|wraps|holds|contains|tells|means|has|can|should|must)\b)"
)


def split_reasoning(reply: str) -> tuple[str, str]:
    """Return the thinking and the answer. A block that never closes leaves no answer.

    Some chat templates open the block in the prompt, so the reply may have only the closing tag.
    """
    if "<|channel|>" in reply and (channels := _HARMONY.fullmatch(reply.strip())):
        return (channels[1] or "").strip(), (channels[2] or "").strip()
    opening = _OPENING.match(reply)
    closing = _CLOSING.get(opening.lastindex or 0, f"</{opening[1]}>") if opening else "</think>"
    text = reply[opening.end() :] if opening else reply
    end = _block_end(text, closing) if closing in text else None
    if opening and (end is None or not text[:end].strip(". …/")) and _AS_SUBJECT.match(text):
        return "", reply
    if not opening and (end is None or _opens_block(text[:end])):
        return "", reply
    if end is None or (opening and not text.partition(closing)[0].strip()):
        end = len(text.partition(closing)[0])
    answer = text[end + len(closing) :].strip()
    solution = _SOLUTION.fullmatch(answer)
    return text[:end].strip(), (solution[1] if solution else answer).strip()


def _block_end(text: str, closing: str) -> int | None:
    """The position of the first closing tag that is not part of a sentence."""
    tag = re.escape(closing)
    starts_line = rf"(?:^|(?<=\n))(?<![:：]\n)(?<![:：]\n\n)(?<!:\r\n){tag}(?![,.]| [a-z]+ )"
    after_sentence = rf"(?:(?<=[.!?。！？]){tag}|(?<=[.!?\d] ){tag}(?! [a-z]+ ))(?![,.)'\"])(?=\s*\S)"
    after_word = rf"(?<=[A-Za-z0-9$}})]){tag}(?=[ \r]*\n\s*\S| ?[A-Z0-9]|[a-z]|<\w)"
    found = next(outside_code(f"{starts_line}|{after_sentence}|{after_word}", text), None)
    return found.start() if found else None


def _opens_block(text: str) -> bool:
    return any(outside_code("<think>", text))
