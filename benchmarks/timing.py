"""Paired timings: the two sides alternate, so that drift in machine speed affects both equally."""

import platform
from collections.abc import Callable
from statistics import median
from typing import TypeVar

import torch

from router_core.clock import now

T = TypeVar("T")


def timed(work: Callable[[], T]) -> tuple[float, T]:
    started = now()
    result = work()
    return now() - started, result


def median_seconds(work: Callable[[], object], rounds: int, warm_up: int = 3) -> float:
    return median([timed(work)[0] for _ in range(warm_up + rounds)][warm_up:])


def relative_error(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """The largest of any row."""
    return ((ours.float() - theirs.float()).norm(dim=-1) / theirs.float().norm(dim=-1)).max().item()


def require_agreement(ours: torch.Tensor, theirs: torch.Tensor, tolerance: float) -> float:
    """Return the largest relative error of any row. Exit if it is over `tolerance`: the result is wrong."""
    error = relative_error(ours, theirs)
    if not error <= tolerance:
        raise SystemExit(f"The two sides disagree: relative error {error:.1e}, allowed {tolerance:.0e}.")
    return error


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} {device.type}, {torch.get_num_threads()} threads"


def report(what: str, device: torch.device, theirs: float, ours: float, error: float) -> None:
    print(f"{what}, on {describe(device)}")
    print(f"  reference {theirs:.4g} s, funnel-router {ours:.4g} s: {theirs / ours:.2f}x")
    print(f"  largest relative difference {error:.1e}")
