"""Score JSON by its value."""

import json
from typing import Any

from router_core.data.sample import Sample
from router_core.evaluation.replies import code_of, unfenced
from router_core.evaluation.scorers.exact import exact_match


def json_match(sample: Sample, answer: str) -> float:
    """1 if the values agree. A gold answer that is no JSON object or array must be matched exactly."""
    if (wanted := _read(unfenced(sample.answer))) is None:
        return exact_match(sample, answer)
    return float(any(same_json(wanted, _read(text)) for text in (unfenced(answer), code_of(answer))))


def is_json(sample: Sample) -> bool:
    return _read(unfenced(sample.answer)) is not None


def same_json(wanted: Any, given: Any) -> bool:
    """The order of keys does not count. 2 equals 2.0, but not "2", and 1 is not true."""
    pairs = [(wanted, given)]
    while pairs:
        wanted, given = pairs.pop()
        if isinstance(wanted, dict) and isinstance(given, dict) and wanted.keys() == given.keys():
            pairs += [(wanted[key], given[key]) for key in wanted]
        elif isinstance(wanted, list) and isinstance(given, list) and len(wanted) == len(given):
            pairs += zip(wanted, given, strict=True)
        elif wanted != given or isinstance(wanted, bool) != isinstance(given, bool):
            return False
    return True


def _read(text: str) -> Any:
    try:
        # As bytes, NaN equals itself and no JSON value.
        return json.loads(text, parse_constant=str.encode) if text.startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        return None
