"""Measure the most bytes that tensors hold at once."""

import gc
import os
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, TypeVar

import torch
from torch.profiler import ProfilerActivity, profile

T = TypeVar("T")


def added_peak(work: Callable[[], T], device: torch.device) -> tuple[int, T]:
    """The peak above what was allocated before.

    A CPU has no counter like CUDA's, so the profiler lists each allocation and release. That slows the work.
    """
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before, result = torch.cuda.memory_allocated(device), work()
        return torch.cuda.max_memory_allocated(device) - before, result
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # it would announce each start and stop
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        torch.autograd._enable_record_function(False)  # a record of every operation would take far longer
        try:
            result = work()
        finally:
            torch.autograd._enable_record_function(True)
    profiler: Any = recording.profiler
    events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(accumulate(changes, initial=0)), result


def weight_bytes(model: torch.nn.Module) -> int:
    """With the scales of quantised weights."""

    def tensors() -> Iterator[torch.Tensor]:
        for weight in (*model.parameters(), *model.buffers()):
            yield weight
            state = getattr(weight, "quant_state", None)
            while state is not None:
                yield state.absmax
                state = state.state2

    return sum(tensor.nbytes for tensor in tensors())
