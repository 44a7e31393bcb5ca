"""Retry work with a smaller batch size when memory runs out."""

import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch

logger = logging.getLogger(__name__)

T = TypeVar("T")
_OOM_MESSAGES = ("out of memory", "can't allocate memory")  # MPS and the CPU raise a plain RuntimeError


def is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or any(text in str(error) for text in _OOM_MESSAGES)


def release_memory() -> None:
    """Call it after the `except` block. Until that ends, the traceback keeps its tensors alive."""
    gc.collect()
    torch.cuda.empty_cache()


@dataclass
class AdaptiveBatchSize:
    size: int
    unit: str

    def run(self, work: Callable[[int], T]) -> T:
        """Call `work(size)`, and halve the size after each out-of-memory error.

        `work` must be safe to restart. The smaller size is kept for later calls.
        """
        while True:
            try:
                return work(self.size)
            except RuntimeError as error:
                if not is_out_of_memory(error) or self.size == 1:
                    raise
            release_memory()
            self.size = (self.size + 1) // 2
            logger.warning("Out of memory: retrying with %d %s per batch.", self.size, self.unit)
