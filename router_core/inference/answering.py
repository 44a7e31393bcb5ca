"""Answer samples with one adapter, through the decoder that serves. So what is scored is what is served."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from router_core.backbone.batching import in_batches
from router_core.backbone.model import Backbone
from router_core.backbone.prompts import Prompt
from router_core.data.sample import Sample
from router_core.inference.adapter_bank import AdapterBank
from router_core.inference.decoder import make_decoder
from router_core.inference.generation import Generation, run_in_batches
from router_core.inference.prefix_cache import BATCH_CACHE_MB, PAGE, PrefixCache
from router_core.inference.request import GenerationRequest, Route, Sampling
from router_core.progress import progress

ROUTE = Route("adapter", "adapter", confidence=1.0, fallback=False)
GREEDY = Sampling(logprobs=0)


class Answered(NamedTuple):
    answer: str
    logprob: float


def answer_samples(
    backbone: Backbone,
    adapter: Path | None,
    samples: Sequence[Sample],
    batch_size: int,
    label: str = "answers",
) -> list[Answered]:
    """The greedy answer to each sample, in order. `adapter` is a PEFT folder, or None for the bare model."""
    prompter = backbone.prompter
    prompts = [prompter.question(sample) for sample in samples]
    bank = AdapterBank({ROUTE.expert_id: adapter} if adapter else {}, backbone.model.device)
    decoder = make_decoder(backbone, bank, PrefixCache(BATCH_CACHE_MB, shortest=PAGE))
    answers = [Answered("", 0.0)] * len(prompts)

    with ExitStack() as hooks, progress(label, len(prompts), "answer") as bar:
        for hook in bank.attach(backbone.model):
            hooks.enter_context(hook)
        # Prompts in one step cannot use each other's work, so what all of them start with is cached first.
        if backbone.packs and len(prompts) > 1 and len(start := common_start(prompts)) >= PAGE:
            decoder.step([Generation(GenerationRequest(Prompt(start, slice(0), ""), 1, ROUTE))])
        # A packed batch takes in a new prompt whenever one ends. Other prompts must start together.
        by_length = sorted(range(len(prompts)), key=lambda index: -len(prompts[index].ids))
        for wave in [by_length] if backbone.packs else in_batches(by_length, batch_size):
            requests = [
                GenerationRequest(prompts[i], prompter.max_answer_tokens, ROUTE, GREEDY) for i in wave
            ]
            ended = run_in_batches(decoder.step, requests, batch_size, backbone.config.batch_tokens)
            for place, done, _ in ended:
                answers[wave[place]] = Answered(prompter.text(done.tokens).strip(), done.logprob)
                bar.update()
    return answers


def common_start(prompts: Sequence[Prompt]) -> list[int]:
    places = zip(*(prompt.ids for prompt in prompts), strict=False)
    return [tokens[0] for tokens in takewhile(lambda tokens: len(set(tokens)) == 1, places)]
