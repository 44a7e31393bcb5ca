"""Time work that may still be running on an accelerator."""

import time

import torch


def now() -> float:
    """The time in seconds, after waiting for the accelerator to finish its queued work."""
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()
