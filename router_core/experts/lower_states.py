"""Run the frozen lower blocks only once per example, however often a branch trains or validates on it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from router_core.backbone.model import Backbone
from router_core.backbone.packing import Packing
from router_core.backbone.prompts import Prompt
from router_core.backbone.states import read_states
from router_core.experts.replacing import replaced_forwards

_MAX_BYTES = 2**31  # of main memory; examples that no longer fit are computed each time


class LowerStates:
    """A cache of the states that enter `first_block`. The blocks below it must stay frozen."""

    def __init__(self, backbone: Backbone, first_block: int, max_bytes: int = _MAX_BYTES) -> None:
        self._backbone, self._first_block, self._free_bytes = backbone, first_block, max_bytes
        self._cache: dict[tuple[int, ...], Tensor] = {}

    @contextmanager
    def in_place_of_blocks(self, sequences: Sequence[list[int]], packing: Packing) -> Iterator[None]:
        """Inside this context the lower blocks compute nothing, and return the states of this batch."""
        padded = pad_sequence(self._states(sequences), batch_first=True).to(packing.owners.device)
        states = padded.flatten(0, 1)[packing.owners].unflatten(0, packing.input_ids.shape)
        blocks = self._backbone.blocks[: self._first_block]
        with replaced_forwards(dict.fromkeys(blocks, lambda *_, **__: states)):
            yield

    @torch.no_grad()
    def is_exact(self) -> bool:
        """Not if the lower blocks pass on more than their states, such as Gemma 4's shared keys."""
        backbone, sequences = self._backbone, [self._backbone.prompter.tokenizer.encode("Is it exact?")]
        packing = backbone.pack(sequences)
        with backbone.packed():
            expected = backbone.model(**packing.model_inputs()).logits
            try:
                with self.in_place_of_blocks(sequences, packing):
                    found = backbone.model(**packing.model_inputs()).logits
            except (KeyError, IndexError, TypeError, ValueError, RuntimeError):
                return False
            finally:
                self._cache.clear()  # these states are from before the trunk was attached
        return found.shape == expected.shape and bool((found - expected).norm() <= 1e-2 * expected.norm())

    def _states(self, sequences: Sequence[list[int]]) -> list[Tensor]:
        keys, layer = [tuple(sequence) for sequence in sequences], self._first_block - 1
        missing = [key for key in dict.fromkeys(keys) if key not in self._cache]
        prompts = [Prompt(list(key), slice(0, len(key)), "") for key in missing]
        texts = read_states(self._backbone, prompts, [layer])[layer]
        fresh = {key: text.states for key, text in zip(missing, texts, strict=True)}
        for key, states in fresh.items():
            if states.nbytes <= self._free_bytes:
                self._cache[key] = states
                self._free_bytes -= states.nbytes
        return [fresh[key] if key in fresh else self._cache[key] for key in keys]
