"""The table of poolers. To add one, write a file in this folder and a line in `POOLERS`.

A pooler turns the hidden states of B prompts into one vector per prompt:

    def my_pool(states: Tensor, mask: Tensor) -> Tensor:  # [B, T, d] and [B, T] to [B, any width]

`states` is float32 and zero at padding, where `mask` is false. A third parameter named `attention` [B, T]
gets the attention that each token received.

A pooler with weights is a class. Its static method `fit(examples, seed)` reads pairs of a training
question's states [T, d] and its target vector, and returns the weights as a dict of tensors. The
constructor takes that dict, and the instance is called like the function above.

A config selects a pooler in `representations`. docs/python.md has examples, and says how to develop one.
"""

from router_core.extensions import Extension, find_extension

POOLERS = {
    "average": "router_core.pooling.poolers.average:average_pool",
    "attention": "router_core.pooling.poolers.attention:attention_pool",
    "funnel": "router_core.pooling.poolers.funnel:FunnelPooler",
}


def find_pooler(choice: str) -> Extension:
    return find_extension("pooler", choice, POOLERS)


def has_weights(pooler: Extension) -> bool:
    return isinstance(pooler.load(), type)
