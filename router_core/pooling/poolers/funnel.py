"""Funnel pooling. It has no `fit`, because `funnel_training` trains it, with checkpoints and curves."""

from torch import Tensor

from router_core.pooling.folded import FoldedFunnel
from router_core.pooling.funnel import Funnel


class FunnelPooler:
    def __init__(self, weights: dict[str, Tensor]) -> None:
        self._funnel = FoldedFunnel(Funnel.from_weights(weights))

    def __call__(self, states: Tensor, mask: Tensor) -> Tensor:
        return self._funnel.pool(states, mask)
