"""Find what another tool has left in all of a table's rows: end tokens, separators, escapes and padding."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from router_core.data.calls import is_call, read_calls
from router_core.data.cells import as_json, without_nulls
from router_core.data.chats import Turn
from router_core.data.json_files import decoded
from router_core.data.sample import Sample
from router_core.errors import InputError

_TOKEN = r"</s>|<eos>|<end_of_turn>|<[|\uff5c][\w\u2581]+[|\uff5c]>"
_QUESTION_END = re.compile(rf"(?:{_TOKEN}|\[/INST\]|(?<=\s)(?:#{{3,}}|={{3,}}|->))\Z")
_QUESTION_START = re.compile(r"\s*(?:<s>\s*)?\[INST\]|\s*<s>")
_ANSWER_END = re.compile(rf"(?:(?:{_TOKEN})\s*)+\Z|(?<=\s)(?:END|#{{3,}})\Z")
# An escaped line break between sentences. One in a path, in LaTeX or in a string of code is none.
_BREAK = re.compile(r"""[^"`\\]*?(?:\\r)?(?:\\n|[.!?:。！？])(?:\\r)?\\n(?![a-z'"`)])""")
_ESCAPES = {"\\r": "", "\\n": "\n", "\\t": "\t", "\\\\": "\\"}
_ESCAPE = re.compile(r"\\[rnt\\]")
_TAIL = 60  # characters


@dataclass(frozen=True)
class Leftovers:
    question_start: str
    question_end: str
    answer_end: str
    escapes: bool
    nulls: bool

    def __bool__(self) -> bool:
        return any(vars(self).values())

    @property
    def description(self) -> str:
        found = {
            f"{self.question_start!r} before every question": self.question_start,
            f"{self.question_end!r} after every question": self.question_end,
            f"{self.answer_end!r} after every answer": self.answer_end,
            "the nulls that Arrow has added to calls and tools": self.nulls,
        }
        removed = ", and ".join(name for name, present in found.items() if present)
        done = [f"removed {removed}"] * bool(removed) + ["read each \\n as a line break"] * self.escapes
        return f"{', and '.join(done)}. To keep the texts as they are, pass --no-unwrap."

    def of_turn(self, turn: Turn) -> Turn:
        text = turn["content"]
        if self.escapes and turn["role"] != "tool" and isinstance(decoded(text), str):
            text = _ESCAPE.sub(lambda escape: _ESCAPES[escape[0]], text)
        if turn["role"] == "user" and (self.question_start or self.question_end):
            text = text.strip().removeprefix(self.question_start).removesuffix(self.question_end).strip()
        if turn["role"] == "assistant" and self.answer_end:
            text = text.rstrip().removesuffix(self.answer_end).strip()
        if self.nulls and is_call(call := decoded(text)):
            text = as_json(without_nulls(call))
        return (without_nulls(turn) if self.nulls else turn) | {"content": text}


def find_leftovers(samples: Sequence[Sample], unwrap: bool | None) -> Leftovers | None:
    """Raises `InputError` if one may as well be meant, and `unwrap` does not say."""
    if unwrap is False:
        return None
    questions = [sample.question for sample in samples]
    answers = [sample.answer for sample in samples if "tool_calls" not in sample.message]
    start = _QUESTION_START.match(questions[0]) if questions[1:] else None
    found = Leftovers(
        start[0].strip() if start and all(q.startswith(start[0]) for q in questions) else "",
        _shared_end(_QUESTION_END, questions),
        _shared_end(_ANSWER_END, answers),
        _has_escapes([*questions, *answers], unwrap),
        _is_padded(samples),
    )
    # OpenAI's old format has a separator after the prompt, or a space before the completion.
    if found.answer_end == "END" and not (unwrap or found.question_end or answers[0].startswith(" ")):
        raise _ambiguous("every answer ends with END, which may be a stop word", "remove it")
    return found


def _ambiguous(cause: str, action: str) -> InputError:
    return InputError(
        f"{cause}. To {action}, pass --unwrap or set `unwrap: true`. "
        "To keep the texts as they are, pass --no-unwrap or set `unwrap: false`."
    )


def _shared_end(pattern: re.Pattern[str], texts: Sequence[str]) -> str:
    found = pattern.search(texts[0].rstrip()[-_TAIL:]) if texts[1:] else None
    return found[0] if found and all(text.rstrip().endswith(found[0]) for text in texts) else ""


def _has_escapes(texts: Sequence[str], unwrap: bool | None) -> bool:
    """A file that has real line breaks has no need to escape them."""
    escaped = [text for text in texts if "\\" in text and isinstance(decoded(text), str)]
    example = next(filter(_BREAK.match, escaped), None)
    if example is None or any("\n" in text.strip() for text in escaped):
        return False
    if not unwrap and any("\\" in _ESCAPE.sub("", text) for text in escaped):
        raise _ambiguous(
            f"the \\n in {example[:60]} may be a line break, but other backslashes are text", "convert it"
        )
    return True


def _is_padded(samples: Sequence[Sample]) -> bool:
    """Whether a tool's parameter is null, or several functions get the same arguments, some of them null."""
    if any(_has_null_parameter(sample.tools) for sample in samples):
        return True
    texts = [sample.answer for sample in samples if sample.format == "call"]
    if not any("null" in text for text in texts):
        return False
    calls = [call for text in texts for call in read_calls(text) if isinstance(call.arguments, dict)]
    names, shapes = {call.name for call in calls}, {frozenset(call.arguments) for call in calls}
    return len(names) > 1 == len(shapes) and any(None in call.arguments.values() for call in calls)


def _has_null_parameter(tools: Sequence[dict[str, Any]]) -> bool:
    for tool in tools:
        match tool.get("function", tool):
            case {"parameters": {"properties": dict(properties)}} if None in properties.values():
                return True
    return False
