"""The record that every stage works on."""

from dataclasses import dataclass, field
from string import ascii_uppercase
from typing import Any, Literal, get_args

Format = Literal["qa", "mcq", "call"]
Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)
LETTERS = ascii_uppercase


@dataclass(frozen=True)
class Sample:
    """One question and its gold answer. For multiple choice, `answer` is the right option's text."""

    question: str
    answer: str
    format: Format = "qa"
    id: str | None = None
    choices: list[str] = field(default_factory=list)
    history: list[dict[str, Any]] = field(default_factory=list)
    tools: list[dict[str, Any]] = field(default_factory=list)
    language: str | None = None
    topic: str | None = None
    group: str | None = None
    split: Split | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    tool_turns: list[dict[str, Any]] = field(default_factory=list)
    """The turns between the question and the answer: the assistant's calls, and their results."""
    message: dict[str, Any] = field(default_factory=dict)
    """The assistant's whole turn, if it is more than `answer`: it has `tool_calls` or `reasoning_content`."""

    @property
    def user_turn(self) -> str:
        """The user message that the model sees: the question, then any options with their letters."""
        options = (f"{letter}. {choice}" for letter, choice in zip(LETTERS, self.choices, strict=False))
        return "\n".join([self.question, *options])

    @property
    def reply(self) -> str:
        """The reply that an expert is trained to give."""
        if self.format == "mcq":
            return f"{LETTERS[self.choices.index(self.answer)]}. {self.answer}"
        return self.answer

    @property
    def turns(self) -> list[dict[str, Any]]:
        """The whole chat, which ends with the reply."""
        reply = self.message or {"role": "assistant", "content": self.reply}
        if self.format == "mcq":
            reply = reply | {"content": self.reply}
        return [*self.history, {"role": "user", "content": self.user_turn}, *self.tool_turns, reply]


@dataclass(frozen=True, kw_only=True)
class StudySample(Sample):
    """A sample with the id, source and split that a study gave it."""

    sample_id: str
    source: str
    split: Split
    unit: str
    """Rows linked by a group or by a repeated question share a unit, and always share a split."""
    language_detected: bool = False
