"""The token states that pooling methods take as input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


@dataclass(frozen=True)
class TokenStates:
    """The hidden states of one text's span (the tokens to pool) at one layer."""

    states: Tensor  # [T, d]
    received: Tensor  # [T]: the attention each token receives, averaged over heads and the prompt's queries


class SampleStates(NamedTuple):
    """The states of a sample's question and of its answer."""

    sample_id: str
    question: TokenStates
    answer: TokenStates


@dataclass(frozen=True)
class TokenBatch:
    """A padded batch of spans.

    It is float32 because sums need the precision: a first token's norm can be 150 times that of the others.
    """

    states: Tensor  # [B, T, d], zero at padding
    received: Tensor  # [B, T], zero at padding
    real: Tensor  # [B, T], false at padding

    @classmethod
    def of(cls, texts: Sequence[TokenStates], device: torch.device | str = "cpu") -> Self:
        states = pad_sequence([text.states for text in texts], batch_first=True)
        received = pad_sequence([text.received for text in texts], batch_first=True)
        real = torch.arange(states.shape[1]) < torch.tensor([len(text.states) for text in texts])[:, None]
        return cls(states.to(device).float(), received.to(device), real.to(device))
