"""Decide how much each of a user's turns counts toward the route of a conversation.

A follow-up leaves out what was already said, so it is shorter than the turn that it follows. That holds in
any language, and lengths are compared within one conversation. They are in UTF-8 bytes, which differ less
between scripts than characters or tokens do.
"""

from collections.abc import Sequence

from router_core.data.chats import Turn

DEFAULT_TURNS = 8
# Tuned on validation rows. docs/results.md has the figures.
_FULL_BYTES = 40  # a turn of this length counts fully, however long the earlier ones were
_STEEPNESS = 3
_FORGOTTEN = 0.7  # the part of the earlier turns' shares that a full turn takes away
_DECIDING = 3


def turn_shares(texts: Sequence[str], familiarity: Sequence[float] = ()) -> dict[int, float]:
    """The turns that decide the route, by their index. The first has the largest share: it *leads*.

    A short turn counts fully all the same if its `familiarity` is 1, because it is known to state a topic.
    """
    shares: list[float] = []
    longest = 1
    for text, known in zip(texts, familiarity or [0.0] * len(texts), strict=True):
        size = min(len(text.strip()[:_FULL_BYTES].encode()), _FULL_BYTES)
        longest = max(longest, size)
        weight = min(max(size / longest, known), 1) ** _STEEPNESS if shares else 1.0
        shares = [*(share * (1 - _FORGOTTEN * weight) for share in shares), weight]
    deciding = sorted(range(len(shares)), key=lambda index: -shares[index])[:_DECIDING]
    return {index: shares[index] for index in deciding}


def leading_turn(texts: Sequence[str]) -> int:
    """The index of the turn that counts most."""
    return next(iter(turn_shares(texts)))


def earlier_turns(history: Sequence[Turn], question: str, turns: int) -> list[int]:
    """The places in `history` of the user's turns that routing reads: the latest `turns - 1`.

    If an older turn still leads, it takes the place of the oldest of those.
    """
    places = [
        place for place, turn in enumerate(history) if turn["role"] == "user" and turn["content"].strip()
    ]
    if turns == 1 or not places:
        return []
    leading = leading_turn([*(history[place]["content"] for place in places), question])
    first = max(0, len(places) - turns + 1)
    return [places[min(leading, first)], *places[first + 1 :]]
