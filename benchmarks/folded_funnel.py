"""Time the folded Funnel against the unfolded one, at the paper's width, on one prompt of 1,024 tokens."""

from statistics import median

import torch

from benchmarks.timing import report, require_agreement, timed
from router_core.backbone.resolve import choose_device
from router_core.backbone.tokens import TokenBatch, TokenStates
from router_core.pooling.folded import FoldedFunnel
from router_core.pooling.funnel import Funnel

WIDTH, TOKENS, ROUNDS = 4096, 1024, 15


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    device = choose_device("auto")
    literal = Funnel(WIDTH, WIDTH).to(device)
    folded = FoldedFunnel(literal)
    tokens = TokenBatch.of([TokenStates(10 * torch.randn(TOKENS, WIDTH), torch.ones(TOKENS))], device)

    sides = [lambda: literal(tokens.states, tokens.real)[-1][:, 0], lambda: folded(tokens)]
    error = require_agreement(sides[1](), sides[0](), 1e-4)
    slow, fast = zip(*([timed(side)[0] for side in sides] for _ in range(ROUNDS)), strict=True)
    report(
        f"Funnel of width {WIDTH} on {TOKENS} tokens, median of {ROUNDS}",
        device,
        median(slow),
        median(fast),
        error,
    )


if __name__ == "__main__":
    main()
