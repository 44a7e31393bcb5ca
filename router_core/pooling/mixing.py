"""One vector for a conversation, from those of its turns."""

from collections.abc import Iterable

from torch import Tensor
from torch.nn import functional as F


def mix_turns(vectors: Tensor, shares: Iterable[float]) -> Tensor:
    """From [turns, width] to [width]. Only the directions count, so that each turn has exactly its share."""
    return F.normalize(vectors.new_tensor([*shares]) @ F.normalize(vectors, dim=1), dim=0)
