"""Tell what a column holds from its values, for names that have more than one meaning."""

import re
from collections import defaultdict
from typing import Any

from router_core.data.cells import as_boolean, is_blank, structure
from router_core.data.chats import read_turn
from router_core.data.transcripts import is_segments, transcript
from router_core.data.turns import is_chat
from router_core.errors import InputError

_NUMBER = re.compile(r"\d+(\.\d+)?")
_CLASS_NAMES = {"yes": True, "true": True, "positive": True, "no": False, "false": False, "negative": False}


class Contents:
    """The rows of one table."""

    def __init__(self, rows: list[dict[str, Any]]) -> None:
        self.rows = rows
        self._filled: dict[str, list[Any]] = {}

    def filled(self, column: str) -> list[Any]:
        if column not in self._filled:
            self._filled[column] = [row[column] for row in self.rows if not is_blank(row.get(column))]
        return self._filled[column]

    def is_empty(self, column: str) -> bool:
        return bool(self.rows) and not self.filled(column)

    def has_blanks(self, column: str) -> bool:
        return len(self.filled(column)) < len(self.rows)

    def is_prose(self, column: str) -> bool:
        """Whether the column has more than names and numbers: several words, a sum, or another script."""
        texts = (value.strip() for value in self.filled(column) if isinstance(value, str))
        return any(" " in text or "=" in text or not text.isascii() for text in texts)

    def is_chat(self, column: str) -> bool:
        values = map(structure, self.filled(column))
        return any(is_chat(value) or is_segments(value) or transcript(value) for value in values)

    def is_whole_chat(self, column: str) -> bool:
        """Whether the column has users' turns too, and not only replies."""
        return any("user" in map(_role, _turns(value)) for value in self.filled(column))

    def lacks_reply(self, column: str) -> bool:
        """Whether some chat in the column does not end with the assistant's turn."""
        return any(_role(turn) != "assistant" for value in self.filled(column) for turn in _turns(value)[-1:])

    def is_flag(self, column: str) -> bool:
        values = self.filled(column)
        all_marks = all(as_boolean(value) is not None for value in values)
        return bool(values) and (all_marks or self.says_true_or_false(column))

    def is_numeric(self, column: str) -> bool:
        return all(_NUMBER.fullmatch(str(value).strip()) for value in self.filled(column))

    def says_true_or_false(self, column: str) -> bool:
        """Whether most values are these two words. Unlike 0 and 1, they are seldom the names of classes."""
        words = [str(value).strip().lower() in ("true", "false") for value in self.filled(column)]
        return 2 * sum(words) > len(words)

    def has_false(self, column: str) -> bool:
        return any(as_boolean(value) is False for value in self.filled(column))

    def repeats_answer(self, column: str, answer: str) -> bool:
        """Whether a two-valued column says what the answer says, as for yes-or-no questions."""
        marks = defaultdict(list)
        for row in self.rows:
            if (mark := as_boolean(row.get(column))) is not None and not is_blank(row.get(answer)):
                marks[str(row[answer]).strip().lower()].append(mark)
        if len(marks) < 2 or any(len(set(own)) > 1 for own in marks.values()):
            return False
        class_names = all(text.isalpha() and len(own) > 1 for text, own in marks.items())
        if len(marks) == 2 and class_names and not self.says_true_or_false(column):
            return len({own[0] for own in marks.values()}) == 2
        openings = ((re.split(r"[.,!:]", text)[0], own[0]) for text, own in marks.items())
        return all(_CLASS_NAMES.get(word, as_boolean(word)) is mark for word, mark in openings)


def _turns(value: Any) -> list[Any]:
    found = structure(value)
    return found if isinstance(found, list) else transcript(found)


def _role(turn: Any) -> str | None:
    try:
        return read_turn({"role": turn.get("role") or turn.get("from"), "content": ""})["role"]
    except (AttributeError, InputError):
        return None
