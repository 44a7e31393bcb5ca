"""Find the rows that must share a split. Such a set of rows is a unit."""

import hashlib
import json
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Literal, NamedTuple

from router_core.data.sample import Sample

SplitRule = Literal["conversations", "questions"]

# A group or a text that links rows. A unit is named after its smallest link. Groups sort before texts, and
# in natural order ("g9" before "g10"), so in a growing file the oldest group comes first.
_Link = tuple[bool, int, str]

# An opening that is shorter, or that starts more conversations, is a stock phrase and links nothing.
_MIN_OPENING_BYTES, _MAX_CONVERSATIONS = 16, 8


class _Opening(NamedTuple):
    """A chat up to one of its user turns."""

    digest: str
    size: int


def short_hash(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def plain_form(question: str) -> str:
    """Normalise case, whitespace and Unicode form, so that repeats of a question compare equal."""
    return " ".join(unicodedata.normalize("NFKC", question).casefold().split())


def units_of(samples: Sequence[Sample], rule: SplitRule = "conversations") -> list[str]:
    """Each row's unit: an id shared by all rows that are linked, directly or through other rows."""
    parents: dict[_Link, _Link] = {}

    def root(link: _Link) -> _Link:
        while (parent := parents.get(link, link)) != link:
            parents[link] = parents.get(parent, parent)
            link = parent
        return link

    texts = _shared_texts(samples) if rule == "conversations" else ([plain_form(s.question)] for s in samples)
    firsts = []
    for sample, own in zip(samples, texts, strict=True):
        links: list[_Link] = [] if sample.group is None else [(False, len(sample.group), sample.group)]
        links += [(True, 0, text) for text in own]
        smallest, *others = sorted(map(root, links))
        parents.update(dict.fromkeys(others, smallest))
        firsts.append(links[0])
    return [short_hash(root(link)) for link in firsts]


def _shared_texts(samples: Sequence[Sample]) -> Iterator[list[str]]:
    """Each row's links: its whole prompt, and the openings of its chat that are not stock phrases."""
    bare = cache(_bare_form)
    rows = []
    for sample in samples:
        turns = [*sample.history, {"role": "user", "content": sample.question}]
        system = [bare(turn["content"]) for turn in turns if turn["role"] == "system"]
        openings, digest, size = [], hashlib.sha256(), 0
        for turn in turns:
            if turn["role"] != "system":
                digest.update(bare(turn["content"]) + b" ")
            if turn["role"] == "user":
                size += len(bare(turn["content"]))
                openings.append(_Opening(digest.hexdigest()[:16], size))
        given = b" ".join([*system, *sorted(map(bare, sample.choices))])
        rows.append((sample.group, hashlib.sha256(given).hexdigest()[:16] if given else "", openings))

    continued = {(group, setting, o.digest) for group, setting, openings in rows for o in openings[:-1]}
    inner = {(setting, digest) for _, setting, digest in continued}
    conversations = {
        (setting, *openings) for _, setting, openings in rows if (setting, openings[-1].digest) not in inner
    }
    counts = Counter(opening for _, *openings in conversations for opening in openings)
    for group, setting, openings in rows:
        texts = [
            opening.digest
            for opening in openings
            if counts[opening] <= (_MAX_CONVERSATIONS if opening.size >= _MIN_OPENING_BYTES else 1)
        ]
        is_last = group is None or (group, setting, openings[-1].digest) not in continued
        yield [*texts, openings[-1].digest + setting] if is_last else texts


def _bare_form(text: str) -> bytes:
    """Without case, spaces and punctuation."""
    plain = plain_form(text)
    kept = "".join(c for c in plain if unicodedata.category(c)[0] not in "PZ")
    return (kept or plain).encode(errors="replace")
