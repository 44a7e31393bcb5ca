"""How the Funnel's targets and the routing head grow from 30,000 to 300,000 rows, on random vectors."""

import time
from statistics import median

import numpy as np
import torch

from router_core.partition.config import RoutingConfig
from router_core.partition.head import NoveltyVectors, RoutingHead
from router_core.pooling.config import FunnelConfig
from router_core.pooling.targets import content_targets

SIZES = (30_000, 300_000)
ENCODER_WIDTH, STATE_WIDTH, K = 384, 576, 8  # of MiniLM and SmolLM2-135M


def target_seconds(rows: int) -> float:
    sides = list(np.random.default_rng(0).standard_normal((2, rows, ENCODER_WIDTH), dtype=np.float32))
    started = time.process_time()
    content_targets(sides, [None] * rows, np.ones(rows, bool), neighbor_rows=FunnelConfig().neighbor_rows)
    return time.process_time() - started


def fit_head(rows: int) -> RoutingHead:
    vectors, votes = torch.randn(rows, FunnelConfig().width), torch.eye(K)[torch.randint(K, (rows,))]
    novelty = NoveltyVectors.whole(torch.randn(rows, STATE_WIDTH))
    return RoutingHead.fit(vectors, votes, novelty, novelty[:1000], 0.03, RoutingConfig().head_rows)


def route_milliseconds(head: RoutingHead) -> float:
    inputs = torch.randn(1, FunnelConfig().width), NoveltyVectors.whole(torch.randn(1, STATE_WIDTH))
    started = time.perf_counter()
    head(*inputs)
    return 1000 * (time.perf_counter() - started)


def main() -> None:
    torch.manual_seed(0)
    heads = [fit_head(rows) for rows in SIZES]
    alternating = [[route_milliseconds(head) for head in heads] for _ in range(200)]
    figures = {
        "head, ms per prompt": [median(times) for times in zip(*alternating, strict=True)],
        "head, MB": [sum(tensor.nbytes for tensor in head.tensors().values()) / 1e6 for head in heads],
        "targets, CPU seconds": [target_seconds(rows) for rows in SIZES],
    }
    for name, (small, large) in figures.items():
        print(f"{name}: {small:.2f} -> {large:.2f} ({large / small:.2f}x)")


if __name__ == "__main__":
    main()
