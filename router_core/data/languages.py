"""Detect the language of rows that have none."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from router_core.data.sample import Sample, StudySample

logger = logging.getLogger(__name__)


def detect_language(sample: Sample) -> str:
    """Use the question and its options only: the answer may be a call, or in another language."""
    from py3langid import classify

    return classify(" ".join([sample.question, *sample.choices]))[0]


def with_languages(samples: Sequence[StudySample]) -> list[StudySample]:
    if missing := sum(sample.language is None for sample in samples):
        logger.info("Detecting the language of %d rows", missing)
    return [
        s if s.language else replace(s, language=detect_language(s), language_detected=True) for s in samples
    ]
