"""Find the samples that are turns of one conversation, so that training can read it once."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence

from router_core.data.sample import Sample


def conversations_of(samples: Sequence[Sample]) -> list[list[Sample]]:
    """A sample joins a longer one of its group whose chat begins with its own. Each lists the longest first.

    They are in the order of their longest samples. Without chats, that is the order of `samples`.
    """
    found: dict[int, list[Sample]] = {}
    places: dict[bytes, list[int]] = defaultdict(list)  # by a chat's beginning: who still lacks that turn
    for row in sorted(
        range(len(samples)), key=lambda r: -len(samples[r].history) - len(samples[r].tool_turns)
    ):
        *earlier, own = _beginnings(samples[row])
        if places.get(own):
            found[places[own].pop()].append(samples[row])
        else:
            found[row] = [samples[row]]
            for beginning in earlier:
                places[beginning].append(row)
    return [found[row] for row in sorted(found)]


def _beginnings(sample: Sample) -> list[bytes]:
    """A hash of the chat up to each of the assistant's turns."""
    digest, hashes = hashlib.sha256(json.dumps([sample.group, sample.tools]).encode()), []
    for turn in sample.turns:
        digest.update(json.dumps([turn["role"], turn["content"], turn.get("tool_calls")]).encode())
        if turn["role"] == "assistant":
            hashes.append(digest.digest())
    return hashes
