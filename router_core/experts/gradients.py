"""Compute a batch's gradient within the memory that there is."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial

from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint

from router_core.backbone.model import Backbone
from router_core.experts.config import LoraSettings
from router_core.experts.examples import Example, in_parts
from router_core.experts.fused_lora import fused_lora
from router_core.experts.loss import reply_losses
from router_core.experts.lower_states import LowerStates
from router_core.experts.replacing import replaced_forwards
from router_core.memory import AdaptiveBatchSize, is_out_of_memory, release_memory

logger = logging.getLogger(__name__)


class Gradients:
    """When memory runs out, it first splits the batch further, and then turns on gradient checkpointing."""

    def __init__(
        self, backbone: Backbone, settings: LoraSettings, optimizer: Optimizer, lower: LowerStates | None
    ) -> None:
        self._backbone, self._settings, self._optimizer, self._lower = backbone, settings, optimizer, lower
        self._micro_batch = AdaptiveBatchSize(settings.batch_size, "examples")
        self._checkpointing = settings.starts_with_checkpointing(backbone.config)

    def compute(self, batch: Sequence[Example]) -> float:
        """Set the weights' gradients, and return the mean loss per answer token."""
        try:
            return self._micro_batch.run(partial(self._backward, batch))
        except RuntimeError as error:
            if not is_out_of_memory(error) or self._checkpointing:
                raise
            if self._settings.gradient_checkpointing is False:
                logger.warning("One example does not fit in memory. Set experts.gradient_checkpointing=true.")
                raise
        release_memory()
        logger.warning("Out of memory with one example per batch: turning on gradient checkpointing.")
        self._checkpointing, self._micro_batch.size = True, self._settings.batch_size
        return self.compute(batch)

    def _backward(self, batch: Sequence[Example], size: int) -> float:
        self._optimizer.zero_grad()
        tokens, total = sum(len(example.learned) for example in batch), 0.0
        with self._backbone.packed(), fused_lora(self._backbone.model), self._recomputing():
            for part in in_parts(batch, size, self._backbone.config.batch_tokens):
                loss = reply_losses(self._backbone, part, self._lower).sum() / tokens
                loss.backward()
                total += loss.item()
        return total

    def _recomputing(self) -> AbstractContextManager[None]:
        """Unlike transformers' own switch, this needs no support from the model's class."""
        blocks = self._backbone.blocks if self._checkpointing else ()
        return replaced_forwards({b: partial(checkpoint, b.forward, use_reentrant=False) for b in blocks})
