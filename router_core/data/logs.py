"""What the rows of our own request log mean for training."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from router_core.data.rows import Row
from router_core.data.sample import Sample

HANDED_OVER = ("far", "unsure")


class Standing(IntEnum):
    """Of two answers to one prompt, the higher counts."""

    HANDED_OVER = 0
    APPROVED = 1
    GIVEN = 2  # any row of a data file, or one that a user has edited in the log
    CORRECTED = 3


def superseded(rows: Sequence[Row]) -> set[str]:
    """The places of the lines whose reply has feedback on a later line."""
    seen, places = set(), set()
    for row in reversed(rows):
        if about := _logged(row.values.get("metadata")):
            if (reply := f"{row.values.get('id')} {about.get('choice', 0)}") in seen:
                places.add(row.place)
            elif about.get("feedback"):
                seen.add(reply)
    return places


def standing(sample: Sample) -> Standing:
    about = _logged(sample.metadata)
    if feedback := about.get("feedback"):
        return Standing.CORRECTED if feedback == "correction" else Standing.APPROVED
    return Standing.HANDED_OVER if about.get("handover") in HANDED_OVER else Standing.GIVEN


def logged_time(sample: Sample) -> str:
    """Empty unless the server has decided that it is learned. The names of rotated logs have no order."""
    return "" if standing(sample) == Standing.GIVEN else str(_logged(sample.metadata).get("time"))


def _logged(metadata: Any) -> dict[str, Any]:
    return metadata if isinstance(metadata, dict) and "system_fingerprint" in metadata else {}
