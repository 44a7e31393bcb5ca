"""Time routing (section 5.4). Methods alternate, so that drift in machine speed affects all equally."""

import inspect
import secrets
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch

from router_core.backbone.prompts import Prompt, Prompter
from router_core.backbone.states import read_states
from router_core.backbone.tokens import TokenBatch
from router_core.clock import now
from router_core.engines import Service
from router_core.inference.loaded import LoadedBundle
from router_core.inference.request import GenerationRequest, Route, forced_route
from router_core.partition.head import NoveltyVectors

Work = dict[str, Callable[[], Any]]


def prompt_of_length(prompter: Prompter, questions: Sequence[str], length: int) -> Prompt:
    """Concatenate questions to `length` tokens. No template is used: it alone may exceed that length."""
    tokens = (token for text in cycle(questions) for token in prompter.encode_text(f"{text}\n"))
    ids = list(islice(tokens, length))
    return Prompt(ids, slice(0, length), prompter.text(ids), spelling=[prompter.text([n]) for n in ids])


def prefills(service: Service, prompt: Prompt, outside: Mapping[str, LoadedBundle]) -> Work:
    """The methods whose time to first token is measured.

    They are: a fixed adapter, routing inside the prefill, and routing first with each bundle in `outside`.
    """

    async def first_token(choose: Callable[[], Route | None]) -> None:
        # Without a new salt, vLLM would have the prompt in its cache, but only for the fixed adapter.
        request = GenerationRequest(prompt, 1, choose(), cache_salt=secrets.token_hex(8))
        async with aclosing(service.engine.stream(request)) as deltas:
            async for _ in deltas:
                pass

    def route_with(core: LoadedBundle) -> Route:
        return core.route([prompt])[0]

    manifest = service.bundle.manifest
    return {
        "none": partial(first_token, partial(forced_route, service.bundle, manifest.experts[0].id)),
        manifest.routing.representation: partial(first_token, lambda: None),
        **{name: partial(first_token, partial(route_with, core)) for name, core in outside.items()},
    }


def parts(
    core: LoadedBundle, prompt: Prompt, nearest_centroid: Callable[[np.ndarray], object] | None
) -> Work:
    """The routing steps to time separately: pooling, and the two ways to map a vector to a cluster."""
    layer, device = core.bundle.manifest.routing.layer, core.backbone.model.device
    pool: Callable[[], torch.Tensor]
    if layer is None:
        pool = partial(core.encode, [prompt.text])
        vector = pool().to(device)
        novelty = NoveltyVectors.whole(vector)
    else:
        tokens = TokenBatch.of(
            read_states(core.backbone, [prompt], [layer], attention=core.selector.needs_attention)[layer],
            device,
        )
        pool = partial(core.selector.pool, tokens, [prompt.text])
        vector, novelty = pool(), NoveltyVectors.average(tokens)
    work: Work = {"pooling": pool, "head": partial(core.selector.head, vector, novelty)}
    if nearest_centroid:
        work["umap_centroid"] = partial(nearest_centroid, vector.cpu().numpy())
    return work


async def interleaved_timings(work: Work, repeats: int) -> AsyncIterator[tuple[str, int, float]]:
    """Yield (name, round, milliseconds) for each method in each round, after one warm-up round."""
    names = list(work)
    for repeat in range(-1, repeats):
        # Rotate the order each round, so that a method does not always run right after the same one.
        for name in islice(cycle(names), repeat % len(names), repeat % len(names) + len(names)):
            started = now()
            if inspect.isawaitable(result := work[name]()):
                await result
            if repeat >= 0:
                yield name, repeat, 1000 * (now() - started)
