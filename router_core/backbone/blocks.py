"""Look into a transformer block of any model family: its output, and the linear layers that LoRA adapts."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

BlockOutput = Tensor | tuple[Tensor, ...]

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "down_proj", "gate_proj")
Linears = dict[str, tuple[int, int]]  # by path within a block: the numbers of inputs and outputs

# The routed experts of a mixture see only some tokens, so no engine of ours can give each token its adapter.
ROUTED = re.compile(r"(^|\.)experts\.")
# Small layers that steer a block. Most engines have no LoRA for them.
_STEERING = re.compile(r"(^|\.)(gate|router|shared_expert_gate|altup|laurel|indexer|per_layer_\w+)(\.|$)")


class StopForward(Exception):
    """Raised to stop the forward pass once the last requested block has run."""


def block_tensor(output: BlockOutput) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


def block_states(output: BlockOutput) -> Tensor:
    """A block's output as a [tokens, d] tensor. Of Gemma 3n's several streams, the first is the main one."""
    states = block_tensor(output)
    return (states[0] if states.ndim == 4 else states).flatten(0, 1)


def linear_layers(block: torch.nn.Module) -> Linears:
    """Those that an adapter may have."""
    found = {}
    for path, module in block.named_modules():
        owner, _, name = path.rpartition(".")
        # Mamba's kernels read the weights of its other layers directly, and would bypass an adapter.
        bypassed = "Mamba" in type(block.get_submodule(owner)).__name__ and name != "in_proj"
        if bypassed or ROUTED.search(path) or _STEERING.search(path):
            continue
        if isinstance(module, torch.nn.Linear):
            found[path] = module.in_features, module.out_features
        elif isinstance(module, Conv1D):
            found[path] = module.nx, module.nf
    return found


def is_llama_like(blocks: Sequence[Linears]) -> bool:
    """Whether every block has the seven `PROJECTIONS`, in its attention and in a dense MLP."""
    return all({path.partition(".")[2] for path in linears} >= set(PROJECTIONS) for linears in blocks)


def adapted_layers(blocks: Sequence[Linears]) -> list[Linears]:
    """Those that a new adapter gets, per block."""
    if not is_llama_like(blocks):
        return list(blocks)
    return [{p: size for p, size in own.items() if p.rpartition(".")[2] in PROJECTIONS} for own in blocks]
