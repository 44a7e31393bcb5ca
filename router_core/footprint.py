"""Each stage's peak memory in bytes, above the backbone's weights. No weights are loaded.

One size does most of the work: the inputs and outputs of a block's linear layers, per token. A forward pass
holds them for one block at a time, and training keeps them for every block. `benchmarks/memory.py` compares
the results with measured peaks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import torch

from router_core.backbone.architecture import SOFTMAX_ATTENTION, Architecture, read_architecture, skeleton
from router_core.backbone.attention import QUERIES_PER_CALL, SHORT_SEQUENCE
from router_core.backbone.batching import batches_by_prefix, in_batches
from router_core.backbone.blocks import ROUTED
from router_core.backbone.config import BackboneConfig
from router_core.backbone.quantization import weight_bytes
from router_core.data.prefixes import shared_length
from router_core.experts.config import LoraSettings
from router_core.experts.examples import Example
from router_core.experts.loss import MAX_LOGITS
from router_core.inference.past import Past
from router_core.inference.prefix_cache import BATCH_CACHE_MB
from router_core.inference.slabs import Slabs
from router_core.inference.weight_copies import MOST_WEIGHTS
from router_core.pooling.config import FunnelConfig

Sequences = Sequence[list[int]]

_FLOAT = 4
_SCORE = 3 * _FLOAT  # an attention score that is written out: the product, and two steps of the softmax
_FUNNEL_ROWS = 16  # per forward pass


@dataclass(frozen=True)
class ModelSizes:
    architecture: Architecture
    weights: int
    """In bytes."""
    number: int
    """The bytes of one number in the model's dtype."""
    activations: int
    """The inputs and outputs of an average block's linear layers, per token."""
    recurrent: float
    """The share of blocks without softmax attention."""
    heads: int
    writes_scores: bool
    """With soft-capping or attention sinks, no fused attention kernel applies."""
    cached: int
    """The bytes of one token's keys and values, in all blocks."""
    vocabulary: int
    on_cpu: bool

    @classmethod
    def of(cls, config: BackboneConfig, on_cpu: bool) -> Self:
        """`config` must have been through `resolve_model`."""
        model, architecture = skeleton(config), read_architecture(config)
        blocks, text = model.get_submodule(architecture.blocks), model.config.get_text_config()
        number, width, depth = getattr(torch, config.dtype).itemsize, architecture.width, architecture.depth

        def setting(*names: str) -> int:
            """Model families have different names for the same setting."""
            return next(
                (own for name in names if isinstance(own := getattr(text, name, None), int) and own), 1
            )

        activations = sum(sum(size) for block in architecture.linears for size in block.values()) // depth
        if routed := sum(own.numel() for name, own in blocks.named_parameters() if ROUTED.search(name)):
            # A token passes three matrices in each of the mixture's experts that it goes to.
            experts = setting("num_experts", "num_local_experts", "n_routed_experts")
            inner = routed // (3 * width * experts * depth)
            activations += setting("num_experts_per_tok", "top_k_experts") * 3 * (width + inner)

        attending = [kind for kind in architecture.layer_types if kind in SOFTMAX_ATTENTION]
        heads = setting("num_attention_heads")
        keys = setting("num_key_value_heads", "num_attention_heads") * (
            getattr(text, "head_dim", None) or width // heads
        )
        has_sinks = any(hasattr(module, "sinks") for module in blocks.modules())
        return cls(
            architecture,
            weight_bytes(config),
            number,
            activations,
            recurrent=1 - len(attending) / depth,
            heads=heads,
            writes_scores=has_sinks or bool(getattr(text, "attn_logit_softcapping", None)),
            cached=2 * keys * number * len(attending),
            vocabulary=setting("vocab_size"),
            on_cpu=on_cpu,
        )

    @property
    def packs(self) -> bool:
        return self.architecture.causal and self.architecture.obstacle is None

    @property
    def decoding_copy(self) -> int:
        """The weights again, in 16 bits. They are not in ordinary tensors, so no benchmark counts them."""
        count = self.weights // self.number
        return 2 * count if self.on_cpu and self.packs and count <= MOST_WEIGHTS else 0

    def adapter(self, rank: int, first_block: int = 0) -> int:
        return _FLOAT * self.architecture.lora_weights(rank, first_block)

    def tokens(self, batch: Sequences) -> int:
        """The packed path computes a shared prefix once. The unpacked path pads."""
        if not self.packs:
            return len(batch) * max(map(len, batch))
        return sum(map(len, batch)) - sum(shared_length(*pair) for pair in pairwise(sorted(batch)))

    def forward(self, tokens: int, longest: int, all_scores: bool = False) -> int:
        """A pass without gradients. A recurrent block works in float32, beside its linear layers."""
        linear = self.activations * (self.number + _FLOAT * bool(self.recurrent))
        keys = longest if all_scores else min(longest, QUERIES_PER_CALL) * self.writes_scores
        return tokens * (linear + self.heads * keys * _SCORE)

    def kept(self, longest: int) -> int:
        """What one block keeps of a token for the backward pass. Norms and dropout add a byte per number."""
        linear = int(self.activations * (self.number + 1 + 2 * _FLOAT * self.recurrent))
        if self.writes_scores:  # a long sequence is cut into runs of queries, which see only earlier keys
            return linear + self.heads * min(longest, (longest + QUERIES_PER_CALL) // 2) * _SCORE
        if self.on_cpu and self.number < _FLOAT and longest <= SHORT_SEQUENCE:  # this is faster than fused
            return linear + self.heads * longest * self.number
        return linear


def hidden_states(
    model: ModelSizes, prompts: Sequences, batch_tokens: int, rank: int, attention: bool = False
) -> int:
    """`rank` is the trunk's, or 0. While PEFT loads it, there is a second copy."""
    longest = max(map(len, prompts))
    tokens = max(longest, min(batch_tokens, model.tokens(prompts)))
    return model.adapter(rank) + max(model.adapter(rank), model.forward(tokens, longest, attention))


def encoder(model: ModelSizes, batch_size: int, tokens: int) -> int:
    """`model` is the encoder, and its weights count. Without an adapter, a pass needs a third less."""
    return model.weights + model.forward(batch_size * tokens, tokens) * 2 // 3


def funnel(width: int, config: FunnelConfig, tokens: int) -> int:
    """Four forms of its weights, and of the states in a pass. The paper's recipe takes whole batches."""
    rows = config.batch_size / 3 if config.recipe == "paper" else min(config.batch_size, _FUNNEL_ROWS)
    return 4 * (_funnel_weights(width, config.width) + int(_FLOAT * rows * tokens * (width + config.width)))


def training(
    model: ModelSizes,
    examples: Sequence[Example],
    settings: LoraSettings,
    batch_tokens: int,
    checkpointing: bool,
    first_block: int = 0,
) -> int:
    """The largest pass over `examples`, with the blocks from `first_block` up in training."""
    blocks = model.architecture.depth - first_block

    def activations(part: Sequence[Example]) -> int:
        sequences = [example.ids for example in part]
        kept = model.kept(max(map(len, sequences)))
        # With checkpointing, only each block's input is kept, and one block at a time runs again.
        per_token = (
            kept + blocks * model.architecture.width * model.number if checkpointing else blocks * kept
        )
        logits = min(MAX_LOGITS, model.vocabulary * sum(len(example.learned) for example in part))
        return model.tokens(sequences) * per_token + 3 * _FLOAT * logits

    parts = (
        [batch[index] for index in part]
        for batch in in_batches(examples, settings.batch_size)
        for part in batches_by_prefix([example.ids for example in batch], batch_tokens)
    )
    moments = 2 * model.adapter(settings.rank, first_block)
    return model.adapter(settings.rank) + moments + max(map(activations, parts))


def answers(
    model: ModelSizes, prompts: Sequences, answer_tokens: int, batch_tokens: int, rank: int, batch_size: int
) -> int:
    """For the batch of the longest prompts."""
    batch = sorted(prompts, key=len)[-batch_size:]
    prefixes = min(BATCH_CACHE_MB * 2**20, model.cached * model.tokens(prompts)) * model.packs
    return model.adapter(rank) + prefixes + _decoding(model, batch, answer_tokens, batch_tokens)


def serving(
    model: ModelSizes,
    prompts: Sequences,
    answer_tokens: int,
    batch_tokens: int,
    *,
    rank: int,
    experts: int,
    first_block: int,
    head_rows: int,
    cache_mb: float,
) -> int:
    """The embedded engine, with one running request for each of `prompts`."""
    pooled = FunnelConfig().width
    router = _funnel_weights(model.architecture.width, pooled) + _FLOAT * head_rows * pooled
    # The router has its own copy of the trunk. Experts share its lower blocks, once all are loaded whole.
    adapters = 2 * model.adapter(rank) + experts * model.adapter(rank, first_block)
    running = int(cache_mb * 2**20) * model.packs + _decoding(model, prompts, answer_tokens, batch_tokens)
    return router + adapters + max(experts * model.adapter(rank), running)


def _decoding(model: ModelSizes, prompts: Sequences, answer_tokens: int, batch_tokens: int) -> int:
    """The keys and values of whole replies, and a pass over the prompts that join in one step."""
    longest, lengths = max(map(len, prompts)), [len(prompt) + answer_tokens for prompt in prompts]
    if not model.packs:
        return model.cached * sum(lengths) + model.forward(longest, longest)
    slabs = Slabs()
    seats = [slabs.seat(Past(length - 2)) for length in lengths]  # a reply's last token is never read
    reserved = sum(slab.size * slab.capacity for slab in {seat.slab for seat in seats})
    if (tokens := model.tokens(prompts)) <= batch_tokens:  # all are read before any of them decodes
        return max(model.cached * reserved, model.cached * tokens + model.forward(tokens, longest))
    return model.cached * reserved + model.forward(max(longest, batch_tokens), longest)


def _funnel_weights(input_width: int, width: int) -> int:
    """Two of its matrices read the backbone's states, and 16 are square."""
    return _FLOAT * width * (2 * input_width + 16 * width)
