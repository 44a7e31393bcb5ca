"""Greedy generation with the backbone and whichever adapter is attached to it."""

from collections.abc import Sequence

import torch
from torch.nn.utils.rnn import pad_sequence

from router_core.backbone.batching import in_batches
from router_core.backbone.model import Backbone
from router_core.data.sample import Sample
from router_core.progress import progress


def generate(
    backbone: Backbone, samples: Sequence[Sample], batch_size: int, label: str = "answers"
) -> list[str]:
    """Return one answer per sample, in order. Prompts of similar length are batched together."""
    model = backbone.model
    prompts = [torch.tensor(backbone.prompter.question(sample).ids) for sample in samples]
    answers = [""] * len(prompts)
    with progress(label, len(prompts), "answer") as bar:
        for batch in in_batches(sorted(range(len(prompts)), key=lambda i: -len(prompts[i])), batch_size):
            ids = pad_sequence([prompts[i] for i in batch], True, -1, padding_side="left").to(model.device)
            output = model.generate(input_ids=ids.clamp(min=0), attention_mask=(ids >= 0).long())
            for index, tokens in zip(batch, output[:, ids.shape[1] :].tolist(), strict=True):
                answers[index] = backbone.prompter.text(tokens).strip()
            bar.update(len(batch))
    return answers
