"""What the in-model pooling methods read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


@dataclass(frozen=True)
class TokenStates:
    """The pooled span of one text at one layer."""

    states: Tensor  # [T, d]
    received: Tensor  # [T]: the attention on each token, averaged over heads and the prompt's queries


class Pair(NamedTuple):
    sample_id: str
    question: TokenStates
    answer: TokenStates


@dataclass(frozen=True)
class TokenBatch:
    """Padded spans in float32: a first token's norm can be 150 times the others', so sums need the bits."""

    states: Tensor  # [B, T, d], zero at padding
    received: Tensor  # [B, T], zero at padding
    real: Tensor  # [B, T], false at padding

    @classmethod
    def of(cls, texts: Sequence[TokenStates], device: torch.device | str = "cpu") -> Self:
        states = pad_sequence([text.states for text in texts], batch_first=True)
        received = pad_sequence([text.received for text in texts], batch_first=True)
        real = torch.arange(states.shape[1]) < torch.tensor([len(text.states) for text in texts])[:, None]
        return cls(states.to(device).float(), received.to(device), real.to(device))
