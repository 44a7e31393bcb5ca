"""Which of a file's columns fills which field of a sample."""

from collections.abc import Mapping, Sequence
from dataclasses import fields

from router_core.data.sample import Sample
from router_core.errors import InputError

FIELDS = tuple(field.name for field in fields(Sample))
JOINABLE = ("question", "choices")


def match_columns(found: Sequence[str], mapping: Mapping[str, list[str] | None]) -> dict[str, list[str]]:
    """The columns of each field: those of `mapping`, else the one that bears the field's name."""

    def find(name: str) -> str | None:
        alike = [column for column in found if column.strip().casefold() == name.strip().casefold()]
        if len(alike) > 1:
            raise InputError(f"the columns {alike} differ only in case or spaces. Keep one of them.")
        return alike[0] if alike else None

    matched: dict[str, list[str]] = {}
    for field in FIELDS:
        wanted = mapping.get(field, [field]) or []
        for name in wanted:
            if (column := find(name)) is not None:
                matched.setdefault(field, []).append(column)
            elif field in mapping or field in ("question", "answer"):
                raise InputError(
                    f"no column {name!r}; the file has {list(found)}. Name the column that holds the "
                    f"{field} with `columns: {{{field}: NAME}}` (for inspect, --column {field}=NAME)."
                )
    return matched
