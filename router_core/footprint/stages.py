"""The peak of each stage, in bytes above the backbone's weights. Batches are formed as in a run."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

import torch

from router_core.backbone.batching import batches_by_length, causal_batches
from router_core.data.prefixes import shared_length
from router_core.experts.config import LoraSettings
from router_core.experts.examples import Example, in_parts
from router_core.experts.loss import MAX_LOGITS
from router_core.footprint.activations import FLOAT, Adapter, Pass, backward, cached, kept, passing
from router_core.footprint.sizes import Attention, ModelSizes
from router_core.inference.past import Past
from router_core.inference.slabs import Slabs
from router_core.pooling.config import FunnelConfig
from router_core.pooling.funnel import SLOTS, Funnel

Sequences = Sequence[list[int]]

_FUNNEL_MICRO_BATCH = 16  # of `Distillation`


def hidden_states(
    model: ModelSizes, prompts: Sequences, batch_tokens: int, rank: int = 0, attention: bool = False
) -> int:
    """`rank` is the trunk's, if there is one."""
    lengths = [*map(len, prompts)]
    batches = (
        causal_batches(prompts, batch_tokens) if model.packs else batches_by_length(lengths, batch_tokens)
    )
    sizes = {Pass.of(model, [prompts[index] for index in batch]) for batch in batches}
    return _with_saved_adapter(model, rank, _passing(model, sizes, "peft" if rank else None, attention))


def encoder(model: ModelSizes, batch_size: int, tokens: int) -> int:
    """With the encoder's own weights. `model` is the encoder, which is loaded without an output layer."""
    return model.weights - model.head + _passing(model, [Pass.padded(batch_size, tokens)])


def funnel(width: int, config: FunnelConfig, question: int, answer: int) -> int:
    """`question` and `answer` are the most pooled tokens of a row."""
    # Per row: keys, values and their gradients for each token, and six layers' outputs for each slot.
    inside = (4 * question + 6 * sum(SLOTS)) * config.width
    weights = _funnel_weights(width, config.width)  # with gradients and AdamW's moments, four times
    if config.recipe == "paper":  # it has a teacher too, and loads both sides of the whole batch
        return FLOAT * (5 * weights + config.batch_size * ((question + answer) * width + inside))
    # The states and their standardised copy, and before the Funnel runs, two steps of the dropout.
    states = 2 * question * width
    return FLOAT * (
        4 * weights + min(config.batch_size, _FUNNEL_MICRO_BATCH) * (states + max(states, inside))
    )


def training(
    model: ModelSizes,
    batches: Iterable[Sequence[Example]],
    settings: LoraSettings,
    batch_tokens: int,
    checkpointing: bool,
    first_block: int = 0,
    on_trunk: bool = False,
) -> int:
    """The blocks from `first_block` up are trained. `on_trunk`, the lower ones have a frozen adapter."""
    trained, blocks = _lora(model, settings.rank, first_block), model.blocks[first_block:]
    frozen = _lora(model, settings.rank) - trained if on_trunk else 0
    width, number = model.architecture.width, model.number

    def activations(part: Sequence[Example]) -> int:
        size = Pass.of(model, [example.ids[:-1] for example in part])
        learned, stream = sum(len(example.learned) for example in part), size.tokens * width * number
        # The last norm, the answers' states and their gradients, and three forms of some tokens' logits.
        loss = size.tokens * width * FLOAT + stream + learned * width * (2 * number + FLOAT)
        loss += 3 * FLOAT * min(MAX_LOGITS, learned * model.vocabulary)
        own = {block: kept(model, block, size, settings.rank, settings.dropout) for block in set(blocks)}
        if checkpointing:  # only each block's input is kept, and one block at a time runs again
            again = max(held + backward(model, block, size) for block, held in own.items())
            return len(blocks) * stream + max(loss, again)
        return sum(own[block] for block in blocks) + max(loss, backward(model, blocks[-1], size))

    def step(batch: Sequence[Example]) -> int:
        parts = [*in_parts(batch, settings.batch_size, batch_tokens)]
        most = max(map(activations, parts))
        # In a batch's first part, the gradients appear only as the activations are freed.
        return trained + most if len(parts) > 1 else max(trained, most)

    return frozen + 3 * trained + max(map(step, batches))  # the weights, and AdamW's two moments


