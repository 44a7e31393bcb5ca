"""Load the data and model given on a benchmark's command line."""

import argparse

from flows.config_file import PRESETS
from router_core import Sample, read_samples
from router_core.backbone.config import BackboneConfig
from router_core.backbone.model import Backbone, load_backbone
from router_core.backbone.resolve import resolve_model


def parse_workload(description: str | None) -> tuple[list[Sample], Backbone, int]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", nargs="?", default=PRESETS / "demo.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layer", type=int, default=14)
    arguments = parser.parse_args()
    backbone = load_backbone(resolve_model(BackboneConfig(model=arguments.model)))
    return read_samples(arguments.data), backbone, arguments.layer


def tolerance(backbone: Backbone) -> float:
    return 1e-3 if backbone.config.dtype == "float32" else 0.2
