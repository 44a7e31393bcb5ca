"""Rows and replies that are skipped or truncated. All of them are reported to the user."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

logger = logging.getLogger(__name__)

_PLACES_SHOWN, _KINDS_SHOWN = 10, 20
_REPLY = " reply "


@dataclass(frozen=True)
class Omission:
    file: str
    place: str
    kind: Literal["skipped", "truncated"]
    reason: str


def reply_place(row: str, number: int) -> str:
    """The place of one of the assistant's turns in a chat, such as "line 3 reply 2"."""
    return f"{row}{_REPLY}{number}"


def announce(omissions: Iterable[Omission]) -> None:
    """Log one warning per file and reason."""
    groups = defaultdict(list)
    for omission in omissions:
        groups[omission.file, omission.kind, omission.reason].append(omission.place)
    for (file, kind, reason), places in list(groups.items())[:_KINDS_SHOWN]:
        shown = ", ".join(places[:_PLACES_SHOWN]) + (", ..." if len(places) > _PLACES_SHOWN else "")
        one, several = ("reply", "replies") if _REPLY in places[0] else ("row", "rows")
        logger.warning(
            "%s: %d %s %s (%s): %s", file, len(places), several if places[1:] else one, kind, shown, reason
        )
    if rest := sum(map(len, list(groups.values())[_KINDS_SHOWN:])):
        logger.warning("%d more rows were skipped or truncated, in other files or for other reasons.", rest)
