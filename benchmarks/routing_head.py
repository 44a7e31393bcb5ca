"""Time pooling and the routing head for one prompt, at Llama-3.1-8B's size with random weights.

This needs only torch and NumPy, and none of the project's other dependencies.
"""

from collections.abc import Callable
from functools import partial

import torch

from benchmarks.timing import describe, median_seconds
from router_core.backbone.tokens import TokenBatch, TokenStates
from router_core.partition.head import NoveltyVectors, RoutingHead
from router_core.pooling.folded import FoldedFunnel
from router_core.pooling.funnel import Funnel
from router_core.pooling.pooler import Pooler
from router_core.pooling.poolers import find_pooler

WIDTH, TRAINING_ROWS, K, ROUNDS = 4096, 56_000, 8, 21
Pool = Callable[[TokenBatch], torch.Tensor]


def random_head(width: int, state_width: int = WIDTH, rows: int = TRAINING_ROWS) -> RoutingHead:
    points = torch.randn(rows, min(width, 256))
    votes = torch.eye(K)[torch.randint(K, (rows,))]
    voting_tensors = (
        torch.zeros(width),
        torch.randn(width, points.shape[1]),
        points,
        points.square().sum(dim=1),
        votes,
    )
    novelty_tensors = torch.zeros(state_width), torch.randn(state_width, state_width), torch.ones(2)
    return RoutingHead(*voting_tensors, *novelty_tensors, threshold=torch.tensor(torch.inf))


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
            seconds = [median_seconds(partial(route, pool, head, prompt), ROUNDS) for prompt in prompts]
            print(f"{name:<14}" + "".join(f"{1000 * own:>10.3f}" for own in seconds))


if __name__ == "__main__":
    main()
