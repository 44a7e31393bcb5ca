"""Greedy generation with the backbone and whichever adapter is attached to it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from router_core.backbone.batching import in_batches
from router_core.backbone.model import Backbone
from router_core.data.sample import Sample
from router_core.progress import progress


def generate(
    backbone: Backbone, samples: Sequence[Sample], batch_size: int, label: str = "answers"
) -> list[str]:
    """Return one answer per sample, in order. Prompts of similar length are batched together."""
    prompts = [backbone.prompter.question(sample).ids for sample in samples]
    answers = [""] * len(prompts)
    with progress(label, len(prompts), "answer") as bar:
        for batch in in_batches(sorted(range(len(prompts)), key=lambda i: -len(prompts[i])), batch_size):
            replies = _complete(backbone, [prompts[index] for index in batch])
            for index, tokens in zip(batch, replies.tolist(), strict=True):
                answers[index] = backbone.prompter.text(tokens).strip()
            bar.update(len(batch))
    return answers


@torch.no_grad()
def _complete(backbone: Backbone, prompts: list[list[int]]) -> Tensor:
    """The tokens that all prompts start with, such as a system prompt, are computed once."""
    model, cache = backbone.model, None
    # The padding goes after them, where it would disturb a sliding window or a recurrent layer.
    windowed = getattr(model.config.get_text_config(), "sliding_window", None)
    differs = [len(set(tokens)) > 1 for tokens in zip(*prompts, strict=False)]
    shared = 0 if windowed or not backbone.packs else [*differs[:-1], True].index(True)
    prefix = torch.tensor([prompts[0][:shared]], dtype=torch.long)
    if shared:
        cache = model(input_ids=prefix.to(model.device), use_cache=True, logits_to_keep=1).cache
        cache.batch_repeat_interleave(len(prompts))
    rests = pad_sequence([torch.tensor(prompt[shared:]) for prompt in prompts], True, -1, padding_side="left")
    ids = torch.cat([prefix.expand(len(prompts), -1), rests], dim=1).to(model.device)
    output = model.generate(input_ids=ids.clamp(min=0), attention_mask=(ids >= 0).long(), cache=cache)
    return output[:, ids.shape[1] :]
