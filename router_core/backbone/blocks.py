"""What a hook on a transformer block needs."""

from torch import Tensor

BlockOutput = Tensor | tuple[Tensor, ...]


class StopForward(Exception):
    """Raised to stop the forward pass once the last requested block has run."""


def block_tensor(output: BlockOutput) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


def block_states(output: BlockOutput) -> Tensor:
    """A block's output as a [tokens, d] tensor. Of Gemma 3n's several streams, the first is the main one."""
    states = block_tensor(output)
    return (states[0] if states.ndim == 4 else states).flatten(0, 1)
