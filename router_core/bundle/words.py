"""Find the words that set some texts apart from others, in any script and without a list of stop words."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from statistics import median_low
from typing import Self

import regex

from router_core.data.units import MIN_UNITS

_MIN_SHARE = 0.02
_MIN_LIFT = 3  # how many times as common as elsewhere a word must be
# A word, or a Chinese character, that this share of the texts has in most other clusters tells nothing.
_STOP_WORD, _STOP_CHARACTER = 0.02, 0.2
_BY_CHANCE = 0.01  # the highest probability that an evenly spread word would lean this far to one cluster
_COVERED = 0.3  # the weight of a text that already has one of the chosen words
_GLUED = 0.7  # a neighbour belongs to a word if it is beside it in this share of the texts
_MAX_GROWTH = {True: 3, False: 8}  # steps, by whether the script is Han

_HAN, _KATAKANA = r"\p{Han}", r"[\p{Katakana}ー]"
_UNSPACED = r"[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
_SPACED = rf"(?!{_HAN}|{_KATAKANA}|\p{{Hiragana}}|{_UNSPACED})[\p{{L}}\p{{N}}]"
_WORD = rf"{_SPACED}(?:{_SPACED}|\p{{M}}|\p{{Join_Control}}+(?=\p{{L}}))*"
_SYLLABLE = rf"(?:(?=\p{{L}}){_UNSPACED}\p{{M}}*ำ?)"
# Scripts without spaces give overlapping pieces, which `_complete` grows into words. Japanese writes its
# grammar in hiragana, which is left out.
_WORDS = regex.compile(rf"{_WORD}|{_KATAKANA}+")
_PIECES = regex.compile(rf"{_HAN}{{2}}|{_SYLLABLE}{{3}}")
_TELLING = regex.compile(r"(?=.*\p{L})(?:.{3,24}|\p{Hangul}{2})")
_ADDRESS = regex.compile(r"\S+(?:@|://)\S+")


def fold(text: str) -> str:
    """Lower case, in one Unicode form. `casefold` alone misspells Turkish İ and the Greek final sigma."""
    folded = unicodedata.normalize("NFC", text).replace("İ", "i").casefold()
    return unicodedata.normalize("NFC", regex.sub(r"(?<=\p{L})σ(?!\p{L})", "ς", folded))


@dataclass(frozen=True)
class Text:
    content: str
    unit: str
    """Texts of one unit, such as a chat's turns or a question's translations, count as one person's."""
    terms: frozenset[str]

    @classmethod
    def of(cls, text: str, unit: str) -> Self:
        content = _ADDRESS.sub(" ", fold(text))
        words = filter(_TELLING.fullmatch, _WORDS.findall(content))
        pieces = _PIECES.findall(content, overlapped=True)
        return cls(content, unit, frozenset([*words, *pieces, *regex.findall(_HAN, content)]))


@dataclass(frozen=True)
class Corpus:
    texts: Sequence[Text]

    @cached_property
    def counts(self) -> Counter[str]:
        """How many texts have each term."""
        return Counter(term for text in self.texts for term in text.terms)


def distinctive_words(
    own: Corpus, others: Sequence[Corpus], count: int, siblings: Sequence[Corpus] = ()
) -> list[str]:
    """Words that are common in `own`, and rare in the `others` and among those, the `siblings`.

    The first few cover the most texts. There are none if the others are too few to show the stop words.
    """
    others, texts = [other for other in others if other.texts], own.texts
    if sum(len(other.texts) for other in others) < max(MIN_UNITS, min(50, len(texts) / 4)):
        return []
    rows = defaultdict(list)
    for row, text in enumerate(texts):
        for term in text.terms:
            rows[term].append(row)
    worth = {
        term: value
        for term, found in rows.items()
        if len(term) > 1
        and (share := len(found) / len(texts)) >= _MIN_SHARE
        and len({texts[row].unit for row in found}) >= MIN_UNITS
        and _chance(term, own, others) <= _BY_CHANCE
        and (value := _worth(term, share, others, siblings))
    }

    weights, distinctive, chosen = [1.0] * len(texts), set(worth), list[str]()
    while worth and len(chosen) < count:
        best = max(worth, key=lambda t: (round(worth[t] * sum(weights[r] for r in rows[t]), 6), len(t), t))
        word = _complete(best, [texts[row] for row in rows[best]], distinctive)
        if not any(alike(word, earlier) for earlier in chosen):
            chosen.append(word)
        for row in rows[best]:
            weights[row] *= _COVERED
        worth = {term: value for term, value in worth.items() if not alike(term, word)}
    return chosen


def _chance(term: str, own: Corpus, others: Sequence[Corpus]) -> float:
    """A one-sided binomial test."""
    from scipy.special import bdtrc  # serving imports this module, and does not need SciPy

    found, texts = sum(c.counts[term] for c in (own, *others)), sum(len(c.texts) for c in (own, *others))
    return float(bdtrc(own.counts[term] - 1, found, len(own.texts) / texts))


def _worth(term: str, share: float, others: Sequence[Corpus], siblings: Sequence[Corpus]) -> float:
    """From 0 to 1. A stop word is in most clusters, and a topic's word only in those that share it."""

    def usual(term: str) -> float:
        return median_low(other.counts[term] / len(other.texts) for other in others)

    def overall(corpora: Sequence[Corpus]) -> float:
        return sum(c.counts[term] for c in corpora) / max(1, sum(len(c.texts) for c in corpora))

    elsewhere, is_han = max(overall(others), overall(siblings)), regex.match(_HAN, term)
    if share < _MIN_LIFT * elsewhere or usual(term) > _STOP_WORD:
        return 0
    if is_han and max(map(usual, term)) > _STOP_CHARACTER:
        return 0
    # In any language, the most common words are the shortest.
    length = 1 if _PIECES.match(term) else min(1, len(unicodedata.normalize("NFD", term)) / 6)
    return length * share / (share + 10 * elsewhere + 50 * usual(term))


def alike(first: str, second: str) -> bool:
    """Whether one is part of the other, or they seem to have a word in common."""
    return first in second or second in first or not _stems(first).isdisjoint(_stems(second))


@lru_cache(4096)
def _stems(text: str) -> frozenset[str]:
    return frozenset([*(word[:5] for word in _WORDS.findall(text)), *_PIECES.findall(text, overlapped=True)])


def _complete(term: str, texts: Sequence[Text], distinctive: set[str]) -> str:
    """Add what nearly always stands beside the term: "card" may become "credit card"."""
    if not _PIECES.fullmatch(term):
        whole = rf"(?<![\p{{L}}\p{{M}}]){regex.escape(term)}(?![\p{{L}}\p{{M}}])"
        pairs = (_usual(pattern, texts) for pattern in (rf"{whole} {_WORD}", rf"\b{_WORD} {whole}"))
        return next((pair for pair in pairs if pair and {*pair.split()} <= distinctive), term)
    step = _HAN if regex.match(_HAN, term) else _SYLLABLE
    for _ in range(_MAX_GROWTH[step == _HAN]):
        if not (longer := _usual(rf"{term}\p{{M}}*{step}", texts) or _usual(f"{step}{term}", texts)):
            break
        term = longer
    return term


def _usual(pattern: str, texts: Sequence[Text]) -> str | None:
    """The match that most of the texts have."""
    units = defaultdict(list)
    for text in texts:
        for match in {*regex.findall(pattern, text.content)}:
            units[match].append(text.unit)
    usual = (m for m, own in units.items() if len(own) >= _GLUED * len(texts) and len({*own}) >= MIN_UNITS)
    return min(usual, default=None)
