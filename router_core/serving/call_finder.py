"""Separate the calls in a growing reply from its prose."""

import json
from collections.abc import Sequence
from contextlib import suppress

import regex

from router_core.data.calls import Call, call_places
from router_core.serving.question import Json

_KEYS = "name|type|id|function|function_call|tool_calls|arguments|parameters"
_TAGS = r"<tool_call>|<functioncall>|\[TOOL_CALLS\]|<\uff5ctool[^>]*>"
_FENCE = r"```(?:json)?\s*"
_FENCE_END = regex.compile(r"\s*```")
_CLOSINGS = regex.compile(r"(?:\s*(?:</(?:tool_call|functioncall|function)>|<\uff5ctool[^>]*>|[\],;]))*")


class CallFinder:
    """Finds calls to the tools with these `names`."""

    def __init__(self, tools: list[Json], names: Sequence[str]) -> None:
        self._tools, self._names = tools, names
        name = "|".join(map(regex.escape, names))
        # Mistral's and DeepSeek's formats have the name before the arguments, between special tokens.
        named = rf"(?:function)?(?:{name})(?:[A-Za-z0-9]{{9}})?"
        expression = rf'(?:\[\s*)?(?P<object>\{{)\s*"(?:{_KEYS})"|\[\s*(?:{name})\('
        by_name = rf"{named}(?:\{{|\[ARGS\]|\[CALL_ID\])|function(?:{name})\s*```"
        self._openings = regex.compile(rf"\s*+(?:{_TAGS}|<function=|(?:{_FENCE})?(?:{expression})|{by_name})")
        parts = rf"{_TAGS}|{_FENCE}|\[ARGS\]|\[CALL_ID\]\w*|\[|\s|{named}(?=[\[<]|\Z)|function(?=<)"
        parts += rf"|(?:function|(?<=>))(?:{name})(?=\s*```)"
        self._wrapping = regex.compile(rf"(?r)(?:{parts})*")  # read backwards from a call

    def prose_end(self, text: str, start: int, last: bool) -> int:
        """Where a call begins, or may yet begin, at or after `start`."""
        while found := self._openings.search(text, start, partial=not last):
            if found.partial or not found["object"] or not (start := self._record_end(text, found)):
                return found.start()
        return len(text)

    def split(self, text: str) -> tuple[list[Call], str]:
        """The calls in a text, and all else that it says."""
        calls: list[Call] = []
        prose, position = [], 0
        for start, end, found in call_places(text, self._tools, strict=True):
            if own := [call for call in found if call.name in self._names]:
                wrapping = self._wrapping.match(text, position, start)
                prose.append(text[position : wrapping.start()])
                calls, position = calls + own, _CLOSINGS.match(text, end).end()
                if "```" in wrapping[0] and (fence := _FENCE_END.match(text, position)):
                    position = _CLOSINGS.match(text, fence.end()).end()
        return calls, "".join([*prose, text[position:]]).rstrip()

    def _record_end(self, text: str, opening: "regex.Match[str]") -> int:
        """Where the object ends, if it is complete and holds no call. Otherwise 0."""
        with suppress(ValueError, RecursionError):
            end = json.JSONDecoder().raw_decode(text, opening.start("object"))[1]
            if not self.split(text[opening.start() : end])[0]:
                return end
        return 0
