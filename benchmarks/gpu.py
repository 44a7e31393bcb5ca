"""Check and time the product on one GPU, with random weights in the shape of Llama-3.1-8B.

It needs only torch, transformers, PEFT and pydantic, no network, and 4 GB of temporary disk space. It exits
with an error if a result differs from that of the stock libraries.
"""

import argparse
import gc
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import peft
import torch
import transformers

from benchmarks.gpu_checks import compare
from benchmarks.peaks import added_peak, weight_bytes
from benchmarks.random_bundle import random_bundle, random_text
from benchmarks.random_model import LlamaShape, random_backbone
from benchmarks.routing_head import ROUNDS
from benchmarks.stages import Stages, full_rows
from benchmarks.timing import describe, median_seconds
from router_core.backbone.config import BackboneConfig
from router_core.backbone.prompts import UserTurn
from router_core.backbone.resolve import choose_device, resolve_model
from router_core.experts.config import LoraSettings
from router_core.inference.selector import Selector
from router_core.partition.config import RoutingConfig

_CHECKED_DEPTH = 4  # in float32, all blocks would need 32 GB
_CHECKED_DTYPES = ["float32", "bfloat16"]
_ROUTING_AIM = 0.5e-3
_USABLE = 0.9


@dataclass(frozen=True)
class Size:
    shape: LlamaShape
    prompt: int
    answer: int
    rows: int
    steps: int


FULL = Size(LlamaShape(), prompt=256, answer=64, rows=32, steps=4)
SMALL = Size(
    LlamaShape(4, 64, 160, heads=4, key_heads=2, vocabulary=512), prompt=48, answer=6, rows=8, steps=2
)


def check(size: Size, device: torch.device, folder: Path) -> bool:
    model, agreed = replace(size.shape, depth=_CHECKED_DEPTH).save(folder / "checked"), True
    print(f"\nRelative error against transformers with PEFT in float32, on {_CHECKED_DEPTH} blocks")
    for dtype in _CHECKED_DTYPES:
        config = resolve_model(BackboneConfig.parse({"model": model, "device": str(device), "dtype": dtype}))
        for found in compare(config, folder / dtype):
            verdict = "ok" if found.agrees else "WRONG"
            print(f"  {dtype:<10}{found.name:<30}{found.error:>9.1e}  limit {found.limit:.1e}  {verdict}")
            agreed &= found.agrees
    return agreed


def measure(size: Size, device: torch.device, folder: Path) -> None:
    limits = {"max_tokens": size.prompt, "max_answer_tokens": size.answer}
    place = {"model": size.shape.save(folder / "timed"), "device": str(device)}
    backbone = random_backbone(resolve_model(BackboneConfig.parse(place | limits)))
    settings = LoraSettings(gradient_checkpointing=False)
    bundle = random_bundle(backbone, settings, RoutingConfig().head_rows, folder)
    stages = Stages(backbone, bundle, full_rows(backbone, size.rows), settings, size.steps)
    path = "packed" if backbone.packs else "unpacked"
    print(f"\n{size.shape.depth} blocks in {backbone.config.dtype}, on the {path} path")
    for line in _routing(stages):
        print(line)

    held, tokens = weight_bytes(backbone.model), size.rows * size.prompt
    room = _USABLE * torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
    saving = replace(stages, settings=LoraSettings(gradient_checkpointing=True))
    step = f"per step of {settings.batch_size} x {size.prompt + size.answer} tokens"
    stages.hidden_states()  # to warm up
    print(f"  {'':<66}{'ms':>9}{'peak GB':>10}{'estimate':>10}")
    for label, own, name in (
        (f"extraction, of {size.rows} x {size.prompt} = {tokens} tokens", stages, "hidden_states"),
        (f"trunk, {step}", stages, "trunk"),
        (f"trunk with gradient checkpointing, {step}", saving, "trunk"),
        (f"branch, {step}", stages, "branch"),
        (f"branch with gradient checkpointing, {step}", saving, "branch"),
        (f"decoding, per step of {size.rows} requests with {size.prompt} tokens", stages, "serving"),
    ):
        weights, added = own.estimates()
        estimate = weights + added[name]
        # It would split its batch, and then both figures would be those of other work.
        if room and estimate > room and name in ("trunk", "branch") and own is stages:
            print(f"  {label:<66}{'does not fit':>19}{estimate / 1e9:>10.3f}")
            continue
        peak, seconds = added_peak(getattr(own, name), device)
        print(f"  {label:<66}{1000 * seconds:>9.1f}{(held + peak) / 1e9:>10.3f}{estimate / 1e9:>10.3f}")
    if device.type != "cuda":
        print("On a CPU, these times include the profiler that measures the peaks.")


def _routing(stages: Stages) -> Iterator[str]:
    """From the routing layer's states to the expert: the finder, the Funnel, the n-grams and the head."""
    model = stages.backbone.model
    selector = Selector(stages.bundle, model.device)
    for tokens in (17, 256, 1024):
        states = torch.randn(
            tokens, stages.backbone.architecture.width, device=model.device, dtype=model.dtype
        )
        words = enumerate(random_text(tokens, 0).split())
        spelling = [f" {word}" if (place + 1) % 12 else "." for place, word in words]
        turn = UserTurn(slice(0, tokens), "".join(spelling), spelling)
        seconds = median_seconds(partial(selector.from_prefill, states, None, [turn]), ROUNDS)
        aim = f"the aim of {1000 * _ROUTING_AIM} ms is {'met' if seconds <= _ROUTING_AIM else 'missed'}"
        yield f"  routing {tokens} tokens: {1000 * seconds:.3f} ms ({aim})"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a tiny model, which also runs on a CPU")
    small, started = parser.parse_args(arguments).small, time.perf_counter()
    if not (small or torch.cuda.is_available()):
        parser.error("this machine has no CUDA device. Pass --small to run a tiny model on the CPU.")
    size, device = SMALL if small else FULL, choose_device("cuda" if torch.cuda.is_available() else "cpu")
    versions = ", ".join(f"{module.__name__} {module.__version__}" for module in (torch, transformers, peft))
    print(f"{describe(device)}; {versions}")
    gc.freeze()  # garbage is collected often, and the libraries' own objects need no scan
    with TemporaryDirectory() as folder:
        agreed = check(size, device, Path(folder))
        measure(size, device, Path(folder))
    print(f"\nDone in {time.perf_counter() - started:.0f} s.")
    if not agreed:
        raise SystemExit("Results differ from those of transformers with PEFT: see the rows marked WRONG.")


if __name__ == "__main__":
    main()
