"""Find tool lists, calls and results that are written into a turn's text, in Hermes' or Glaive's format.

The model's own chat template lists the tools and explains its own call syntax, so both leave the prompt.
"""

import json
import re
from typing import Any

from router_core.data.calls import function_names
from router_core.data.cells import structure
from router_core.data.markup import outside_code
from router_core.errors import InputError

Tool = dict[str, Any]

_HERMES_LIST = re.compile(r"<tools>\s*([\[{].*?)</tools>", re.DOTALL)
_HERMES_PHRASES = re.compile(
    "|".join(
        [
            r"^# Tools$",
            r"You are a function calling AI model\.",
            r"You are provided with function signatures within <tools> ?</tools> XML tags[.:]",
            r"You may call one or more functions to assist with the user query\.",
            r"If available tools are not relevant[^.]*\.",
            r"Don't make assumptions about what values to plug into functions\.",
            r"After calling [^.<]*<tool_response> ?</tool_response> XML tags\.",
            r"Here are the available tools:",
            r"(Use|For each function call)[^.:{]*pydantic model json schema[^:{]*:\s*\{((?!For each).)*\}",
            r"(For each|Each) function call[^.<]*<tool_call> ?</tool_call>[^.:\n]*[.:]?",
            r"(Example:\s*)?<tool_call>(\s|\\n)*\{[^\n]*\}(\s|\\n)*</tool_call>",
        ]
    ),
    re.IGNORECASE | re.MULTILINE,
)
_GLAIVE_OPENING = re.compile(
    r"(You are a helpful assistant,? with access to the following functions\.\s*Use them if required"
    r"|(^|(?<=[.!?\n]))[^.!?\n{}]{0,200}\b(functions?|tools?)\b[^.!?\n{}]{0,200})\s*[-:]\s*(?=[\[{])",
    re.IGNORECASE,
)
_SEPARATOR = re.compile(r"[\s,]*")

_CALL = r'<(tool_call|functioncall)>(?=(?:\s|\\n)*+(?:"?[{\[]|<function))(.*?)(?:</\1>|(?=<\1>)|\Z)'
_SENTENCE_GOES_ON = re.compile(r" *[^\s<A-Z\\]")
_SENTENCE_ENDS = tuple(".!?。！？")
_RESULT = re.compile(r"\s*<tool_response>(.*?)(?:</tool_response>|\Z)", re.DOTALL)
# Glaive puts the arguments' JSON between single quotes, and does not escape the quotes inside it.
_QUOTED_ARGUMENTS = re.compile(r"""("arguments"\s*:\s*)'(.*)'(\s*\})$""", re.DOTALL)
_GLAIVE_RESULT = "FUNCTION RESPONSE:"


def split_tools(prompt: str, glaive: bool) -> tuple[str, list[Tool]]:
    """Return a system prompt's own instructions, and the tools that it lists."""
    for listed in _HERMES_LIST.finditer(prompt):
        tools, end = _schemas(listed[1], 0)
        if not tools or listed[1][end:].strip():
            tools = _as_tools(structure(listed[1]))
        if tools:
            return _tidy(_HERMES_PHRASES.sub("", prompt.replace(listed[0], "\n"))), tools
    if glaive or "access to the following functions" in prompt:
        prompt = prompt.removeprefix("SYSTEM:").strip() if prompt.startswith("SYSTEM:") else prompt
        for opening in _GLAIVE_OPENING.finditer(prompt):
            tools, end = _schemas(prompt, opening.end())
            if tools:
                return _tidy(f"{prompt[: opening.start()]}\n{prompt[end:]}"), tools
    return prompt, []


def _schemas(text: str, position: int) -> tuple[list[Tool], int]:
    """The JSON schemas that follow one another from `position`, and where they end."""
    tools: list[Tool] = []
    while True:
        try:
            value, end = json.JSONDecoder().raw_decode(text, position)
        except (ValueError, RecursionError):
            return tools, position
        if not (found := _as_tools(value)):
            return tools, position
        gap = _SEPARATOR.match(text, end)
        tools, position = tools + found, gap.end() if gap else end


def _as_tools(value: Any) -> list[Tool]:
    return (value if isinstance(value, list) else [value]) if function_names(value) else []


def _tidy(text: str) -> str:
    return re.sub(r"[ \t]*\n\s*\n", "\n\n", text).strip()


def split_calls(text: str, expected: bool) -> tuple[str, list[Any]]:
    """Return a reply's prose and its calls. A reply that only talks about the tags has no calls.

    Calls are `expected` in a chat that has tools or their results. Elsewhere a block may well be an example.
    """
    prose: list[str] = []
    calls: list[Any] = []
    position, seen, end = 0, 0, len(text.rstrip())
    for block in outside_code(_CALL, text) if "call>" in text else ():
        gap, body = text[seen : block.start()], _trimmed(block[2])
        first, seen = seen == position, block.end()
        stands_alone = bool(calls) or (first and not _trimmed(gap))
        after_sentence = _trimmed(gap).endswith(_SENTENCE_ENDS)
        ends_reply = block.end() >= end or text[block.end() : block.end() + 20].lstrip().startswith("<")
        if _SENTENCE_GOES_ON.match(text, block.end()):
            continue
        if function_names(found := _parsed(body.removesuffix("<|endoftext|>").strip())):
            if expected or stands_alone or (after_sentence and ends_reply):
                prose.append(text[position : block.start()].strip())
                calls += found if isinstance(found, list) else [found]
                position = block.end()
        elif stands_alone or (expected and (after_sentence or gap.endswith("\n") or '"name"' in body)):
            raise InputError(f"<{block[1]}> must hold a JSON call with a `name`, not {body[:80]!r}.")
    if not calls:
        return text, []
    rest = text[position:].strip().removesuffix("<|endoftext|>").strip()
    return "\n\n".join(filter(None, map(_trimmed, [*prose, rest]))), calls


def split_results(text: str) -> tuple[list[str], str]:
    """Return the tool results that a turn starts with, and the text after them."""
    if text.lstrip().startswith(_GLAIVE_RESULT):
        return [result.strip() for result in text.split(_GLAIVE_RESULT)[1:]], ""
    results, position = [], 0
    while block := _RESULT.match(text, position):
        results.append(_trimmed(block[1]))
        position = block.end()
    return results, text[position:].strip()


def _trimmed(body: str) -> str:
    """Some published files have a backslash and an n where a line break was meant."""
    return body.strip().removeprefix("\\n").removesuffix("\\n").strip()


def _parsed(body: str) -> Any:
    def without_quotes(found: re.Match[str]) -> str:
        return found[1] + found[2].replace("\\'", "'") + found[3]

    repaired = structure(_QUOTED_ARGUMENTS.sub(without_quotes, body))
    return structure(body) if isinstance(repaired, str) else repaired
