"""Time a few real steps of training and of answering, from which a whole run's time is estimated."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, repeat
from statistics import fmean
from typing import TypeVar

from router_core.backbone.model import Backbone
from router_core.backbone.prompts import Prompt
from router_core.backbone.replies import reply_tokens
from router_core.clock import now
from router_core.data.sample import Sample
from router_core.experts.adapters import new_adapter
from router_core.experts.config import LoraSettings
from router_core.experts.examples import Example, examples_of, training_items
from router_core.experts.training import training_steps
from router_core.inference.adapter_bank import AdapterBank
from router_core.inference.answering import ROUTE, common_start
from router_core.inference.decoder import make_decoder
from router_core.inference.generation import Generation
from router_core.inference.prefix_cache import PrefixCache
from router_core.inference.request import GenerationRequest
from router_core.memory import AdaptiveBatchSize

T = TypeVar("T")

_ROWS = 256
_FORWARD_SHARE = 0.45  # of a step: the base model's weights get no gradient


@dataclass(frozen=True)
class Pace:
    """The seconds that each kind of work takes on this device, for average rows of this data."""

    step: float
    attaching: float
    """To put an adapter on the model."""
    example: float
    """The forward pass of one example."""
    prompt: float
    """The forward pass of one prompt, without the start that all prompts share."""
    decoding: float
    """A decoding step for one answer."""
    per_answer: float
    """What each further answer adds to that."""
    answer_tokens: float
    longest_answer: int


def measure_pace(
    backbone: Backbone, train: Sequence[Sample], settings: LoraSettings, first_block: int, answers: int
) -> Pace:
    """Of a throwaway adapter from `first_block` up, and of batches of up to so many `answers`."""
    prompter, items = backbone.prompter, training_items(backbone.config, train)[:_ROWS]
    chats = sorted(([*examples_of(prompter, item)] for item in items), key=_tokens)
    batch = [example for chat in _spread(chats, settings.batch_size) for example in chat]
    started = now()
    with new_adapter(backbone, settings, first_block):
        attaching = now() - started
        steps = training_steps(backbone, repeat(batch), settings, None)
        ends = [now() for _ in islice(steps, 3)]  # the first one warms up
    step = (ends[2] - ends[0]) / 2 / trained_share(first_block, backbone.architecture.depth)
    token = _FORWARD_SHARE * step / backbone.pack([example.ids for example in batch]).input_ids.numel()

    prompts = [prompter.question(row) for row in train[:_ROWS]]
    shared = len(common_start(prompts)) if backbone.packs else 0
    replies = [min(len(reply_tokens(prompter, row)), prompter.max_answer_tokens) for row in train[:_ROWS]]
    size = AdaptiveBatchSize(answers, "prompts")
    alone, full = (
        _decoding(backbone, prompts[0].ids, 1),
        size.run(partial(_decoding, backbone, prompts[0].ids)),
    )
    return Pace(
        step=step,
        attaching=attaching,
        example=_FORWARD_SHARE * step / settings.batch_size,
        prompt=token * (fmean(len(prompt.ids) for prompt in prompts) - shared),
        decoding=alone,
        per_answer=max(full - alone, 0) / max(size.size - 1, 1),
        answer_tokens=fmean(replies),
        longest_answer=max(replies),
    )


def trained_share(first_block: int, depth: int) -> float:
    """The time of a step whose backward pass ends at `first_block`, as a share of a whole step's."""
    return 1 - (1 - _FORWARD_SHARE) * first_block / (depth + 1)


def _tokens(chat: Sequence[Example]) -> int:
    return sum(len(example.ids) for example in chat)


def _spread(ordered: Sequence[T], count: int) -> list[T]:
    return [ordered[(2 * number + 1) * len(ordered) // (2 * count)] for number in range(count)]


def _decoding(backbone: Backbone, ids: list[int], size: int) -> float:
    """The seconds of one decoding step for `size` answers."""
    decoder = make_decoder(backbone, AdapterBank({}, backbone.model.device), PrefixCache(0))
    request = GenerationRequest(Prompt(ids[:2], slice(0), ""), 8, ROUTE)
    batch, ends = [Generation(request) for _ in range(size)], []
    for _ in range(4):  # the first reads the prompts, and the second sets up their cache
        decoder.step(batch)
        ends.append(now())
    return (ends[3] - ends[1]) / 2
