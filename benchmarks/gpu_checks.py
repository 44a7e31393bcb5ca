"""Compare the product's results with those of stock transformers and PEFT, on the same weights.

The reference runs in float32 with eager attention, on one sequence at a time. What bfloat16 loses depends on
the device's kernels, so its limit is measured too: a multiple of what the stock libraries lose in bfloat16.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors.torch import load
from torch import Tensor
from torch.nn import functional as F

from benchmarks.random_bundle import TRUNK, random_bundle, random_text, routing_layer
from benchmarks.random_model import random_backbone, stock_model
from benchmarks.stages import decode, requests, serve
from benchmarks.timing import relative_error
from router_core.backbone.config import BackboneConfig
from router_core.backbone.model import Backbone
from router_core.backbone.prompts import Prompt
from router_core.backbone.states import read_states
from router_core.backbone.tokens import TokenBatch
from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import BASE, HEAD, pooler_file
from router_core.data.sample import Sample
from router_core.experts.adapters import branch_of, saved_adapter
from router_core.experts.config import LoraSettings
from router_core.experts.examples import Example, to_examples
from router_core.experts.files import block_of
from router_core.experts.lower_states import LowerStates
from router_core.experts.training import training_steps
from router_core.partition.head import NoveltyVectors, RoutingHead
from router_core.pooling.funnel import Funnel
from router_core.pooling.pooler import Pooler
from router_core.pooling.poolers import find_pooler

Results = dict[str, Tensor]  # by name; the last dimension is one row to compare

_FLOAT32_LIMIT, _TIMES_STOCK = 1e-3, 3
_REPLY_TOKENS, _VOTERS = 6, 2000
_SETTINGS = LoraSettings(dropout=0)


@dataclass(frozen=True)
class Comparison:
    name: str
    error: float
    limit: float

    @property
    def agrees(self) -> bool:
        return self.error <= self.limit  # false for NaN too


@dataclass(frozen=True)
class _Case:
    bundle: Bundle
    layer: int
    prompts: list[Prompt]
    batches: list[list[Example]]


def compare(config: BackboneConfig, folder: Path) -> list[Comparison]:
    backbone = random_backbone(config)
    if not backbone.packs:
        raise SystemExit(f"The packed path fails its self-check in {config.dtype}.")
    # Attention has one path for short shared prefixes, and another for long ones.
    groups = [
        [Sample(shared + random_text(3 + 9 * n, n), random_text(2 + n, -n)) for n in range(3)]
        for shared in ("", random_text(60, 9))
    ]
    case = _Case(
        random_bundle(backbone, _SETTINGS, _VOTERS, folder),
        routing_layer(backbone),
        [backbone.prompter.question(row) for group in groups for row in group],
        [to_examples(backbone.prompter, group) for group in groups],
    )
    ours, head_error = _our_states(backbone, case)
    ours |= _our_training(backbone, case)
    ours["decoding logits"], replies = _our_decoding(backbone, case)
    del backbone

    exact = _reference(config.model_copy(update={"dtype": "float32"}), case, replies)
    stock = exact if config.dtype == "float32" else _reference(config, case, replies)
    # A loss is a single number, whose rounding errors may happen to cancel in the stock libraries.
    least = max(_FLOAT32_LIMIT, torch.finfo(getattr(torch, config.dtype)).eps)
    return [
        Comparison("routing head", head_error, _FLOAT32_LIMIT),
        *(
            Comparison(
                name,
                relative_error(found, exact[name]),
                max(least, _TIMES_STOCK * relative_error(stock[name], exact[name])),
            )
            for name, found in ours.items()
        ),
    ]


def _our_states(backbone: Backbone, case: _Case) -> tuple[Results, float]:
    """Also how far the head on the device is from its NumPy form, which takes one prompt at a time."""
    device, layer = backbone.model.device, case.layer
    with saved_adapter(backbone, case.bundle.adapter_folders()[TRUNK]):
        halves = case.prompts[:3], case.prompts[3:]
        texts = [t for half in halves for t in read_states(backbone, half, [layer], attention=True)[layer]]
    funnel, head = (load(case.bundle.read(name)) for name in (pooler_file("funnel"), HEAD))
    tokens = TokenBatch.of(texts, device)
    vectors = Pooler(find_pooler("funnel"), {name: w.to(device) for name, w in funnel.items()})(tokens)

    def decide(place: torch.device, rows: slice) -> Tensor:
        novelty = NoveltyVectors.average(TokenBatch.of(texts[rows], place))
        found = RoutingHead(**{n: w.to(place) for n, w in head.items()})(vectors[rows].to(place), novelty)
        return torch.stack([found.cluster + 1, found.confidence, found.distance], dim=1).cpu().view(-1, 1)

    singly = torch.cat([decide(torch.device("cpu"), slice(n, n + 1)) for n in range(len(texts))])
    results = {
        "hidden states": torch.cat([text.states for text in texts]),
        "attention received": torch.cat([text.received for text in texts]),
        "pooled vectors": vectors.cpu(),
    }
    return results, relative_error(decide(device, slice(None)), singly)


def _our_training(backbone: Backbone, case: _Case) -> Results:
    results: Results = {}
    for name, first_block, checkpointing in _training_ways(case):
        settings = _SETTINGS.model_copy(update={"gradient_checkpointing": checkpointing})
        lower = LowerStates(backbone, first_block) if first_block else None
        losses, gradients = list[float](), []
        for batch in case.batches:
            with branch_of(backbone, case.bundle.adapter_folders()[TRUNK], first_block) as adapter:
                losses += training_steps(backbone, iter([batch]), settings, 1, lower=lower)
                gradients.append(_gradient(adapter, first_block))
        results |= {f"{name} loss": torch.tensor(losses), f"{name} gradients": torch.stack(gradients)}
    return results


def _our_decoding(backbone: Backbone, case: _Case) -> tuple[Tensor, list[tuple[str, list[int]]]]:
    """Also each reply's expert and tokens. The second round starts from the prefix cache."""
    core = serve(backbone, case.bundle, cache_mb=256)
    rounds = [requests(case.bundle, case.prompts, _REPLY_TOKENS) for _ in range(2)]
    logits: list[Tensor] = []
    replies = []
    for batch in rounds:
        for reply in batch:
            reply.logits = []
        decode(core, batch)
        for reply in batch:
            assert reply.route and reply.logits
            logits += reply.logits
            replies.append((reply.route.expert_id, reply.request.prompt.ids + reply.tokens))
    return torch.stack(logits), replies


