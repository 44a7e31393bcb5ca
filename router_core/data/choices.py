"""Which option a multiple-choice file means by its answers."""

import re
from dataclasses import dataclass
from typing import Literal, get_args

from router_core.data.sample import LETTERS
from router_core.errors import InputError

Reading = Literal["text", "label", "index0", "index1"]


@dataclass(frozen=True)
class Marked:
    """A question's options by label (a letter, a key or a column's name), and the answer as written."""

    where: str
    options: dict[str, str]
    answer: str

    def read(self, reading: Reading) -> str | None:
        """The text of the option that the answer names under this reading."""
        texts = list(self.options.values())
        if reading == "text":
            return next((text for text in texts if text.strip() == self.answer.strip()), None)
        if reading == "label":
            by_label = dict(zip(LETTERS, texts, strict=False))
            by_label |= {label.upper(): text for label, text in self.options.items()}
            if spelled := re.fullmatch(r"\(?(\w)[.):] (.+)", self.answer.strip(), re.DOTALL):  # "B. Paris"
                named = by_label.get(spelled[1].upper())
                return named if named and named.strip() == spelled[2].strip() else None
            return by_label.get(self.answer.strip().strip("().").upper())
        by_number = {str(number): text for number, text in enumerate(texts, int(reading == "index1"))}
        return by_number.get(self.answer.strip().removesuffix(".0"))  # as pandas writes a column with gaps


def right_options(questions: list[Marked], reading: Reading | None) -> list[str]:
    """The right option of each question, under the one reading that fits them all.

    A single row cannot settle it: "A" is a letter or a blood group, and "1" is an index or a number.
    """
    readings = [reading] if reading else get_args(Reading)
    found = {name: [question.read(name) for question in questions] for name in readings}
    fitting = {
        name: [t for t in texts if t is not None] for name, texts in found.items() if None not in texts
    }
    if not fitting:
        best = min(found, key=lambda name: found[name].count(None))
        odd = questions[found[best].index(None)]
        raise InputError(
            f"{odd.where}: the answer {odd.answer!r}, read as {best}, names none of the options "
            f"{list(odd.options.values())}. All rows must give it in one way: as text, letter or number. "
            "If these are no options, pass --column choices= or set `columns: {choices: null}`."
        )
    for row, question in enumerate(questions):
        if len({texts[row] for texts in fitting.values()}) > 1:
            meanings = " or ".join(f"{texts[row]!r} ({name})" for name, texts in fitting.items())
            raise InputError(
                f"{question.where}: the answer {question.answer!r} may mean {meanings}. "
                f"Set `answer_as` (--answer-as) to {' or '.join(fitting)}."
            )
    return next(iter(fitting.values()))
