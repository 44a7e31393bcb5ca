"""Tokens to text as they come, without half characters and without any part of a stop string."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from router_core.inference.request import Delta, Finish


@dataclass
class TextStream:
    decode: Callable[[Sequence[int]], str]
    stops: Sequence[str]
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    finish: Finish | None = None

    def add(self, delta: Delta) -> str:
        """The text that is now safe to send."""
        self.tokens += delta.tokens
        self.finish = delta.finish
        text = self.decode(self.tokens)
        if found := [text.index(stop) for stop in self.stops if stop in text]:
            text, self.finish = text[: min(found)], "stop"
        elif not self.finish:
            text = text.rstrip("\ufffd")  # a character may span several tokens
            begun = (n for stop in self.stops for n in range(1, len(stop)) if text.endswith(stop[:n]))
            text = text[: len(text) - max(begun, default=0)]
        fresh = text[len(self.text) :]
        self.text += fresh
        return fresh
