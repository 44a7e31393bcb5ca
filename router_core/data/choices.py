"""Read the options of multiple-choice questions, and work out which one each answer refers to."""

import re
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal, get_args
from unicodedata import normalize

from router_core.data.cells import as_boolean, as_text, nested
from router_core.data.sample import LETTERS
from router_core.errors import InputError

Reading = Literal["text", "label", "index0", "index1"]

# Without a space, "B:C" is a ratio and "B.C." is a word. Before a Korean particle, "(B)" cites the passage.
_LETTERED = re.compile(
    r"[(（]?(?P<letter>[A-ZＡ-Ｚ])(?:[)）、．：]|[.:] |\.(?![A-Za-z]\.))"
    r"(?!(?:[은는이가의을를와과도]|에서?는?),? )\s*(?P<text>.+)",
    re.DOTALL,
)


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
            is_boolean = len(texts) == 2 and self.answer.strip().lower() in ("true", "false")
            same_truth = (
                text for text in texts if is_boolean and as_boolean(text) is as_boolean(self.answer)
            )
            return next(chain(same, with_letter, same_truth), None)
        if reading == "label":
            by_label = dict(zip(LETTERS, texts, strict=False))
            by_label |= {label.upper(): text for label, text in self.options.items()}
            return by_label.get(self.answer.strip().strip("().（）、").upper())
        by_number = {str(number): text for number, text in enumerate(texts, int(reading == "index1"))}
        # Pandas writes 1 as 1.0 in a column with missing values.
        return by_number.get(self.answer.strip().removesuffix(".0"))


def without_letter(text: str, letter: str) -> str | None:
    """Strip the letter from a text such as "B. Paris" or "(B)Paris". None if it has no such prefix."""
    found = _LETTERED.fullmatch(text.strip())
    return found["text"] if found and normalize("NFKC", found["letter"]) == letter else None


def read_options(columns: dict[str, Any]) -> dict[str, str]:
    """A row's options by label, from one column or from one column per option."""
    found: Any = columns
    if len(columns) == 1:
        found = _by_label(nested("choices", next(iter(columns.values())), list, dict))
    if len(found) > len(LETTERS):
        raise InputError(f"{len(found)} choices are more than the {len(LETTERS)} letters that name them.")
    labelled = found if isinstance(found, dict) else dict(zip(LETTERS, found, strict=False))
    if any(isinstance(option, list | dict) for option in labelled.values()):
        raise InputError("each choice must be text.")
    options = {str(label): as_text(option) for label, option in labelled.items()}
    # Drop only trailing empty options: dropping an earlier one would shift the letters and numbers.
    while options and not options[next(reversed(options))].strip():
        options.popitem()
    # If every option starts with its own letter, strip it, or the prompt would show the letter twice.
    lettered = [without_letter(text, letter) for letter, text in zip(LETTERS, options.values(), strict=False)]
    return options if None in lettered else dict(zip(options, map(str, lettered), strict=True))


def _by_label(choices: Any) -> Any:
    """Parse options that come with labels, as in ARC: two parallel lists, or one object per option."""
    match choices:
        case {"label": list(labels), "text": list(texts)} if len(labels) == len(texts):
            return dict(zip(map(str, labels), texts, strict=True))
        case [{"label": _, "text": _}, *_] if all(isinstance(option, dict) for option in choices):
            return {str(option.get("label")): option.get("text") for option in choices}
    return choices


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
