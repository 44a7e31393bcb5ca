"""Find the columns that mark rows as good or bad, and tell them from columns that hold a class."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from router_core.data.cells import as_boolean, as_number, folded_name, ignore_hint, named
from router_core.data.contents import Contents
from router_core.data.flags import WEIGHTS, as_mark, is_weight
from router_core.errors import InputError

_KEEP = ("keep", "train", "desirable", "is desirable", "is correct", "is good", "thumbs up", "chosen")
_DROP = ("drop", "skip", "exclude", "do not train", "is bad", "thumbs down", "rejected", "is rejected")
_KTO = ("kto tag", "kto label")
_MAYBE_CLASSES = ("label", "correct")
_MAX_WEIGHT = 10  # a larger one is more likely a thing's mass
_MAX_CLASSES = 20
_CLASS_NAME = re.compile(r"(not |non-)?[^\W\d]+\.?")
_POLES = {"positive": True, "negative": False}


def is_feedback(column: str) -> bool:
    """Whether a flag column rates the last reply, as in KTO data, and not the whole row."""
    return folded_name(column) in ("label", "ktotag", "ktolabel")


def drop_columns(found: Sequence[str], contents: Contents) -> list[str]:
    """The columns in which true marks a row as not to be learned."""
    return [column for column in named(_DROP, found) if _is_flag(column, "drop", contents)]


def keep_columns(found: Sequence[str], matched: dict[str, list[str]], contents: Contents) -> list[str]:
    """The columns in which false marks a row as not to be learned."""
    columns = named(_KTO, found)
    for column in named([*_KEEP, *WEIGHTS], found):
        is_mass = is_weight(column) and "messages" not in matched and _is_heavy(column, contents)
        if _is_flag(column, "keep", contents) and not is_mass:
            columns.append(column)
    if _answer_name(matched) == "completions":
        columns += named(["labels"], found)
    return columns + [c for c in named(_MAYBE_CLASSES, found) if _rates_replies(c, matched, contents)]


def possible_flags(
    unused: Sequence[str], matched: dict[str, list[str]], contents: Contents
) -> dict[str, str]:
    """The unused columns that would skip rows if they were read as flags, each with its field."""
    fields = dict.fromkeys(named([*_KEEP, *WEIGHTS], unused), "keep")
    fields |= dict.fromkeys(named(_DROP, unused), "drop")
    for column in named(_MAYBE_CLASSES, unused):
        is_option = "choices" in matched and None in _marks(column, "keep", contents)
        if contents.is_flag(column) and not is_option and not _is_class(column, matched, contents):
            fields[column] = "keep"
    return {c: field for c, field in fields.items() if (field == "drop") in _marks(c, field, contents)}


def _marks(column: str, field: str, contents: Contents) -> list[bool | None]:
    return [as_mark(column, field, value) for value in contents.known(column)]


def _is_flag(column: str, field: str, contents: Contents) -> bool:
    """Odd values do not switch off a flag that marks a row as bad. They make their own rows malformed."""
    marks = _marks(column, field, contents)
    odd = marks.count(None)
    if contents.says_true_or_false(column) or (marks and not odd):
        return True
    return (field == "drop") in marks and 2 * odd <= len(marks)


def _is_heavy(column: str, contents: Contents) -> bool:
    numbers = [*filter(None, map(as_number, contents.known(column)))]
    return 2 * sum(number > _MAX_WEIGHT for number in numbers) > len(numbers)


def _answer_name(matched: dict[str, list[str]]) -> str:
    return folded_name(matched.get("answer", [""])[0])


def _is_kto(matched: dict[str, list[str]]) -> bool:
    return "messages" in matched or _answer_name(matched) == "completion"


def _rates_replies(column: str, matched: dict[str, list[str]], contents: Contents) -> bool:
    """Whether `label` or `correct` is a flag. If it may as well be a class, the user has to say."""
    marks, in_words = _marks(column, "keep", contents), contents.says_true_or_false(column)
    more_classes = marks.count(None) > max(len(marks) // 10, len(marks) > 3)
    is_option = "choices" in matched and (not in_words or contents.names_options(column, matched["choices"]))
    if not marks or is_option or (more_classes and not in_words) or _is_class(column, matched, contents):
        return False
    expected = _is_kto(matched) or folded_name(column) == "correct"
    if False not in marks:
        return in_words or (expected and None not in marks)
    three_way = {0, -1} <= set(map(as_number, contents.known(column)))
    if expected and not three_way and not _follows_reply(column, matched, contents):
        return True
    raise InputError(
        f"the column {column!r} may mark good and bad answers, or it may be a class. To learn only "
        f"the good ones, pass --column keep={column} or set `columns: {{keep: {column}}}`. "
        f"{ignore_hint('keep')}"
    )


def _marked(column: str, matched: dict[str, list[str]], contents: Contents) -> list[tuple[str, str, bool]]:
    """The prompt, the last reply and the mark of each row that has a mark."""
    return [
        (prompt, reply.strip().lower(), mark)
        for row, (prompt, reply) in zip(contents.rows, contents.exchanges(matched), strict=True)
        if reply.strip() and (mark := as_boolean(row.get(column))) is not None
    ]


def _is_class(column: str, matched: dict[str, list[str]], contents: Contents) -> bool:
    """Whether the column says what the reply says: yes or no, or the name of one of two classes."""
    counts = Counter((reply, mark) for _, reply, mark in _marked(column, matched, contents))
    if len({mark for _, mark in counts}) < 2 or len({reply for reply, _ in counts}) < len(counts):
        return False
    names = len(counts) == 2 and all(
        _CLASS_NAME.fullmatch(reply) and n > 1 for (reply, _), n in counts.items()
    )
    if names and not (_is_kto(matched) and contents.says_true_or_false(column)):
        return True
    openings = ((re.split(r"[.,!:]", reply)[0], mark) for reply, mark in counts)
    return all(_POLES.get(word, as_boolean(word)) is mark for word, mark in openings)


def _follows_reply(column: str, matched: dict[str, list[str]], contents: Contents) -> bool:
    """Whether a few replies recur, nearly always with the same mark, and no prompt has both marks."""
    rows = _marked(column, matched, contents)
    by_prompt: dict[str, set[bool]] = defaultdict(set)
    by_reply: dict[str, Counter[bool]] = defaultdict(Counter)
    for prompt, reply, mark in rows:
        by_prompt[prompt].add(mark)
        by_reply[reply][mark] += 1
    if any(len(own) > 1 for own in by_prompt.values()) or len(by_reply) > min(_MAX_CLASSES, len(rows) / 2):
        return False
    usual = [own.most_common(1)[0] for own in by_reply.values()]
    return len({mark for mark, _ in usual}) == 2 and sum(count for _, count in usual) >= 0.9 * len(rows)
