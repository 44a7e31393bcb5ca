"""What the model has computed for the tokens of one sequence."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(eq=False)
class Past:
    """Each part is a tensor [..., tokens, D], such as the keys of one block."""

    length: int = 0
    parts: dict[Hashable, Tensor] = field(default_factory=dict)

    def extend(self, name: Hashable, new: Tensor) -> Tensor:
        """Return the whole part. It is a copy, so it does not keep the batch of `new` in memory."""
        old = self.parts.get(name, new[..., :0, :])
        self.parts[name] = torch.cat([old, new], dim=-2)
        return self.parts[name]
