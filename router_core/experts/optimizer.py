"""One optimiser step: AdamW, whose state a trunk hands on to its branches, and a batch's gradients."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint

from router_core.backbone.model import Backbone
from router_core.experts.config import LoraSettings
from router_core.experts.examples import Example, own_parts
from router_core.experts.fused_lora import fused_lora
from router_core.experts.loss import reply_losses
from router_core.experts.lower_states import LowerStates
from router_core.experts.replacing import replaced_forwards
from router_core.memory import AdaptiveBatchSize, is_out_of_memory, release_memory
from router_core.team import TEAM

logger = logging.getLogger(__name__)

OPTIMIZER = "optimizer.safetensors"


def new_optimizer(backbone: Backbone, settings: LoraSettings, momentum: float = 0.9) -> torch.optim.Optimizer:
    parameters = list(_trainable(backbone).values())
    return torch.optim.AdamW(
        parameters, settings.learning_rate, (momentum, 0.999), weight_decay=0, fused=True
    )


def save_optimizer(backbone: Backbone, optimizer: torch.optim.Optimizer, folder: Path) -> None:
    state = {
        f"{name}/{part}": value
        for name, parameter in _trainable(backbone).items()
        for part, value in optimizer.state[parameter].items()
    }
    save_file(state, folder / OPTIMIZER)


def branch_optimizer(
    backbone: Backbone, settings: LoraSettings, trunk: Path, has_momentum: bool
) -> Optimizer:
    """With the trunk's estimate of each gradient's size, if it has one. A bundle's trunk has none.

    Momentum spreads a batch's update over the next ten steps or so. A cluster's branch has none, because it
    may end before that, with most of its rows unlearned.
    """
    optimizer = new_optimizer(backbone, settings, momentum=0.9 if has_momentum else 0.0)
    if (trunk / OPTIMIZER).exists():
        saved = load_file(trunk / OPTIMIZER)
        state = {
            number: {part: saved[f"{name}/{part}"] for part in ("step", "exp_avg", "exp_avg_sq")}
            for number, name in enumerate(_trainable(backbone))
        }
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    return optimizer


def _trainable(backbone: Backbone) -> dict[str, Tensor]:
    return {name: value for name, value in backbone.model.named_parameters() if value.requires_grad}


class Gradients:
    """When memory runs out, it first splits the batch further, and then turns on gradient checkpointing."""

    def __init__(
        self, backbone: Backbone, settings: LoraSettings, optimizer: Optimizer, lower: LowerStates | None
    ) -> None:
        self._backbone, self._settings, self._optimizer, self._lower = backbone, settings, optimizer, lower
        self._micro_batch = AdaptiveBatchSize(settings.batch_size, "examples")
        self._checkpointing = settings.starts_with_checkpointing(backbone.config)

    def compute(self, batch: Sequence[Example]) -> float:
        """Set the weights' gradients, and return the mean loss per answer token.

        Each member of the team fits its share into its own memory, and they meet only at the end.
        """
        seed = int(torch.randint(2**62, ()))
        loss = self._fitted(partial(self._backward, batch, seed))
        torch.manual_seed(seed + 1)  # the next step must not depend on what this member drew
        return TEAM.get().add_up(self._optimizer.param_groups[0]["params"], loss)

    def _fitted(self, backward: Callable[[int], float]) -> float:
        try:
            return self._micro_batch.run(backward)
        except RuntimeError as error:
            if not is_out_of_memory(error) or self._checkpointing:
                raise
            if self._settings.gradient_checkpointing is False:
                logger.warning("One example does not fit in memory. Set experts.gradient_checkpointing=true.")
                raise
        release_memory()
        logger.warning("Out of memory with one example per batch: turning on gradient checkpointing.")
        self._checkpointing, self._micro_batch.size = True, self._settings.batch_size
        return self._fitted(backward)

    def _backward(self, batch: Sequence[Example], seed: int, size: int) -> float:
        self._optimizer.zero_grad()
        tokens, total = sum(len(example.learned) for example in batch), 0.0
        longest = max(len(example.ids) for example in batch)
        with self._backbone.packed(), fused_lora(self._backbone.model, longest), self._recomputing():
            for part in own_parts(batch, size, self._backbone.config.batch_tokens):
                torch.manual_seed(seed)  # for dropout
                loss = reply_losses(self._backbone, part, self._lower).sum() / tokens
                loss.backward()
                total += loss.item()
        return total

    def _recomputing(self) -> AbstractContextManager[None]:
        """Unlike transformers' own switch, this needs no support from the model's class."""
        blocks = self._backbone.blocks if self._checkpointing else ()
        return replaced_forwards({b: partial(checkpoint, b.forward, use_reentrant=False) for b in blocks})
