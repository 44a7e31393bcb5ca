"""Decode tokens as they arrive, holding back incomplete characters and possible starts of a stop string."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from router_core.backbone.tokenizing import BROKEN
from router_core.inference.request import Delta, Finish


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
