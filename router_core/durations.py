"""Lengths of time, as people type and read them."""

import re

from router_core.errors import InputError

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"(\d+(?:\.\d+)?)\s*(d(?:ays?)?|h(?:ours?)?|m(?:in(?:utes?)?)?|s(?:ec(?:onds?)?)?)\s*"


def parse_duration(text: str) -> float:
    """The seconds in a text such as 90s, 30m or 1h30m."""
    typed = text.strip().lower()
    parts = re.findall(_PART, typed) if re.fullmatch(f"(?:{_PART})+", typed) else []
    if not (seconds := sum(float(number) * _UNITS[unit[0]] for number, unit in parts)):
        raise InputError(
            f"--time takes a length above 0 with its unit, such as 90s, 30m or 1h30m, not {text!r}."
        )
    return seconds


def duration_in_words(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 120 * 60 else f"{seconds / 3600:.1f} h"
