"""Find the rows that must share a split. Such a set of rows is a unit."""

import hashlib
import json
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Literal, NamedTuple

from router_core.data.sample import Sample

SplitRule = Literal["conversations", "questions"]
MIN_UNITS = 3  # a bundle holds no text that fewer units have, because it could be one person's

# A group or a text that links rows. A unit is named after its smallest link. Groups sort before texts, and
# in natural order ("g9" before "g10"), so in a growing file the oldest group comes first.
_Link = tuple[bool, int, str]

# An opening that is shorter, or that starts more conversations, is a stock phrase and links nothing.
_MIN_BYTES, _MAX_CONVERSATIONS = 16, 8


class _Opening(NamedTuple):
    """A chat up to one of its user turns."""

    digest: str
    size: int


class _Prompt(NamedTuple):
    group: str | None
    setting: str
    """A hash of the system prompt and the options. Empty if there are none."""
    openings: list[_Opening]
    first_question: list[_Opening]
    """The first user turn that is longer than a greeting, if there is one, as if it opened the chat."""


def short_hash(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def folded_text(question: str) -> str:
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

    texts = (
        _shared_texts(samples) if rule == "conversations" else ([folded_text(s.question)] for s in samples)
    )
    firsts = []
    for sample, own in zip(samples, texts, strict=True):
        links: list[_Link] = [] if sample.group is None else [(False, len(sample.group), sample.group)]
        links += [(True, 0, text) for text in own]
        smallest, *others = sorted(map(root, links))
        parents.update(dict.fromkeys(others, smallest))
        firsts.append(links[0])
    return [short_hash(root(link)) for link in firsts]


def _shared_texts(samples: Sequence[Sample]) -> Iterator[list[str]]:
    """Each row's links: its whole prompt, its openings that are not stock phrases, and its exchange."""
    bare = cache(_bare_form)
    prompts = [_read_prompt(sample, bare) for sample in samples]
    continued = {(p.group, p.setting, opening) for p in prompts for opening in p.openings[:-1]}
    inner = {(setting, opening) for _, setting, opening in continued}
    conversations = {
        (p.setting, *dict.fromkeys([*p.openings, *p.first_question]))
        for p in prompts
        if (p.setting, p.openings[-1]) not in inner
    }
    counts = Counter(opening for _, *openings in conversations for opening in openings)
    questions_per_setting = Counter(setting for setting, *_ in conversations)

    for sample, prompt in zip(samples, prompts, strict=True):
        texts = [
            opening.digest
            for opening in (*prompt.openings, *prompt.first_question)
            if counts[opening] <= (_MAX_CONVERSATIONS if opening.size >= _MIN_BYTES else 1)
        ]
        if prompt.group is None or (prompt.group, prompt.setting, prompt.openings[-1]) not in continued:
            texts.append(prompt.openings[-1].digest + prompt.setting)
            # A system prompt that only one row has may hold the real question, and the answer be a label.
            answer, is_common = bare(sample.answer), questions_per_setting[prompt.setting] > 1
            if len(answer) >= _MIN_BYTES or is_common:  # "~" sorts last, so this link never names a unit
                texts.append(f"~{prompt.openings[-1].digest}{_digest(answer)}")
        yield texts


def _read_prompt(sample: Sample, bare: Callable[[str], bytes]) -> _Prompt:
    system, openings = [], []
    first_question: list[_Opening] = []
    digest, size = hashlib.sha256(), 0
    for turn in (*sample.history, {"role": "user", "content": sample.question}):
        text = bare(turn["content"])
        if turn["role"] == "system":
            system.append(text)
            continue
        digest.update(text + b" ")
        if turn["role"] == "user":
            size += len(text)
            openings.append(_Opening(digest.hexdigest()[:16], size))
            if len(text) >= _MIN_BYTES and not first_question:
                first_question = [_Opening(_digest(text + b" "), len(text))]
    given = b" ".join([*system, *sorted(map(bare, sample.choices))])
    return _Prompt(sample.group, _digest(given) if given else "", openings, first_question)


def _digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:16]


def _bare_form(text: str) -> bytes:
    """Without case, spaces and punctuation. A mark between two digits stays, as in 6/2."""
    joined = folded_text(text).replace(" ", "")
    kept = "".join(
        mark
        for before, mark, after in zip(f" {joined}", joined, f"{joined[1:]} ", strict=False)
        if unicodedata.category(mark)[0] != "P" or (before.isdigit() and after.isdigit())
    )
    return (kept or joined).encode(errors="replace")
