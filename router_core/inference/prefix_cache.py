"""Keep what was computed for the starts of earlier prompts, in a bounded amount of memory.

A prompt is split into pages of 16 tokens. A page is found by a hash of all tokens up to its end, and by its
owner: the weights that computed it. So one owner never reads another's pages. The hash starts with the
client's salt, so a hit tells a client nothing about prompts that were sent with another salt.
"""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from itertools import takewhile

import torch
from torch import Tensor

from router_core.inference.past import Past

PAGE = 16
BATCH_CACHE_MB = 256  # for a batch of prompts: about 2,000 shared tokens of an 8B model
SHORT_PROMPT = 128
"""Below this many tokens, routing inside the prefill costs less than any use of the router's cache."""


def page_hashes(ids: Sequence[int], salt: str) -> list[bytes]:
    """One for each full page."""
    running, hashes = hashlib.sha256(hashlib.sha256(salt.encode()).digest()), []
    for stop in range(PAGE, len(ids) + 1, PAGE):
        running.update(array("q", ids[stop - PAGE : stop]))
        hashes.append(running.digest())
    return hashes


def is_mostly_known(known: int, ids: Sequence[int]) -> bool:
    """Whether reading the rest of this prompt twice costs less than reading all of it once."""
    return len(ids) >= SHORT_PROMPT and 2 * known > len(ids)


class PrefixCache:
    """Drops the least recently used pages first, and among those a prompt's last. It is not thread-safe."""

    def __init__(self, megabytes: float, shortest: int = SHORT_PROMPT // 2 + 1) -> None:
        """It keeps prompts from the `shortest` on. By default, those that could be most of a long one."""
        self.budget, self.bytes, self._shortest = megabytes * 2**20, 0, shortest
        self._pages: OrderedDict[tuple[Hashable, bytes], Tensor] = OrderedDict()  # each [PAGE, all features]
        self._shapes: dict[Hashable, dict[Hashable, tuple[torch.Size, torch.dtype, torch.device]]] = {}

    def known(self, owner: Hashable, ids: Sequence[int], salt: str) -> int:
        """How many of these tokens `load` would cover."""
        return PAGE * len(self._found(owner, ids, salt))

    def load(self, owner: Hashable, ids: Sequence[int], salt: str) -> Past:
        if not (found := self._found(owner, ids, salt)):
            return Past()
        rows, shapes = torch.cat(found), self._shapes[owner]
        columns = rows.split([shape.numel() for shape, *_ in shapes.values()], dim=1)
        parts = {
            name: own.unflatten(1, shape).movedim(0, -2).to(device, dtype)
            for (name, (shape, dtype, device)), own in zip(shapes.items(), columns, strict=True)
        }
        return Past(len(rows), parts)

    def store(self, owner: Hashable, ids: Sequence[int], salt: str, parts: dict[Hashable, Tensor]) -> None:
        """The `parts` of a `Past` that covers `ids`. An owner must always give the same names."""
        if not self.budget or len(ids) < self._shortest:
            return
        first = next(iter(parts.values())).device  # of those that the model is on
        by_token = {name: part.movedim(-2, 0).to(first) for name, part in parts.items()}
        kinds = {name: (own.shape[1:], own.dtype, parts[name].device) for name, own in by_token.items()}
        shapes = self._shapes.setdefault(owner, kinds)
        page_bytes = PAGE * sum(part[0].nbytes for part in by_token.values())
        keys = [(owner, digest) for digest in page_hashes(ids, salt)[: int(self.budget // page_bytes)]]
        for key in filter(self._pages.__contains__, keys):
            self._pages.move_to_end(key)
        for number, key in reversed([*enumerate(keys)]):
            if key not in self._pages:
                rows = slice(number * PAGE, (number + 1) * PAGE)
                self._pages[key] = torch.cat([by_token[name][rows].flatten(1) for name in shapes], dim=1)
                self.bytes += self._pages[key].nbytes
            self._pages.move_to_end(key)
            while self.bytes > self.budget:
                self.bytes -= self._pages.popitem(last=False)[1].nbytes

    def _found(self, owner: Hashable, ids: Sequence[int], salt: str) -> list[Tensor]:
        keys = [(owner, digest) for digest in page_hashes(ids, salt)] if self._pages else []
        return [self._pages[key] for key in takewhile(self._pages.__contains__, keys)]
