"""Greedy generation on an unmodified vLLM, with many adapters in each batch."""

import asyncio
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

from router_core.backbone.architecture import read_architecture
from router_core.backbone.config import BackboneConfig
from router_core.backbone.prompts import Prompter
from router_core.data.sample import Sample
from router_core.inference.answering import GREEDY, Answered
from router_core.inference.request import GenerationRequest
from router_core.progress import progress
from router_core.vllm.client import adapter_name, lora_flags
from router_core.vllm.config import VllmConfig
from router_core.vllm.gpus import on_enough_gpus
from router_core.vllm.process import vllm_server

_IN_FLIGHT = 256


async def generate_with_vllm(
    work: Sequence[tuple[Path | None, Sequence[Sample]]],
    backbone: BackboneConfig,
    rank: int,
    config: VllmConfig,
) -> list[list[Answered]]:
    """`work` pairs an adapter folder (None for the base model) with samples. Returns each pair's answers."""
    prompter = Prompter(backbone, read_architecture(backbone))
    names = {folder: adapter_name("expert", folder) for folder, _ in work if folder}
    modules = {f"{name}={folder}" for folder, name in names.items()}
    flags = [*lora_flags(rank, len(names)), "--lora-modules", *sorted(modules)] if names else []

    answers = [[Answered("", 0.0)] * len(samples) for _, samples in work]
    # Interleave the adapters' requests, so that batches mix them and no adapter waits for another's longest
    # answer.
    places = zip_longest(*([(part, row) for row in range(len(rows))] for part, rows in enumerate(answers)))
    waiting = (place for turn in places for place in turn if place)

    context = prompter.max_tokens + prompter.max_answer_tokens
    async with vllm_server(on_enough_gpus(config, backbone), backbone, context, flags, {}) as client:

        async def answer_some() -> None:
            for part, row in waiting:
                folder, samples = work[part]
                request = GenerationRequest(
                    prompter.question(samples[row]), prompter.max_answer_tokens, None, GREEDY
                )
                replies = client.complete(names[folder] if folder else None, request, prompter.stops)
                parts = [news async for news in replies]
                text = prompter.text([token for news in parts for token in news.tokens]).strip()
                answers[part][row] = Answered(text, sum(p.logprob for news in parts for p in news.logprobs))
                bar.update()

        with progress("answers", sum(map(len, answers)), "answer") as bar:
            await asyncio.gather(*(answer_some() for _ in range(_IN_FLIGHT)))
    return answers
