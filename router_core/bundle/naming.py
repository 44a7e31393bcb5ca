"""Readable titles for clusters, and the names that are made from titles."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from heapq import nsmallest
from zlib import crc32

import regex

from router_core.bundle.words import Corpus, Text, alike, distinctive_words, fold
from router_core.data.calls import called_functions
from router_core.data.languages import UNKNOWN
from router_core.data.sample import StudySample
from router_core.data.units import MIN_UNITS

MAX_NAME, _SHARED_LABEL = 40, 26  # characters; a label that clusters share leaves room for a word
_ROWS_READ, _CHARACTERS_READ = 2000, 600
_WORDS_IN_NAME, _CANDIDATES = 4, 6
_NAME_PART = regex.compile(r"[\p{L}\p{N}_](?:[\p{L}\p{N}\p{M}_]|\p{Join_Control}+(?=\p{L}))*")
_called = lru_cache(65536)(called_functions)

Clusters = Mapping[str, Sequence[StudySample]]  # each expert's rows, by its id


def name_from(title: str, length: int = MAX_NAME) -> str:
    """A name that is safe in a URL, a shell or a metric's label. It is empty if the title has no letter."""
    name = ""
    for grapheme in regex.findall(r"\X", "-".join(_NAME_PART.findall(fold(title)))):
        if len(name + grapheme) > length:
            break
        name += grapheme
    return name.strip("-")


def is_name(text: str) -> bool:
    """Whether a user can choose this name. Unlike a generated one, it may have capitals and dots."""
    return len(text) <= MAX_NAME and all(map(_NAME_PART.fullmatch, regex.split("[-.]", text)))


def unique_names(titles: Iterable[str], taken: set[str]) -> list[str]:
    names: list[str] = []
    for title in titles:
        stem = name_from(title) or "expert"
        name, number = stem, 1
        while name in taken or name in names:
            number += 1
            name = f"{stem}-{number}"
        names.append(name)
    return names


def functions_of(sample: StudySample) -> list[str]:
    return _called(sample.answer) if sample.format == "call" else []


def cluster_titles(clusters: Clusters) -> dict[str, str]:
    """A cluster without rows gets no title."""
    return Contrast({expert_id: rows for expert_id, rows in clusters.items() if rows}).titles()


