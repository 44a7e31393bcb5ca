"""Split a model's forward pass at its output layer, so that logits can be computed a few tokens at a time."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor

from router_core.backbone.blocks import StopForward
from router_core.backbone.model import Backbone
from router_core.backbone.packing import Packing
from router_core.experts.replacing import replaced_forwards

OutputLayer = Callable[[Tensor], Tensor]  # from states [tokens, d] to float32 logits [tokens, vocabulary]


def run_blocks(backbone: Backbone, packing: Packing) -> tuple[Tensor, OutputLayer]:
    """Return the states [slots, d] that enter the output layer, and the rest of the forward pass.

    Families scale or cap their logits in their own ways. So the rest is the model's own forward pass once
    more, in which the decoder only repeats its result.
    """
    model, inputs, seen = backbone.model, packing.model_inputs(), dict[str, Any]()
    decoder = model.get_submodule(backbone.architecture.blocks.rpartition(".")[0])
    head = model.get_output_embeddings()

    def stop(_: Any, arguments: tuple[Tensor, ...]) -> None:
        seen["states"] = arguments[0]
        raise StopForward

    def output_layer(states: Tensor) -> Tensor:
        with (
            replaced_forwards({decoder: lambda *_, **__: seen["decoded"]} if "decoded" in seen else {}),
            head.register_forward_pre_hook(lambda *_: states[None], prepend=True),
        ):
            return model(**inputs).logits[0].float()

    with (
        decoder.register_forward_hook(lambda _, __, output: seen.update(decoded=output)),
        head.register_forward_pre_hook(stop, prepend=True),
        suppress(StopForward),
    ):
        model(**inputs)
    return seen["states"].flatten(0, 1), output_layer
