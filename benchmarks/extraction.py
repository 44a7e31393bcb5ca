"""Time extracting every question's states and attention at one layer, compared with plain transformers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer

from benchmarks.timing import report, require_agreement, timed
from benchmarks.workload import parse_workload, tolerance
from router_core import Sample
from router_core.backbone.batching import in_batches
from router_core.backbone.model import Backbone
from router_core.backbone.states import read_states
from router_core.backbone.tokens import TokenBatch, TokenStates
from router_core.pooling.pooler import Pooler
from router_core.pooling.poolers import find_pooler

ROUND_SIZE = 896  # questions that one side runs before the other side's turn: 28 plain batches


@torch.no_grad()
def plain(model: Any, tokenizer: Any, samples: Sequence[Sample], layer: int) -> list[TokenStates]:
    """The baseline: batches of 32 in file order, through all blocks but without the LM head."""
    texts = []
    for batch in in_batches(samples, 32):
        chats = [[{"role": "user", "content": sample.user_turn}] for sample in batch]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        output = model(**inputs.to(model.device), output_hidden_states=True, output_attentions=True)
        for row, n in enumerate(inputs["attention_mask"].sum(dim=1).tolist()):
            received = output.attentions[layer][row, :, :n, :n].float().mean(dim=(0, 1))
            texts.append(TokenStates(output.hidden_states[layer + 1][row, :n].cpu(), received.cpu()))
    return texts


def packed(backbone: Backbone, samples: Sequence[Sample], layer: int) -> list[TokenStates]:
    return read_states(backbone, [backbone.prompter.question(sample) for sample in samples], [layer])[layer]


def main() -> None:
    samples, backbone, layer = parse_workload(__doc__)
    name, device = backbone.config.model, backbone.model.device
    model = AutoModel.from_pretrained(name, attn_implementation="eager", dtype=backbone.config.dtype).to(
        device
    )
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right")
    sides = [partial(plain, model, tokenizer), partial(packed, backbone)]
    for side in sides:
        side(samples[:8], layer)

    plain_seconds = packed_seconds = error = 0.0
    for chunk in in_batches(samples, ROUND_SIZE):
        (slow, whole), (fast, ours) = (timed(partial(side, chunk, layer)) for side in sides)
        plain_seconds, packed_seconds = plain_seconds + slow, packed_seconds + fast
        spans = [backbone.prompter.question(sample).span for sample in chunk]
        theirs = [TokenStates(t.states[span], t.received[span]) for t, span in zip(whole, spans, strict=True)]
        vectors = [Pooler(find_pooler("attention"))(TokenBatch.of(texts)) for texts in (ours, theirs)]
        error = max(error, require_agreement(vectors[0], vectors[1], tolerance(backbone)))
    report(
        f"Extraction of {len(samples)} questions at layer {layer}",
        device,
        plain_seconds,
        packed_seconds,
        error,
    )


if __name__ == "__main__":
    main()
