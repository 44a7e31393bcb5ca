"""Read the text of a growing reply.

Whatever may turn out to be half a character, a stop string or a thought's tag is held back.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from router_core.backbone.tokenizing import BROKEN
from router_core.inference.request import Delta, Finish

_CLOSING = {"<think>": "</think>", "[THINK]": "[/THINK]"}


@dataclass
class TextStream:
    decode: Callable[[Sequence[int]], str]
    stops: Sequence[str]
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    finish: Finish | None = None

    def add(self, delta: Delta) -> str:
        """Add new tokens, and return the new text that is safe to send."""
        self.tokens += delta.tokens
        self.finish = delta.finish
        text = self.decode(self.tokens)
        if found := [text.index(stop) for stop in self.stops if stop in text]:
            text, self.finish = text[: min(found)], "stop"
        elif not self.finish:
            text = text.rstrip(BROKEN)  # a character may span several tokens
            partial_stops = (n for stop in self.stops for n in range(1, len(stop)) if text.endswith(stop[:n]))
            text = text[: len(text) - max(partial_stops, default=0)]
        new_text = text[len(self.text) :]
        self.text += new_text
        return new_text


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
