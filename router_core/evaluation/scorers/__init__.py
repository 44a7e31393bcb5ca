"""The table of scorers. To add one, write a file in this folder and a line in `SCORERS`.

A scorer gives one answer a number, and higher is better:

    def my_scorer(sample: Sample, answer: str) -> float:

A config selects it as `scorer`, or `choose_scorers` does from the data. docs/python.md says more.
"""

from typing import NamedTuple

from router_core.data.sample import Format
from router_core.extensions import Extension, find_extension


class BuiltIn(NamedTuple):
    reference: str
    title: str
    """What the report calls its mean."""
    binary: bool
    """Whether an answer is either right or wrong. Only such scores count towards the overall accuracy."""
    only_for: Format | None = None


SCORERS = {
    "call": BuiltIn(f"{__name__}.call:call_match", "whole-call accuracy", binary=True, only_for="call"),
    "endpoint": BuiltIn(
        f"{__name__}.endpoint:endpoint_match", "endpoint accuracy", binary=True, only_for="call"
    ),
    "choice": BuiltIn(
        f"{__name__}.choice:choice_match", "multiple-choice accuracy", binary=True, only_for="mcq"
    ),
    "exact": BuiltIn(f"{__name__}.exact:exact_match", "exact match", binary=True),
    "number": BuiltIn(f"{__name__}.number:number_match", "final-number accuracy", binary=True),
    "option": BuiltIn(f"{__name__}.option:option_match", "option accuracy", binary=True),
    "json": BuiltIn(f"{__name__}.json_value:json_match", "JSON accuracy", binary=True),
    "sql": BuiltIn(f"{__name__}.sql:sql_match", "SQL accuracy", binary=True),
    "tree": BuiltIn(f"{__name__}.tree:tree_match", "parse accuracy", binary=True),
    "chrf": BuiltIn(f"{__name__}.chrf:chrf", "chrF", binary=False),
}


def find_scorer(choice: str) -> Extension:
    return find_extension("scorer", choice, {name: entry.reference for name, entry in SCORERS.items()})


def graded_scorers() -> list[str]:
    """The built-in scorers that give partial credit."""
    return [name for name, entry in SCORERS.items() if not entry.binary]
