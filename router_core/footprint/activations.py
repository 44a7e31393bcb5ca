"""The bytes that one block needs for one forward pass. Each term is a tensor that the code holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, Self

from router_core.backbone.attention import QUERIES_PER_CALL, SHORT_SEQUENCE
from router_core.backbone.batching import LONG_PREFIX
from router_core.data.prefixes import shared_length
from router_core.footprint.sizes import DELTA_CHUNK, Attention, Block, ModelSizes, Recurrence

FLOAT = 4

Adapter = Literal["peft", "bank"] | None


@dataclass(frozen=True)
class Pass:
    """The sizes of one forward pass, in tokens."""

    tokens: int
    """What the linear layers get."""
    queries: int
    """What attention gets, with padding."""
    keys: int
    longest: int

    @property
    def chunked(self) -> int:
        return self.tokens * (self.longest + -self.longest % DELTA_CHUNK) // self.longest

    @classmethod
    def padded(cls, rows: int, longest: int) -> Self:
        tokens = rows * longest
        return cls(tokens, tokens, tokens, longest)

    @classmethod
    def of(cls, model: ModelSizes, sequences: Sequence[list[int]]) -> Self:
        """As `Backbone.pack` lays them out."""
        rows, longest, total = len(sequences), max(map(len, sequences)), sum(map(len, sequences))
        if not model.packs:
            return cls.padded(rows, longest)
        shared = sum(shared_length(*pair) for pair in pairwise(sorted(sequences)))
        if shared > LONG_PREFIX * rows:
            return cls(total - shared, total - shared, total, longest)
        return cls(total - shared, rows * longest, rows * longest, longest)


def passing(
    model: ModelSizes, block: Block, size: Pass, adapter: Adapter = None, all_scores: bool = False
) -> int:
    """The peak without gradients. With `all_scores`, the whole attention matrix is built."""
    number, width, mixer = model.number, model.architecture.width, block.mixer
    inner = block.mlp_inner
    mlp = (block.mlp_up + inner) * number  # the activated gate, the up projection, and their product
    if adapter:  # in float32 beside the first two: PEFT has the update and the sum, the bank only the update
        floats = inner * (2 if adapter == "peft" else 1) + width * (
            number != FLOAT
        )  # and a copy of the input
        mlp = max(mlp, block.mlp_up * number + floats * FLOAT)
    # A mixture has each token once per expert: its input, three inner tensors, and two orders of its output.
    mlp = max(mlp, block.routed * (3 * width + 3 * block.routed_inner) * number)

    mixing = size.tokens * block.mixed * number
    if isinstance(mixer, Recurrence):
        mixing += size.chunked * mixer.at_once * FLOAT
    else:
        mixing += 2 * (size.queries * mixer.queries + size.keys * mixer.keys) * number
        if all_scores or not mixer.fused:  # the products, and two steps of the softmax, or three of another
            share = 1 if all_scores else min(1, QUERIES_PER_CALL / size.longest)
            mixing += int(
                share * size.queries * size.longest * mixer.heads * (number + (3 - mixer.fused) * FLOAT)
            )
    stream = size.tokens * width * number  # the embeddings, the block's input, and its normed copy
    return 3 * stream + max(mixing, stream + size.tokens * mlp) + _dequantized(model, block)


def kept(model: ModelSizes, block: Block, size: Pass, rank: int, dropout: float) -> int:
    """What a block with LoRA keeps for the backward pass."""
    number, width, mixer = model.number, model.architecture.width, block.mixer
    # A norm keeps its input in float32. LoRA keeps its low rank, and its input, which layers share.
    per_token: float = block.normed * FLOAT + (width + rank * len(block.adapted)) * number
    if block.mlp_up:  # its input, the outputs of gate and up, the activated gate, and the product
        per_token += (width + 2 * block.mlp_up) * number
    per_token += block.routed * (2 * width + 4 * block.routed_inner) * number
    if dropout:  # a CPU keeps the index of each dropped input, and a GPU a mask
        per_token += sum(block.adapted) * (8 * dropout if model.on_cpu else 1)
    if isinstance(mixer, Recurrence):
        return int(size.tokens * (per_token + 2 * block.mixed * number)) + size.chunked * mixer.kept * FLOAT
    return int(size.tokens * (per_token + mixer.queries * number)) + _kept_by_attention(model, mixer, size)


def backward(model: ModelSizes, block: Block, size: Pass) -> int:
    """What the backward pass through a block adds: two gradients of its widest tensor, and of the stream."""
    widest = max(block.mlp_inner, block.routed * max(block.routed_inner, model.architecture.width))
    largest = size.tokens * widest * model.number
    if isinstance(block.mixer, Attention) and not block.mixer.fused:
        largest = max(largest, size.queries * min(size.longest, QUERIES_PER_CALL) * block.mixer.heads * FLOAT)
    if isinstance(block.mixer, Attention):
        largest = max(largest, _short_scores(model, block.mixer, size))
    return 2 * (largest + size.tokens * model.architecture.width * model.number) + _dequantized(model, block)


def cached(model: ModelSizes, tokens: int, windows: bool = False) -> int:
    """One sequence's cache in all blocks. With `windows`, a block drops the tokens outside its window."""

    def of(mixer: Attention | Recurrence) -> int:
        if isinstance(mixer, Recurrence):
            return mixer.state * FLOAT
        length = min(tokens, mixer.window or tokens) if windows else tokens
        return 2 * length * mixer.keys * model.number * mixer.has_cache

    return sum(of(block.mixer) for block in model.blocks)


def _kept_by_attention(model: ModelSizes, mixer: Attention, size: Pass) -> int:
    """Queries, keys, values, and either the output or the attention matrix."""
    if not mixer.fused:
        seen = min(
            size.longest,
            (size.longest + QUERIES_PER_CALL) // 2,
            (mixer.window or size.longest) + QUERIES_PER_CALL,
        )
        scores = size.queries * seen * mixer.heads * (2 * FLOAT + model.number % FLOAT)
        return (size.queries + 2 * size.keys) * mixer.queries * model.number + scores
    if scores := _short_scores(model, mixer, size):
        return (size.queries * mixer.queries + 2 * size.keys * mixer.keys) * model.number + scores
    number = FLOAT if model.on_cpu and model.packs else model.number
    masked = size.queries != size.keys or (mixer.window or size.longest) < size.longest
    repeats_keys = not model.on_cpu and (masked or number == FLOAT)
    return (
        2
        * (size.queries * mixer.queries + size.keys * (mixer.queries if repeats_keys else mixer.keys))
        * number
    )


def _short_scores(model: ModelSizes, mixer: Attention, size: Pass) -> int:
    """On a CPU in bfloat16, training writes out the attention matrix of short sequences."""
    plain = mixer.fused and size.queries == size.keys and (mixer.window or size.longest) >= size.longest
    written = (
        model.on_cpu and model.packs and model.number != FLOAT and plain and size.longest <= SHORT_SEQUENCE
    )
    return written * size.queries * size.longest * mixer.heads * model.number


def _dequantized(model: ModelSizes, block: Block) -> int:
    """A quantised layer is unpacked for each product."""
    return block.largest_linear * model.number * model.quantized
