"""Collect the generated rows that are kept, and count the rejected ones."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from router_core.data.units import folded_text
from router_core.endpoint.requests import Outcome, Request

Ask = Callable[[Sequence[Request]], list[Outcome]]


@dataclass
class GeneratedRows:
    model: str
    rows: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The rows, keyed by their normalised question."""
    rejects: Counter[str] = field(default_factory=Counter)

    def accepts(self, outcome: Outcome) -> bool:
        if outcome.failure:
            self.rejects[outcome.failure] += 1
        return not outcome.failure

    def add(self, question: str, answer: str, metadata: dict[str, str], **fields: str) -> None:
        if not (question.strip() and answer.strip()):
            self.rejects["empty"] += 1
        elif folded_text(question) in self.rows:
            self.rejects["duplicate"] += 1
        else:
            self.rows[folded_text(question)] = {
                "question": question.strip(),
                "answer": answer.strip(),
                **fields,
                "metadata": {**metadata, "written_by": self.model},
            }
