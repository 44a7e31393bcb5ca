"""The sizes of a model that its memory depends on. They are read from its modules, without any weights."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from router_core.backbone.architecture import Architecture, read_architecture, skeleton
from router_core.backbone.blocks import ROUTED, Linears, linear_layers
from router_core.backbone.config import BackboneConfig
from router_core.footprint.weights import stored_quantization, weight_bytes

DELTA_CHUNK = 64  # tokens. transformers' gated delta rule pads each sequence to whole chunks


@dataclass(frozen=True)
class Attention:
    heads: int
    queries: int
    keys: int
    """The values have the same size."""
    has_cache: bool
    window: int | None
    fused: bool
    """False with soft-capping or sinks, where the attention matrix is written out."""


@dataclass(frozen=True)
class Recurrence:
    """What a block has in place of attention."""

    at_once: int
    """Per token, the float32 numbers that it holds at its peak without gradients."""
    kept: int
    """Those that it keeps for the backward pass."""
    state: int
    """Per sequence, the float32 numbers in its cache."""
    is_known: bool


@dataclass(frozen=True)
class Block:
    """Sizes are numbers per token."""

    mixer: Attention | Recurrence
    mixed: int
    """The outputs of the mixer's linear layers."""
    normed: int
    """The inputs of all its norms."""
    mlp_up: int
    """The dense MLP's first outputs: twice `mlp_inner` if it has a gate."""
    mlp_inner: int
    routed: int
    """How many of a mixture's experts a token goes to."""
    routed_inner: int
    adapted: tuple[int, ...]
    """The inputs of each layer that gets LoRA."""
    largest_linear: int
    """In weights."""


@dataclass(frozen=True)
class ModelSizes:
    architecture: Architecture
    blocks: list[Block]
    vocabulary: int
    number: int
    """The bytes of one number in the model's dtype."""
    weights: int
    """In bytes."""
    head: int
    """The bytes of `weights` that only the output layer uses."""
    quantized: bool
    on_cpu: bool

    @property
    def packs(self) -> bool:
        return self.architecture.causal and self.architecture.obstacle is None

    @property
    def is_known(self) -> bool:
        """Whether the tensors of every block's mixer are counted, and not guessed."""
        return all(isinstance(block.mixer, Attention) or block.mixer.is_known for block in self.blocks)

    @classmethod
    def of(cls, config: BackboneConfig, on_cpu: bool) -> Self:
        """`config` must have been through `resolve_model`."""
        model, architecture = skeleton(config), read_architecture(config)
        blocks, text = model.get_submodule(architecture.blocks), model.config.get_text_config()
        number, nf4 = getattr(torch, config.dtype).itemsize, config.quantization == "nf4"
        head = model.get_output_embeddings()
        own_head = head is not None and head.weight is not model.get_input_embeddings().weight
        return cls(
            architecture,
            [
                _block(block, text, targets, windowed)
                for block, targets, windowed in zip(
                    blocks, architecture.targets, architecture.windowed, strict=False
                )
            ],
            getattr(text, "vocab_size", 0),
            number,
            weight_bytes(model, blocks, number, nf4),
            head.weight.numel() * number if own_head else 0,
            nf4 or bool(stored_quantization(model)),
            on_cpu,
        )


def _block(block: torch.nn.Module, text: Any, targets: Linears, windowed: bool) -> Block:
    width, linears = text.hidden_size, linear_layers(block)
    # In every family the mixer is the first part with linear layers.
    name = next(iter(linears), "").partition(".")[0]
    module = block.get_submodule(name)
    own = [size for path, size in linears.items() if path.partition(".")[0] == name]
    mlp = [size for path, size in linears.items() if path.partition(".")[0] != name]
    if "Attention" in type(module).__name__:
        mixer: Attention | Recurrence = _attention(module, text, own, windowed)
    else:
        mixer = _recurrence(module, own)

    normed = width * sum("Norm" in type(part).__name__ for part in block.children())
    if isinstance(mixer, Attention) and getattr(module, "q_norm", None) is not None:
        normed += mixer.queries + mixer.keys
    experts = _first(text, "num_experts", "num_local_experts", "n_routed_experts")
    routed_weights = sum(w.numel() for path, w in block.named_parameters() if ROUTED.search(path))
    return Block(
        mixer,
        mixed=sum(outputs for _, outputs in own),
        normed=normed,
        mlp_up=sum(outputs for inputs, outputs in mlp if inputs == width),
        mlp_inner=sum(inputs for inputs, _ in mlp if inputs != width),
        routed=_first(text, "num_experts_per_tok", "top_k_experts") if routed_weights else 0,
        routed_inner=routed_weights // (3 * width * experts),
        adapted=tuple(inputs for inputs, _ in targets.values()),
        largest_linear=max((inputs * outputs for inputs, outputs in linears.values()), default=0),
    )


def _attention(module: Any, text: Any, linears: list[tuple[int, int]], windowed: bool) -> Attention:
    width = text.hidden_size
    # The projection back to the model's width takes one output per query.
    back = max((inputs for inputs, outputs in linears if outputs == width), default=width)
    queries, head = (
        getattr(getattr(module, "o_proj", None), "in_features", back),
        getattr(module, "head_dim", 0),
    )
    heads = getattr(module, "num_heads", 0) or (
        queries // head if head else _first(text, "num_attention_heads")
    )
    return Attention(
        heads,
        queries,
        keys=queries // getattr(module, "num_key_value_groups", 1),
        has_cache=not getattr(module, "is_kv_shared_layer", False),
        window=getattr(text, "sliding_window", None) if windowed else None,
        fused=not getattr(text, "attn_logit_softcapping", None) and not hasattr(module, "sinks"),
    )


def _recurrence(module: Any, linears: list[tuple[int, int]]) -> Recurrence:
    if "GatedDeltaNet" not in type(module).__name__:
        outputs = sum(outputs for _, outputs in linears)
        return Recurrence(outputs, 2 * outputs, state=0, is_known=False)
    heads = module.num_v_heads
    keys, values = heads * module.head_k_dim, heads * module.head_v_dim
    state = keys * module.head_v_dim
    # The rule and its gated norm make several scaled forms of the queries, keys and values. Each chunk also
    # has matrices over its pairs of tokens, and a state.
    pairs = heads * DELTA_CHUNK
    kept = 8 * keys + 7 * values + 5 * pairs + state // DELTA_CHUNK
    return Recurrence(6 * keys + 4 * values + 4 * pairs, kept, state, is_known=True)


def _first(config: Any, *names: str) -> int:
    """Families have different names for the same setting."""
    return next((own for name in names if isinstance(own := getattr(config, name, None), int) and own), 1)
