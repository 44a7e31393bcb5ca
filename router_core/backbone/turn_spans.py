"""Find a user's turns in a rendered chat, and shorten a chat without losing them."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import TypeVar

from router_core.backbone.reshaping import Turn
from router_core.backbone.tokenizing import PLACEHOLDER

Text = TypeVar("Text", str, list[int])


def locate_turns(
    turns: Sequence[Turn], rendered: str, render: Callable[[list[Turn]], str]
) -> dict[int, tuple[int, int]]:
    """The characters of each user turn in `rendered`, by its place. Empty if the template rewrites them.

    The chat is rendered again with marks around those turns, because other turns may quote their text.
    """
    places = [place for place, turn in enumerate(turns) if turn["role"] == "user" and turn["content"].strip()]
    marked = [*turns]
    for place in places:
        whole = turns[place]["content"]
        text = whole.strip()  # a template may trim it
        marked[place] = turns[place] | {
            "content": whole.replace(text, f"{PLACEHOLDER}{text}{PLACEHOLDER}", 1)
        }
    pieces = render(marked).split(PLACEHOLDER)
    if len(pieces) != 2 * len(places) + 1 or "".join(pieces) != rendered:
        return {}
    ends = list(accumulate(map(len, pieces)))
    return dict(zip(places, zip(ends[::2], ends[1::2], strict=False), strict=True))


def brief_exchanges(history: Sequence[Turn], places: Sequence[int], characters: int) -> list[Turn]:
    """The system turns, and the user turns at `places`, each with the last text that answered it."""
    kept: list[Turn] = []
    wanted = False
    for place, turn in enumerate(history):
        wanted = place in places if turn["role"] == "user" else wanted
        if turn["role"] == "system":
            kept.append(turn)
        elif wanted and turn["role"] != "tool" and turn["content"].strip():
            if turn["role"] == "assistant" and kept[-1]["role"] == "assistant":
                kept.pop()
            kept.append({"role": turn["role"], "content": keep_ends(turn["content"].strip(), characters)})
    return kept


def shorten_evenly(
    ids: list[int], spans: Sequence[slice], leading: int, most: int
) -> tuple[list[int], list[slice]]:
    """Cut the middle out of the longest stretches, in and between the `spans`, down to `most` tokens.

    The last span may keep up to half of them, and the one at index `leading` a third. The new spans are
    empty if `most` is too small for all. What precedes the first span, such as a system prompt, is cut to
    whole quarters of `most`. So it stays the same while a chat grows, and a prefix cache can hold it.
    """
    edges = [0, *(edge for span in spans for edge in (span.start, span.stop)), len(ids)]
    stretches = [ids[start:stop] for start, stop in pairwise(edges)]

    def sizes(cap: int) -> list[int]:
        caps = [*[cap] * (len(stretches) - 2), max(cap, most // 2), cap]
        caps[2 * leading + 1] = max(caps[2 * leading + 1], most // 3)
        return [min(len(stretch), own) for stretch, own in zip(stretches, caps, strict=True)]

    kept = sizes(bisect_left(range(most + 1), True, key=lambda cap: sum(sizes(cap)) > most) - 1)
    if 0 < most // 4 < kept[0] < len(stretches[0]):
        kept[0] -= kept[0] % (most // 4)
    ends = list(accumulate(kept))
    shortened = [token for pair in zip(stretches, kept, strict=True) for token in keep_ends(*pair)]
    return shortened, [slice(*pair) for pair in zip(ends[::2], ends[1::2], strict=False)]


def keep_ends(whole: Text, count: int) -> Text:
    """Cut the middle to keep `count` items: a question starts with its subject and ends with the request."""
    return whole if len(whole) <= count else whole[: count // 2] + whole[len(whole) - (count - count // 2) :]