def answers(model: ModelSizes, prompts: Sequences, batch_size: int, answer_tokens: int, rank: int) -> int:
    """With transformers' `generate`, which reads the batch of the longest prompts in one padded pass."""
    batch = sorted(prompts, key=len)[-batch_size:]
    rows, longest = len(batch), len(batch[-1])
    mixers = [block.mixer for block in model.blocks if isinstance(block.mixer, Attention)]
    shares = model.packs and not any(mixer.window for mixer in mixers)
    new = longest - (min(shared_length(min(batch), max(batch)), len(batch[0]) - 1) if shares else 0)
    size = Pass(rows * new, rows * new, rows * longest, longest)
    eager = any(not mixer.fused for mixer in mixers)
    reading = rows * cached(model, longest) + _passing(model, [size], "peft" if rank else None, eager)
    # A step copies one block's cache to extend it, and makes two float32 copies of the logits.
    full = rows * cached(model, longest + answer_tokens, windows=True)
    writing = full + full // len(model.blocks) + rows * model.vocabulary * (model.number + 2 * FLOAT)
    return _with_saved_adapter(model, rank, max(reading, writing))


def serving(
    model: ModelSizes,
    prompts: Sequences,
    answer_tokens: int,
    batch_tokens: int,
    *,
    rank: int,
    experts: int,
    first_block: int,
    has_trunk: bool,
    head_rows: int,
    cache_mb: float,
) -> int:
    """The embedded engine, with one running request for each of `prompts`."""
    trunk, own = _lora(model, rank) * has_trunk, _lora(model, rank, first_block)
    bank = trunk + experts * own  # what equals the trunk is stored once, but only after all is loaded
    loading = trunk + experts * (trunk or own)
    width, pooled = model.architecture.width, FunnelConfig().width
    # Its own copy of the trunk, the whitening matrix, the Funnel and the head's rows.
    router = trunk + FLOAT * (width**2 + _funnel_weights(width, pooled) + head_rows * (pooled + experts))

    lengths = sorted(map(len, prompts), reverse=True)
    # A step takes prompts until it is over its budget. The plain path reads one at a time.
    joining = 1 + sum(total < batch_tokens for total in accumulate(lengths[:-1])) * model.packs
    read, longest = sum(lengths[:joining]), lengths[0]
    ends = [length + answer_tokens - 1 for length in lengths]
    reading = _decoded(model, ends[joining:]) + _passing(
        model, [Pass(read, longest, longest, longest)], "bank"
    )
    writing = _decoded(model, ends) + len(prompts) * model.vocabulary * (model.number + FLOAT)
    # The prompts' keys and values are copied into the slabs, and the prefix cache fills up over time.
    held = cached(model, read) + int(cache_mb * 2**20) if model.packs else 0
    return router + bank + max(loading, held + max(reading, writing))


def _decoded(model: ModelSizes, lengths: Sequence[int]) -> int:
    """The cache of sequences that have reached these lengths."""
    if not model.packs:
        return sum(cached(model, length, windows=True) for length in lengths)
    slabs = Slabs()
    seats = [slabs.seat(Past(length - 1)) for length in lengths]
    return sum(slab.size * cached(model, slab.capacity) for slab in {seat.slab for seat in seats})


def _passing(
    model: ModelSizes, sizes: Iterable[Pass], adapter: Adapter = None, all_scores: bool = False
) -> int:
    blocks = set(model.blocks)
    return max(passing(model, block, size, adapter, all_scores) for size in sizes for block in blocks)


def _with_saved_adapter(model: ModelSizes, rank: int, work: int) -> int:
    """While PEFT loads an adapter, it holds a second copy."""
    return _lora(model, rank) + max(_lora(model, rank), work)


def _lora(model: ModelSizes, rank: int, first_block: int = 0) -> int:
    return FLOAT * model.architecture.lora_weights(rank, first_block)


def _funnel_weights(input_width: int, width: int) -> int:
    with torch.device("meta"):
        return sum(weight.numel() for weight in Funnel(input_width, width).parameters())
