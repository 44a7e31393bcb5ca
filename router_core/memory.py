"""Work that goes on in smaller pieces when memory runs out."""

import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch

logger = logging.getLogger(__name__)

T = TypeVar("T")
_SIGNS = ("out of memory", "can't allocate memory")  # MPS and the CPU raise a plain RuntimeError


@dataclass
class AdaptiveBatchSize:
    size: int
    unit: str

    def run(self, work: Callable[[int], T]) -> T:
        """`work` takes the size, and must be able to start over. A halved size stays halved."""
        while True:
            try:
                return work(self.size)
            except RuntimeError as error:
                full = isinstance(error, torch.OutOfMemoryError) or any(s in str(error) for s in _SIGNS)
                if not full or self.size == 1:
                    raise
            gc.collect()  # only here has the traceback let go of its tensors
            torch.cuda.empty_cache()
            self.size = (self.size + 1) // 2
            logger.warning("Out of memory: going on with %d %s at once.", self.size, self.unit)
