"""Time pooling and the routing head for one prompt, at Llama-3.1-8B's size with random weights.

This needs only torch and NumPy, and none of the project's other dependencies.
"""

from collections.abc import Callable
from functools import partial
from statistics import median

import torch

from benchmarks.timing import describe, timed
from router_core.backbone.tokens import TokenBatch, TokenStates
from router_core.partition.head import NoveltyVectors, RoutingHead
from router_core.pooling.folded import FoldedFunnel
from router_core.pooling.funnel import Funnel
from router_core.pooling.pooler import Pooler
from router_core.pooling.poolers import find_pooler

WIDTH, TRAINING_ROWS, K, ROUNDS = 4096, 56_000, 8, 21
Pool = Callable[[TokenBatch], torch.Tensor]


def random_head(width: int) -> RoutingHead:
    points = torch.randn(TRAINING_ROWS, min(width, 256))
    votes = torch.eye(K)[torch.randint(K, (TRAINING_ROWS,))]
    voting_tensors = (
        torch.zeros(width),
        torch.randn(width, points.shape[1]),
        points,
        points.square().sum(dim=1),
        votes,
    )
    novelty_tensors = torch.zeros(WIDTH), torch.randn(WIDTH, WIDTH), torch.ones(2), torch.tensor(1.0)
    return RoutingHead(*voting_tensors, *novelty_tensors)


def route(pool: Pool, head: RoutingHead, tokens: TokenBatch) -> int:
    return int(head(pool(tokens), NoveltyVectors.average(tokens)).cluster)


@torch.no_grad()
def main() -> None:
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    lengths = (17, 256, 1024)
    prompts = [TokenBatch.of([TokenStates(torch.randn(n, WIDTH), torch.rand(n))], device) for n in lengths]
    print(f"Pooling + head in float32, median ms of {ROUNDS}, on {describe(device)}")
    print(f"{'tokens':<14}" + "".join(f"{n:>10}" for n in lengths))
    with device:
        poolers: dict[str, tuple[Pool, int]] = {
            name: (Pooler(find_pooler(name)), WIDTH) for name in ("average", "attention")
        }
        poolers |= {f"funnel {width}": (FoldedFunnel(Funnel(WIDTH, width)), width) for width in (128, WIDTH)}
        for name, (pool, width) in poolers.items():
            head = random_head(width)
            seconds = [
                [timed(partial(route, pool, head, p))[0] for _ in range(ROUNDS + 3)][3:] for p in prompts
            ]
            print(f"{name:<14}" + "".join(f"{1000 * median(times):>10.3f}" for times in seconds))


if __name__ == "__main__":
    main()
