"""Paired timings: the two sides alternate, so that drift in machine speed affects both equally."""

import platform
from collections.abc import Callable
from typing import TypeVar

import torch

from router_core.clock import now

T = TypeVar("T")


def timed(work: Callable[[], T]) -> tuple[float, T]:
    started = now()
    result = work()
    return now() - started, result


def require_agreement(ours: torch.Tensor, theirs: torch.Tensor, tolerance: float) -> float:
    """Return the largest relative error of any row. Exit if it is over `tolerance`: the result is wrong."""
    error = ((ours.float() - theirs.float()).norm(dim=-1) / theirs.float().norm(dim=-1)).max().item()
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
