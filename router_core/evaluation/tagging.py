"""A topic for a sample (section 5.1): by asking a model, or by the nearest category."""

from collections.abc import Sequence

import numpy as np

from router_core.data.sample import Sample
from router_core.endpoint.requests import Request, fenced, record

_ENOUGH = 2000  # characters to tell a topic by


def tag_request(sample: Sample, categories: Sequence[str]) -> Request:
    lines = [
        "Choose the one category that best fits the subject of a question and its answer.",
        "Ignore their language and their format. The categories:",
        *(f"- {category}" for category in categories),
        fenced(question=sample.user_turn[:_ENOUGH], answer=sample.answer[:_ENOUGH]),
        'Reply in JSON, with the key "category".',
    ]
    return Request("\n".join(lines), record(category={"type": "string", "enum": [*categories]}))


def nearest_categories(questions: np.ndarray, categories: np.ndarray) -> list[int]:
    """By cosine, between vectors of one sentence encoder."""
    return (
        (questions @ (categories / np.linalg.norm(categories, axis=1, keepdims=True)).T)
        .argmax(axis=1)
        .tolist()
    )
