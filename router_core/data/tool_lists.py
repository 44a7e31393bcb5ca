"""Take the list of tools out of a system prompt in Hermes' or Glaive's format.

The model's own chat template lists the tools and explains its own call syntax, so both leave the prompt.
"""

import json
import re
from typing import Any

from router_core.data.calls import endpoints
from router_core.data.cells import structure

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
    return (value if isinstance(value, list) else [value]) if endpoints(value) else []


def _tidy(text: str) -> str:
    return re.sub(r"[ \t]*\n\s*\n", "\n\n", text).strip()
