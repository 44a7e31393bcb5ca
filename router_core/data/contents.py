"""Tell what a column holds from its values, for names that have more than one meaning."""

import re
from typing import Any

from router_core.data.cells import as_boolean, is_blank, is_missing, structure
from router_core.data.transcripts import is_segments, transcript
from router_core.data.turns import Entry, is_chat, read_turns
from router_core.errors import InputError

# A sum, the end of a sentence, or more words than the name of a category has.
_THOUGHT = re.compile(r"=|[.!?](\s|$)|[。！？，\n]|<think>|(?:^| )(?:[^ |,;]+ ){7}|[^\x00-\x7f]{20}")
_MAX_CATEGORY = 40  # characters


class Contents:
    """The rows of one table."""

    def __init__(self, rows: list[dict[str, Any]]) -> None:
        self.rows = rows
        self._filled: dict[str, list[Any]] = {}
        self._chats: dict[str, list[list[Entry]]] = {}

    def filled(self, column: str) -> list[Any]:
        if column not in self._filled:
            self._filled[column] = [row[column] for row in self.rows if not is_blank(row.get(column))]
        return self._filled[column]

    def known(self, column: str) -> list[Any]:
        return [value for value in self.filled(column) if not is_missing(value)]

    def chats(self, column: str) -> list[list[Entry]]:
        """Each row's turns in a column."""
        if column not in self._chats:
            self._chats[column] = [_entries(row.get(column)) for row in self.rows]
        return self._chats[column]

    def is_empty(self, column: str) -> bool:
        return bool(self.rows) and not self.filled(column)

    def has_blanks(self, column: str) -> bool:
        return len(self.filled(column)) < len(self.rows)

    def is_prose(self, column: str) -> bool:
        """Whether the column has more than names and numbers: several words, a sum, or another script."""
        texts = (value.strip() for value in self.filled(column) if isinstance(value, str))
        return any(" " in text or "=" in text or not text.isascii() for text in texts)

    def is_thinking(self, column: str) -> bool:
        """Whether the column holds sentences or sums, and not categories such as "multi-hop reasoning"."""
        texts = [value.strip() for value in self.known(column) if isinstance(value, str)]
        distinct = set(texts)
        recurring = 4 * len(distinct) <= len(texts) and all(len(text) < _MAX_CATEGORY for text in distinct)
        return not recurring and 2 * sum(bool(_THOUGHT.search(text)) for text in distinct) > len(distinct)

    def is_chat(self, column: str) -> bool:
        values = map(structure, self.filled(column))
        return any(is_chat(value) or is_segments(value) or transcript(value) for value in values)

    def is_whole_chat(self, column: str) -> bool:
        """Whether the column has users' turns too, and not only replies."""
        return self.is_chat(column) and any(e.role == "user" for chat in self.chats(column) for e in chat)

    def reply_counts(self, chats: str, column: str) -> tuple[int, int]:
        """Count the column's values beside chats that lack a reply, and beside those with another reply."""
        lacking = other = 0
        for row, chat, own in zip(self.rows, self.chats(chats), self.chats(column), strict=True):
            if chat and not is_blank(row.get(column)):
                last, text = chat[-1], own[-1].turn["content"] if own else str(row[column])
                lacking += last.role != "assistant"
                other += last.role == "assistant" and last.turn["content"].strip() != text.strip()
        return lacking, other

    def is_flag(self, column: str) -> bool:
        """Whether most values are spellings of true and false."""
        marks = [as_boolean(value) for value in self.known(column)]
        return 2 * marks.count(None) < len(marks)

    def says_true_or_false(self, column: str) -> bool:
        """Whether most values are these two words. Unlike 0 and 1, they are seldom the names of classes."""
        words = [str(value).strip().lower() in ("true", "false") for value in self.known(column)]
        return 2 * sum(words) > len(words)

    def names_options(self, column: str, choices: list[str]) -> bool:
        """Whether most values of a column are the text of one of their row's options."""
        found = [
            any(str(row[column]).strip().lower() in str(row.get(name)).lower() for name in choices)
            for row in self.rows
            if not is_blank(row.get(column))
        ]
        return 2 * sum(found) > len(found)

    def prompts(self, matched: dict[str, list[str]]) -> list[list[Any]]:
        """Each row's cells that hold its question or its chat."""
        columns = matched.get("question", []) + matched.get("messages", [])
        return [[row.get(column) for column in columns] for row in self.rows]

    def exchanges(self, matched: dict[str, list[str]]) -> list[tuple[str, str]]:
        """Each row's prompt and last reply, as texts to compare."""
        columns = [
            column for field in ("question", "messages", "answer") for column in matched.get(field, ())
        ]
        found = []
        for index, row in enumerate(self.rows):
            texts = []
            for column in columns:
                turns = [entry.turn["content"] for entry in self.chats(column)[index]]
                texts += turns or ([] if is_blank(row.get(column)) else [str(row[column])])
            found.append(("\n".join(texts[:-1]), "".join(texts[-1:])))
        return found


def _entries(value: Any) -> list[Entry]:
    """Empty if the value is no chat. A malformed one is reported when its row is read."""
    try:
        found = structure(value)
        return read_turns("", found if isinstance(found, list | dict) else transcript(found))
    except InputError:
        return []
