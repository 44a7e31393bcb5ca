"""Detect the language of rows that have none."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from router_core.data.sample import Sample, StudySample

logger = logging.getLogger(__name__)

UNKNOWN = "unknown"
_NO_LANGUAGE = "zxx"  # the detector's label for code, numbers and the like
_MAX_CHARACTERS = 1000
# Tuned on MASSIVE's utterances. docs/results.md has the figures.
_SURE = 0.7  # a text with this probability needs no other evidence
_SHARPENING = 2  # the detector's probabilities are too flat on short texts
_UNSEEN_SHARE = 0.0005  # the prior of a language that no row is surely written in
_ACCEPTED = 0.9
_SURE_SHARE = 0.15  # of the rows that get a language


def detect_languages(samples: Sequence[Sample]) -> list[str]:
    """The language of each row of one source, or "unknown". A row's own label wins.

    Where a row's text is not enough, the languages of the source's other rows serve as a prior.
    """
    if all(sample.language for sample in samples):
        return [sample.language or UNKNOWN for sample in samples]
    codes, probabilities = _detector().labels, cache(_probabilities)
    evidence: dict[int, np.ndarray] = {}
    counts = dict.fromkeys(codes, 0)
    for row, sample in enumerate(samples):
        if sample.language:
            code = re.split("[-_]", sample.language.lower())[0]
        else:
            own = probabilities(_text([sample.question, *sample.choices]))
            if own.max() < _SURE and sample.history:
                own = probabilities(_text([sample.question, *_earlier_questions(sample)]))
            evidence[row] = own
            code = codes[own.argmax()] if own.max() >= _SURE else UNKNOWN
        if code in counts:
            counts[code] += 1
    prior = np.array([*counts.values()]) / (sum(counts.values()) + 1) + _UNSEEN_SHARE
    decided = {row: _decide(own, prior, codes) for row, own in evidence.items()}
    # Text that the detector does not know, such as Hinglish, is taken for one language by a few chance hits.
    chance = {code for code, n in Counter(decided.values()).items() if counts.get(code, n) < _SURE_SHARE * n}
    return [
        s.language or (UNKNOWN if decided[row] in chance else decided[row]) for row, s in enumerate(samples)
    ]


def detect_language(sample: Sample) -> str:
    """From this row's text alone. `detect_languages` leaves fewer rows unknown."""
    return detect_languages([replace(sample, language=None)])[0]


def with_languages(samples: Sequence[StudySample]) -> list[StudySample]:
    if missing := sum(sample.language is None for sample in samples):
        logger.info("Detecting the language of %d rows", missing)
    sources = defaultdict(list)
    for sample in samples:
        sources[sample.source].append(sample)
    detected = {name: iter(detect_languages(rows)) for name, rows in sources.items()}
    languages = (next(detected[sample.source]) for sample in samples)
    return [
        sample if sample.language else replace(sample, language=language, language_detected=True)
        for sample, language in zip(samples, languages, strict=True)
    ]


def _earlier_questions(sample: Sample) -> list[str]:
    """The latest first. Answers are never used: one may be a call, or in another language."""
    return [str(turn["content"]) for turn in reversed(sample.history) if turn["role"] == "user"]


def _text(parts: Sequence[str]) -> str:
    text = " ".join(part[:_MAX_CHARACTERS] for part in parts)[:_MAX_CHARACTERS]
    return " ".join(re.sub(r"\d+", " ", text).split())


def _decide(probabilities: np.ndarray, prior: np.ndarray, codes: Sequence[str]) -> str:
    if probabilities.max() < _SURE:
        probabilities = prior * probabilities**_SHARPENING
        if probabilities.max() < _ACCEPTED * probabilities.sum():
            return UNKNOWN
    code = codes[int(probabilities.argmax())]
    return UNKNOWN if code == _NO_LANGUAGE else code


def _probabilities(text: str) -> np.ndarray:
    """In the order of the detector's labels."""
    ranked = dict(_detector().rank(text))
    return np.array([ranked[code] for code in _detector().labels], dtype=np.float32)


@cache
def _detector() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
