"""Split a growing reply into thinking, text and calls. Text that may turn out to be a tag is held back."""

from collections.abc import Callable, Sequence
from typing import Any

import regex

_CLOSING = {"<think>": "</think>", "[THINK]": "[/THINK]"}
_CALL_KEYS = "name|type|id|function|function_call|tool_calls|arguments|parameters"


class Thought:
    """The thinking at the start of a reply. With `opened`, the prompt has already written its opening tag."""

    def __init__(self, opened: bool) -> None:
        self._opened, self._closing, self._text = opened, "</think>", ""
        self._opening: str | None = None
        self.over = False
        self.closed = False
        """Whether it ended with its tag. If it is `over` without, the reply has no thinking."""

    def add(self, text: str, last: bool) -> tuple[str, str]:
        """Takes the whole reply so far. Returns the new thinking, and all the text after the thinking."""
        body = text.lstrip()
        opening = next((tag for tag in _CLOSING if body.startswith(tag)), "")
        if not opening and not last and any(tag.startswith(body) for tag in _CLOSING):
            return "", ""
        if not opening and not self._opened:
            self.over = True
            return "", text
        closing = self._closing = _CLOSING.get(opening, self._closing)
        thought, tag, rest = body[len(opening) :].partition(closing)
        self.over = self.closed = bool(tag)
        if not tag and not last:
            begun = max(n for n in range(len(closing)) if thought.endswith(closing[:n]))
            thought = thought[: len(thought) - begun]
        new = thought.strip()[len(self._text) :]
        self._opening, self._text = f"{opening}\n" if opening else "", self._text + new
        return new, rest.lstrip()

    def rewritten(self, escape: Callable[[str], str]) -> str:
        """The thinking as training writes it, so that a prompt can go on after it. Empty if there is none."""
        if self._opening is None:
            return ""
        return f"{self._opening}{escape(self._text)}\n{self._closing}\n\n"


def call_openings(names: Sequence[str]) -> Any:
    """A pattern for the places where `read_calls` may find a call to one of these tools."""
    name = "|".join(map(regex.escape, names))
    tagged = r"<tool_call>|<functioncall>|<function=|\[TOOL_CALLS\]|<\uff5ctool"
    as_json = rf'(?:\[\s*)?\{{\s*"(?:{_CALL_KEYS})"'
    as_python = rf"\[\s*(?:{name})\("
    # Mistral's and DeepSeek's formats, once their special tokens are gone.
    by_name = rf"(?:function)?(?:{name})(?:[A-Za-z0-9]{{9}})?(?:\{{|\s*```|\[ARGS\]|\[CALL_ID\])"
    return regex.compile(rf"\s*+(?:{tagged}|(?:```(?:json)?\s*)?(?:{as_json}|{as_python})|{by_name})")


def prose_end(openings: Any, text: str, start: int, last: bool) -> int:
    """Where a call begins, or may yet begin, at or after `start`."""
    found = openings.search(text, start, partial=not last) if openings else None
    return found.start() if found else len(text)
