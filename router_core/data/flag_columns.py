"""Find the columns that mark rows as good or bad, and tell them from columns that hold a class."""

from collections.abc import Sequence

from router_core.data.cells import ignore_hint
from router_core.data.column_names import named, plain_name
from router_core.data.contents import Contents
from router_core.errors import InputError

_KEEP = (
    "keep",
    "train",
    "weight",
    "desirable",
    "is desirable",
    "is correct",
    "is good",
    "thumbs up",
    "chosen",
)
_DROP = ("drop", "skip", "exclude", "do not train", "is bad", "thumbs down", "rejected", "is rejected")


def is_feedback(column: str) -> bool:
    """Whether a flag column rates the last reply, as in KTO data, and not the whole row."""
    return plain_name(column) in ("label", "ktotag", "ktolabel")


def drop_columns(found: Sequence[str], contents: Contents) -> list[str]:
    """The columns in which true marks a row as not to be learned."""
    return [*filter(contents.is_flag, named(_DROP, found))]


def keep_columns(found: Sequence[str], matched: dict[str, list[str]], contents: Contents) -> list[str]:
    """The columns in which false marks a row as not to be learned."""
    answer = matched.get("answer", [""])[0]
    columns = named(["kto tag", "kto label"], found)
    columns += filter(contents.is_flag, named(_KEEP, found))
    if "messages" in matched:  # beside a chat, a weight is not a thing's mass
        columns += [c for c in named(["weight"], found) if c not in columns and contents.is_numeric(c)]
    if plain_name(answer) == "completions":
        columns += named(["labels"], found)
    for column in [] if "choices" in matched else named(["label", "correct"], found):
        if not contents.is_flag(column) or contents.repeats_answer(column, answer):
            continue
        kto = "messages" in matched or plain_name(answer) == "completion" or plain_name(column) == "correct"
        if kto or contents.says_true_or_false(column):
            columns.append(column)
        elif contents.has_false(column):
            raise InputError(
                f"the column {column!r} may mark good and bad answers, or it may be a class. To learn only "
                f"the good ones, pass --column keep={column} or set `columns: {{keep: {column}}}`. "
                f"{ignore_hint('keep')}"
            )
    return columns
