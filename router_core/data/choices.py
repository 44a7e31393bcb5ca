"""Work out which option each answer in a multiple-choice file refers to."""

import re
from dataclasses import dataclass
from itertools import chain
from typing import Literal, get_args

from router_core.data.sample import LETTERS
from router_core.errors import InputError

Reading = Literal["text", "label", "index0", "index1"]


@dataclass(frozen=True)
class Marked:
    """A question's options by label (a letter, key or column name), and its answer as the file gives it."""

    where: str
    options: dict[str, str]
    answer: str

    def read(self, reading: Reading) -> str | None:
        """The text of the option that the answer refers to when it is interpreted as `reading`."""
        text = self._find(reading)
        return text if text and text.strip() else None

    def _find(self, reading: Reading) -> str | None:
        texts = list(self.options.values())
        if reading == "text":
            same = (text for text in texts if text.strip() == self.answer.strip())
            lettered = zip(LETTERS, texts, strict=False)
            with_letter = (
                text for letter, text in lettered if without_letter(self.answer, letter) == text.strip()
            )
            return next(chain(same, with_letter), None)
        if reading == "label":
            by_label = dict(zip(LETTERS, texts, strict=False))
            by_label |= {label.upper(): text for label, text in self.options.items()}
            return by_label.get(self.answer.strip().strip("().").upper())
        by_number = {str(number): text for number, text in enumerate(texts, int(reading == "index1"))}
        # Pandas writes 1 as 1.0 in a column with missing values.
        return by_number.get(self.answer.strip().removesuffix(".0"))


def without_letter(text: str, letter: str) -> str | None:
    """Strip the letter from a text such as "B. Paris" or "(B) Paris". None if it has no such prefix."""
    found = re.fullmatch(rf"\(?{re.escape(letter)}[.):] +(.+)", text.strip(), re.DOTALL)
    return found and found[1]


def right_options(questions: list[Marked], reading: Reading | None) -> list[str | InputError]:
    """Return each question's correct option, or an error, using the reading that fits the most questions.

    A single row cannot decide the reading: "A" may be a letter or a blood group, and "1" may be an index or a
    number.
    """
    readings = [reading] if reading else get_args(Reading)
    found = {name: [question.read(name) for question in questions] for name in readings}
    misses = min(texts.count(None) for texts in found.values())
    fitting = {name: texts for name, texts in found.items() if texts.count(None) == misses}
    for row, question in enumerate(questions):
        if len({texts[row] for texts in fitting.values()} - {None}) > 1:
            meanings = " or ".join(f"{texts[row]!r} ({name})" for name, texts in fitting.items())
            raise InputError(
                f"{question.where}: the answer {question.answer!r} may mean {meanings}. "
                f"Set `answer_as` (--answer-as) to {' or '.join(fitting)}."
            )
    best, texts = next(iter(fitting.items()))
    return [text or _no_match_error(question, best) for question, text in zip(questions, texts, strict=True)]


def _no_match_error(question: Marked, reading: Reading) -> InputError:
    return InputError(
        f"the answer {question.answer!r}, read as {reading}, names none of the options "
        f"{list(question.options.values())}. All rows must give it in one way: as text, letter or number. "
        "If these are not options, pass --column choices= or set `columns: {choices: null}`."
    )
