"""Time work that may still be running on an accelerator."""

import time

import torch


def now() -> float:
    """The clock, once an accelerator has finished what it was given."""
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()
