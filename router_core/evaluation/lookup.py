"""The baseline without a model: repeat the answer of the most similar training question, or the question."""

from collections.abc import Callable, Sequence

import numpy as np
import sklearn
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import pairwise_distances_argmin

from router_core.data.sample import Sample
from router_core.pooling.ngrams import text_ends

MAX_ROWS, _MAX_VALIDATION_ROWS = 20_000, 1000  # each question is compared with each training row


def lookup_answers(rows: Sequence[Sample], score: Callable[[Sample, str], float]) -> list[str]:
    """An answer for each test row. The rows are of one source and one format, in random order.

    The question itself is the answer if that scores higher on the validation rows, as in a task of rewriting.
    """
    train, validation, test = (
        [row for row in rows if row.split == split] for split in ("train", "validation", "test")
    )
    validation = validation[:_MAX_VALIDATION_ROWS]
    if train and test:
        found = _nearest_replies(train[:MAX_ROWS], [*validation, *test])
        copied = sum(score(row, row.question) for row in validation)
        if sum(map(score, validation, found)) >= copied:
            return found[len(validation) :]
    return [row.question for row in test]


def _nearest_replies(train: Sequence[Sample], asked: Sequence[Sample]) -> list[str]:
    """By the cosine of TF-IDF vectors of characters, which need no language's rules for words."""
    features = TfidfVectorizer(analyzer="char", ngram_range=(1, 4), sublinear_tf=True, dtype=np.float32)
    known = features.fit_transform(map(_text, train))
    with sklearn.config_context(working_memory=128):
        nearest = pairwise_distances_argmin(features.transform(map(_text, asked)), known, metric="cosine")
    return [train[index].reply for index in nearest]


def _text(row: Sample) -> str:
    return text_ends(" ".join(["", row.user_turn, *(turn["content"] for turn in row.tool_turns), ""]))