class Contrast:
    """What sets each cluster apart from the others. Every cluster must have rows."""

    def __init__(self, clusters: Clusters) -> None:
        self._rows = {i: nsmallest(_ROWS_READ, rows, _draw) for i, rows in clusters.items()}
        self._corpora: dict[tuple[str, bool], dict[str, Corpus]] = {}
        languages = _languages(row for rows in clusters.values() for row in rows)
        # Translated data has no clear main language, and its names should not change with a few rows.
        self._main = max(languages, key=lambda code: languages[code] * (1.25 if _is_english(code) else 1))

    def titles(self) -> dict[str, str]:
        """A leading topic or endpoint, or else words. Equal titles get what tells their clusters apart."""
        plain = {}
        for cluster in self._rows:
            label = self._label(cluster)
            words = [label] if label else _fitting(self._name_words(cluster, []), _WORDS_IN_NAME)
            plain[cluster] = words or [self._origin(cluster)]
        titles = {}
        for cluster, words in plain.items():
            if siblings := [other for other in plain if other != cluster and plain[other] == words]:
                found, language = self._name_words(cluster, siblings), self._language(cluster)
                if found:
                    words = _fitting([name_from(words[0], _SHARED_LABEL), *found], _WORDS_IN_NAME - 1)
                elif any(self._language(other) != language for other in siblings):
                    words = [name_from(words[0], _SHARED_LABEL), language]
            titles[cluster] = " ".join(words)
        return titles

    def words(self, cluster: str, count: int) -> list[str]:
        """From the questions in one language. Without other rows in it, stop words cannot be told apart."""
        return self._distinctive(cluster, [], count, from_calls=False)

    def _name_words(self, cluster: str, siblings: Sequence[str]) -> list[str]:
        rows = self._rows[cluster]
        calling = 2 * sum(bool(functions_of(row)) for row in rows) >= len(rows)
        found = self._distinctive(cluster, siblings, _CANDIDATES, from_calls=True) if calling else []
        return found or self._distinctive(cluster, siblings, _CANDIDATES, from_calls=False)

    def _distinctive(self, cluster: str, siblings: Sequence[str], count: int, from_calls: bool) -> list[str]:
        language, read = self._language(cluster), _call_text if from_calls else _opening
        if (language, from_calls) not in self._corpora:
            self._corpora[language, from_calls] = {
                i: Corpus(
                    [Text.of(read(row), row.unit) for row in rows if (row.language or UNKNOWN) == language]
                )
                for i, rows in self._rows.items()
            }
        corpora = self._corpora[language, from_calls]
        others = [corpus for other, corpus in corpora.items() if other != cluster]
        return distinctive_words(corpora[cluster], others, count, [corpora[other] for other in siblings])

    def _label(self, cluster: str) -> str | None:
        """The one or two topics that most rows have, or else their one endpoint."""
        rows = self._rows[cluster]
        topics = [*shared_counts(([row.topic] if row.topic else [], row.unit) for row in rows).items()]
        leading = {topic: count for topic, count in topics[:2] if 2 * count >= topics[0][1]}
        if sum(leading.values()) >= len(rows) * (1 / 2 if len(leading) == 1 else 2 / 3):
            return " ".join(leading)
        endpoints = shared_counts((functions_of(row), row.unit) for row in rows)
        return next((name for name, count in endpoints.items() if 3 * count >= 2 * len(rows)), None)

    def _language(self, cluster: str) -> str:
        counts = _languages(self._rows[cluster])
        ((own, most),) = counts.most_common(1)
        return self._main if 3 * counts[self._main] >= most else own

    def _origin(self, cluster: str) -> str:
        """For a cluster without a telling word: its main endpoints, or its source."""
        rows = self._rows[cluster]
        endpoints = shared_counts((functions_of(row), row.unit) for row in rows)
        ((source, _),) = Counter(sorted(row.source for row in rows)).most_common(1)
        return " ".join(_fitting(endpoints, 2)) if 2 * sum(endpoints.values()) >= len(rows) else source


def shared_counts(labelled: Iterable[tuple[Iterable[str], str]]) -> dict[str, int]:
    """From each row's labels and unit: the rows per label, most first, without the labels of few units."""
    units: dict[str, list[str]] = {}
    for labels, unit in labelled:
        for label in {*labels}:
            units.setdefault(label, []).append(unit)
    ranked = sorted(units, key=lambda label: (-len(units[label]), label))
    return {label: len(units[label]) for label in ranked if len({*units[label]}) >= MIN_UNITS}


def _draw(row: StudySample) -> int:
    """A random order that does not depend on the rows' own."""
    return crc32(row.sample_id.encode())


def _fitting(words: Iterable[str], count: int) -> list[str]:
    """The first ones that fit into a name whole, without repeats."""
    chosen: list[str] = []
    for word in words:
        is_new = not any(alike(word, fold(earlier)) for earlier in chosen)
        if not chosen or (is_new and len(" ".join([*chosen, word])) <= MAX_NAME):
            chosen.append(word)
    return chosen[:count]


def _languages(rows: Iterable[StudySample]) -> Counter[str]:
    known = shared_counts(
        ([row.language], row.unit) for row in rows if row.language and row.language != UNKNOWN
    )
    return Counter(dict(sorted(known.items())) or [UNKNOWN])


def _is_english(language: str | None) -> bool:
    return bool(regex.match(r"(?i)en(g|glish)?($|[-_])", language or ""))


def _opening(row: StudySample) -> str:
    """The start of a long question, without the word that the cut would split."""
    cut = row.question[:_CHARACTERS_READ]
    return cut if cut == row.question else regex.sub(r"\s\S{1,30}\Z", "", cut)


def _call_text(row: StudySample) -> str:
    """The words of the endpoints. Those are nearly always English, so an English question joins them."""
    names = regex.sub(r"(?<=\p{Ll})(?=\p{Lu})|[_.]", " ", ", ".join(functions_of(row)))
    return f"{names}, {_opening(row)}" if _is_english(row.language) else names
