"""Take the thinking off a growing reply. Text that may turn out to be a tag is held back."""

from collections.abc import Callable

_CLOSING = {"<think>": "</think>", "[THINK]": "[/THINK]"}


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