def _reference(config: BackboneConfig, case: _Case, replies: Sequence[tuple[str, list[int]]]) -> Results:
    folders = case.bundle.adapter_folders()
    model = PeftModel.from_pretrained(stock_model(config, "eager"), folders[TRUNK], TRUNK, is_trainable=True)

    def run(ids: list[int], **options: bool) -> Any:
        return model(input_ids=torch.tensor([ids], device=config.device), use_cache=False, **options)

    results, losses = {}, []
    gradients: dict[int, list[Tensor]] = {first_block: [] for _, first_block, _ in _training_ways(case)}
    for batch in case.batches:
        model.zero_grad()
        total = torch.zeros(())
        for example in batch:
            tokens, learned = torch.tensor(example.ids), torch.tensor(example.learned)
            predicted = run(example.ids).logits[0, learned - 1].float().cpu()
            total = total + F.cross_entropy(predicted, tokens[learned], reduction="sum")
        (loss := total / sum(len(example.learned) for example in batch)).backward()
        losses.append(loss.item())
        for first_block, own in gradients.items():
            own.append(_gradient(model, first_block))
    for name, first_block, _ in _training_ways(case):
        results[f"{name} loss"] = torch.tensor(losses)
        results[f"{name} gradients"] = torch.stack(gradients[first_block])

    with torch.no_grad():
        states, received, logits = [], [], []
        for prompt in case.prompts:
            output = run(prompt.ids, output_hidden_states=True, output_attentions=True)
            states.append(output.hidden_states[case.layer + 1][0, prompt.span].float().cpu())
            received.append(output.attentions[case.layer][0].float().mean(dim=(0, 1))[prompt.span].cpu())
        funnel = Funnel.from_weights(load(case.bundle.read(pooler_file("funnel"))))
        pooled = [funnel(own[None], torch.ones(1, len(own), dtype=torch.bool))[-1][0, 0] for own in states]
        for expert, ids in replies:
            if expert not in (BASE, *model.peft_config):
                model.load_adapter(folders[expert], expert)
            model.set_adapter(TRUNK if expert == BASE else expert)
            with model.disable_adapter() if expert == BASE else torch.no_grad():
                logits.append(run(ids[:-1]).logits[0, -_REPLY_TOKENS:].cpu())
    return results | {
        "hidden states": torch.cat(states),
        "attention received": torch.cat(received),
        "pooled vectors": torch.stack(pooled),
        "decoding logits": torch.cat(logits),
    }


def _training_ways(case: _Case) -> Iterator[tuple[str, int, bool]]:
    """The name, the first block that trains, and whether activations are recomputed."""
    yield from (("trunk", 0, False), ("checkpointed trunk", 0, True), ("branch", case.layer + 1, False))


def _gradient(adapter: Any, first_block: int) -> Tensor:
    """As one unit vector, because a step clips its length."""
    own = [
        w.grad for name, w in adapter.named_parameters() if "lora_" in name and block_of(name) >= first_block
    ]
    return F.normalize(torch.cat([part.flatten().float().cpu() for part in own]), dim=0)
