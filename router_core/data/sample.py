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

    @property
    def user_turn(self) -> str:
        """What the model is asked: the question, then any options by letter."""
        options = (f"{letter}. {choice}" for letter, choice in zip(LETTERS, self.choices, strict=False))
        return "\n".join([self.question, *options])

    @property
    def reply(self) -> str:
        """What an expert learns to say."""
        if self.format == "mcq":
            return f"{LETTERS[self.choices.index(self.answer)]}. {self.answer}"
        return self.answer


@dataclass(frozen=True, kw_only=True)
class StudySample(Sample):
    """A sample with its place in a study."""

    sample_id: str
    source: str
    split: Split
    unit: str
    """Shared by the rows that a group or a repeated question ties together."""
    language_detected: bool = False
