"""Average pooling (eq. 1 of the paper)."""

from torch import Tensor


def average_pool(states: Tensor, mask: Tensor) -> Tensor:
    """The mean over the tokens that are not padding."""
    return states.sum(dim=1) / mask.sum(dim=1, keepdim=True)
