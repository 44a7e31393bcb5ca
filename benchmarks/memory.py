"""Measure each stage's peak memory, and compare it with the estimate that `plan` makes.

The peak is the most bytes in tensors at once. The weights are easy to count and often most of it, so the
error is also given for the part above them.
"""

import argparse
import gc
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.peaks import added_peak, weight_bytes
from benchmarks.random_bundle import random_bundle
from benchmarks.stages import Stages, full_rows
from benchmarks.timing import describe
from router_core import footprint
from router_core.backbone.config import BackboneConfig
from router_core.backbone.model import load_backbone
from router_core.backbone.resolve import choose_device, resolve_model
from router_core.backbone.tokens import SampleStates, TokenStates
from router_core.data.sample import Split
from router_core.experts.config import LoraSettings
from router_core.pooling.config import EncoderConfig, FunnelConfig
from router_core.pooling.encoder import encode, load_encoder
from router_core.pooling.funnel_training import train_funnel

TOLERANCE = 0.3
_VOTERS = 1000
# By label: the method of `Stages`, and whether activations are recomputed. Serving must come last.
BACKBONE_STAGES = {
    "hidden states": ("hidden_states", False),
    "with attention": ("states_with_attention", False),
    "trunk": ("trunk", False),
    "trunk, checkpointed": ("trunk", True),
    "branch": ("branch", False),
    "answers": ("answers", False),
    "serving": ("serving", False),
}
STAGES = ["funnel", "encoder", *BACKBONE_STAGES]


@dataclass(frozen=True)
class Peak:
    """In bytes."""

    weights: int
    above: int

    @property
    def total(self) -> int:
        return self.weights + self.above


@dataclass(frozen=True)
class _RandomPairs:
    width: int
    rows: list[SampleStates]

    def count(self, split: Split) -> int:
        return len(self.rows) * (split == "train")

    def pairs(self, split: Split, shuffle: random.Random | None = None) -> Iterator[SampleStates]:
        return iter(self.rows[: self.count(split)])


def compare(
    config: BackboneConfig, rows: int, names: Sequence[str], folder: Path
) -> Iterator[tuple[str, Peak, Peak]]:
    """Each stage with its measured and its estimated peak, on a batch of `rows` that fill the limits."""
    backbone, settings = load_backbone(config), LoraSettings(batch_size=rows)
    device, held = backbone.model.device, weight_bytes(backbone.model)
    bundle = random_bundle(backbone, settings, _VOTERS, folder)
    stages = Stages(backbone, bundle, full_rows(backbone, rows), settings)
    weights = stages.estimates()[0]
    for name in (name for name in STAGES if name in names):
        if name == "encoder":
            yield name, *_encoder(stages)
            continue
        if name == "funnel":
            work, estimate = _funnel(stages)
        else:
            method, checkpointing = BACKBONE_STAGES[name]
            own = replace(
                stages, settings=settings.model_copy(update={"gradient_checkpointing": checkpointing})
            )
            work, estimate = getattr(own, method), own.estimates()[1][method]
        yield name, Peak(held, added_peak(work, device)[0]), Peak(weights, estimate)


def _funnel(stages: Stages) -> tuple[Callable[[], object], int]:
    backbone, config = stages.backbone, FunnelConfig(epochs=2)
    tokens, width = backbone.prompter.max_tokens, backbone.architecture.width
    text = TokenStates(torch.randn(tokens, width, dtype=backbone.model.dtype), torch.zeros(tokens))
    data = _RandomPairs(width, [SampleStates("row", text, text)] * config.batch_size)
    work = partial(train_funnel, data, {"row": torch.randn(32)}, config, 0, backbone.model.device)
    return work, footprint.funnel(width, config, tokens)


def _encoder(stages: Stages) -> tuple[Peak, Peak]:
    """The default encoder by itself. The weights are its own."""
    backbone = stages.backbone
    config = resolve_model(EncoderConfig.parse(backbone.config.model_dump(include={"device", "dtype"})))
    encoder, device = load_encoder(config), backbone.model.device
    texts = [row.question for row in full_rows(backbone, config.batch_size)]
    tokens = encoder.preprocess(texts)["input_ids"].shape[1]
    sizes = footprint.ModelSizes.of(
        BackboneConfig.parse(config.model_dump(include={"model", "revision", "dtype"})), False
    )
    weights = sizes.weights
    return (
        Peak(
            weight_bytes(encoder), added_peak(partial(encode, encoder, texts, config.batch_size), device)[0]
        ),
        Peak(weights, footprint.encoder(sizes, config.batch_size, tokens) - weights),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["HuggingFaceTB/SmolLM2-135M-Instruct"], metavar="MODEL")
    parser.add_argument("--tokens", type=int, nargs="+", default=[128, 512], help="per row, with its answer")
    parser.add_argument("--rows", type=int, default=2, help="per batch")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--dtype", choices=["auto", "float32", "bfloat16"], default="auto")
    parser.add_argument("--quantization", choices=["none", "nf4"], default="none")
    options = parser.parse_args()
    if min(options.tokens) < 64 or options.rows < 1:
        parser.error("--tokens must be 64 or more, and --rows 1 or more.")

    print(f"Peak MB on {describe(choose_device('auto'))}")
    gc.freeze()  # each measurement collects garbage first
    worst = 0.0
    for model in options.models:
        for tokens in options.tokens:
            limits = {"max_tokens": tokens - tokens // 8, "max_answer_tokens": tokens // 8}
            precision = {"dtype": options.dtype, "quantization": options.quantization}
            config = resolve_model(BackboneConfig.parse({"model": model} | limits | precision))
            print(f"\n{model} in {config.dtype}, {options.rows} rows of {tokens} tokens")
            print(f"{'':<20}{'measured':>10}{'estimate':>10}{'error':>7}  above the weights")
            with TemporaryDirectory() as folder:
                for name, found, estimate in compare(config, options.rows, options.stages, Path(folder)):
                    whole, above = (
                        _columns(found.total, estimate.total),
                        _columns(found.above, estimate.above),
                    )
                    print(f"{name:<20}{whole}{above}", flush=True)
                    worst = max(worst, abs(estimate.total / found.total - 1))
    if worst > TOLERANCE:
        raise SystemExit(f"An estimate is {worst:.0%} off, and {TOLERANCE:.0%} is allowed.")


def _columns(measured: int, estimate: int) -> str:
    return f"{measured / 1e6:>10.0f}{estimate / 1e6:>10.0f}{estimate / measured - 1:>+7.0%}"


if __name__ == "__main__":
    main()
