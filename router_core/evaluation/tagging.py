"""Assign a topic to a sample (section 5.1), by asking a model or by finding the nearest category."""

from collections.abc import Sequence

import numpy as np

from router_core.data.sample import Sample
from router_core.endpoint.requests import Request, fenced, record

_MAX_CHARACTERS = 2000  # enough text to recognise a topic


def tag_request(sample: Sample, categories: Sequence[str]) -> Request:
    lines = [
        "Choose the one category that best fits the subject of a question and its answer.",
        "Ignore their language and their format. The categories:",
        *(f"- {category}" for category in categories),
        fenced(question=sample.user_turn[:_MAX_CHARACTERS], answer=sample.answer[:_MAX_CHARACTERS]),
        'Reply in JSON, with the key "category".',
    ]
    return Request("\n".join(lines), record(category={"type": "string", "enum": [*categories]}))


def nearest_categories(questions: np.ndarray, categories: np.ndarray) -> list[int]:
    """Each question's nearest category by cosine. All vectors must come from the same sentence encoder."""
    return (
        (questions @ (categories / np.linalg.norm(categories, axis=1, keepdims=True)).T)
        .argmax(axis=1)
        .tolist()
    )
