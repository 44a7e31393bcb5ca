"""Guess a prompt's expert before it is routed. Most turns stay with their conversation's expert."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile

from router_core.inference.prefix_cache import PAGE, is_mostly_known, page_hashes

_MOST_PAGES = 2**17


class Guesses:
    def __init__(self) -> None:
        self._experts: OrderedDict[bytes, str] = OrderedDict()

    def guess(self, ids: Sequence[int]) -> str | None:
        """The last expert of the longest known prefix. None if a wrong guess would waste too much work."""
        known = list(takewhile(self._experts.__contains__, page_hashes(ids)))
        return self._experts[known[-1]] if is_mostly_known(PAGE * len(known), ids) else None

    def learn(self, ids: Sequence[int], expert_id: str) -> None:
        for page in reversed(page_hashes(ids)):  # so a prompt's last pages are dropped first
            self._experts[page] = expert_id
            self._experts.move_to_end(page)
        while len(self._experts) > _MOST_PAGES:
            self._experts.popitem(last=False)
