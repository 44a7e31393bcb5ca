"""Put training questions into the kinds of text that surround real ones, for the router to learn from.

`wrappers.jsonl` is model-written. It is training data: nothing is looked up in it when a prompt is routed.
"""

import json
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files

from router_core.data.sample import StudySample

QUESTION = "{question}"
WRAPPED_SHARE = 1 / 8  # of the training rows, when their hidden states are read
_ENGLISH = "en"  # which frameworks and clients write, whatever their user's language
_IN_OWN_LANGUAGE = 0.7
_SECOND_QUESTIONS = 0.25  # per wrapper
_MIN_COPIES = 64
_STARTS = 3  # per language
_REPLY_CHARACTERS = 200
_SPELLED_ROWS = 5000


@dataclass(frozen=True)
class Wrapped:
    sample: StudySample
    question: slice
    """Its characters in the last user turn. They count from both ends, because a cut takes the middle."""


@dataclass(frozen=True)
class Wrapper:
    language: str
    kind: str
    text: str
    """A user's turn with `QUESTION` in it, a system prompt, or a note or follow-up that is a turn itself."""

    def around(self, sample: StudySample) -> Wrapped:
        if self.kind == "system":
            return Wrapped(replace(sample, history=[{"role": "system", "content": self.text}]), slice(None))
        if self.is_turn:
            return Wrapped(_continued(sample, self.text), slice(0))
        before, after = self.text.split(QUESTION)
        wrapped = replace(sample, question=before + sample.user_turn.strip() + after, choices=[])
        return Wrapped(wrapped, slice(len(before), -len(after) or None))

    @property
    def is_turn(self) -> bool:
        return self.kind in ("note", "follow_up")


def _continued(sample: StudySample, turn: str) -> StudySample:
    reply = sample.answer[:_REPLY_CHARACTERS]
    exchange = [{"role": "user", "content": sample.user_turn}, {"role": "assistant", "content": reply}]
    return replace(sample, question=turn, choices=[], history=[*sample.history, *exchange])


@cache
def _by_language() -> dict[str, list[Wrapper]]:
    found = defaultdict(list)
    for line in (files(__package__) / "wrappers.jsonl").read_bytes().splitlines():
        wrapper = Wrapper(**json.loads(line))
        found[wrapper.language].append(wrapper)
    return dict(found)


def _language(sample: StudySample) -> str:
    """As in `wrappers.jsonl`, which has no regions."""
    return (sample.language or "").replace("_", "-").partition("-")[0].lower()


def _wrappers_for(samples: Sequence[StudySample]) -> list[Wrapper]:
    """Those in English and in the samples' languages."""
    languages = sorted({_ENGLISH, *map(_language, samples)})
    return [wrapper for language in languages for wrapper in _by_language().get(language, ())]


def wrapped_copies(samples: Sequence[StudySample]) -> Iterator[Wrapped]:
    """The finder's examples: each wrapper around one question, and some questions that follow another.

    `samples` are in random order. Few of them get fewer copies, so that a small run stays short.
    """
    draw, wrappers = random.Random(0), _wrappers_for(samples)
    wrappers = draw.sample(wrappers, min(len(wrappers), max(len(samples), _MIN_COPIES)))
    by_language = defaultdict(list)
    for sample in samples:
        by_language[_language(sample)].append(sample)

    def question(language: str) -> StudySample:
        own = by_language.get(language) if draw.random() < _IN_OWN_LANGUAGE else None
        sample = _typed_otherwise(draw.choice(own or samples), draw)
        system = [turn for turn in sample.history if turn["role"] == "system"]
        return replace(sample, history=system, tool_turns=[])

    # Few chats are continued, each in many ways, because a shared start is computed only once.
    starts = {language: [question(language) for _ in range(_STARTS)] for language in by_language}
    starts.setdefault(_ENGLISH, next(iter(starts.values())))
    for wrapper in wrappers:
        yield wrapper.around(
            draw.choice(starts[wrapper.language]) if wrapper.is_turn else question(wrapper.language)
        )
    for sample in draw.choices(samples, k=int(_SECOND_QUESTIONS * len(wrappers))):
        asked = _typed_otherwise(sample, draw).user_turn
        yield Wrapped(_continued(draw.choice(starts[_language(sample)]), asked), slice(None))


def spelling_examples(samples: Sequence[StudySample]) -> tuple[list[str], list[str], list[str]]:
    """Questions, their units, and the text of the wrappers. They need no forward pass, so there are more."""
    rows = samples[:_SPELLED_ROWS]
    wrappers = [w.text.replace(QUESTION, "\n") for w in _wrappers_for(samples) if w.kind != "system"]
    return [row.user_turn for row in rows], [row.unit for row in rows], wrappers


def varied(sample: StudySample) -> StudySample:
    """A training row as the router reads it: perhaps in another case, and for a few, after other text.

    What follows a question cannot change its states, so that is left out.
    """
    draw = random.Random(sample.sample_id)
    sample = _typed_otherwise(sample, draw)
    if draw.random() >= WRAPPED_SHARE:
        return sample
    before = draw.choice(_openings(_language(sample) if draw.random() < _IN_OWN_LANGUAGE else _ENGLISH))
    return replace(sample, question=before + sample.question)


@cache
def _openings(language: str) -> list[str]:
    wrappers = _by_language().get(language) or _by_language()[_ENGLISH]
    return [w.text.partition(QUESTION)[0] for w in wrappers if w.text.find(QUESTION) > 0]


def _typed_otherwise(sample: StudySample, draw: random.Random) -> StudySample:
    """Half get the first letter's other case. Half of those without a final mark get one."""
    text = sample.question
    if draw.random() < 0.5:
        text = text[:1].swapcase() + text[1:]
    if draw.random() < 0.5 and text[-1:].isalnum():
        text += draw.choice("?.")
    return replace(sample, question=text)
