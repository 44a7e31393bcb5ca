"""The Python API of a bundle."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from router_core.backbone.batching import in_batches
from router_core.backbone.config import Quantization
from router_core.backbone.prompts import Prompt
from router_core.bundle.confidence import Calibration
from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import AUTO
from router_core.data.sample import Sample
from router_core.errors import InputError
from router_core.inference.chat import Chat, as_sample, split_chat
from router_core.inference.generation import run_in_batches
from router_core.inference.loaded import LoadedBundle
from router_core.inference.request import (
    Finish,
    GenerationRequest,
    Route,
    Sampling,
    answer_confidence,
    forced_route,
)


@dataclass(frozen=True)
class Reply:
    text: str
    route: Route
    finish_reason: Finish
    answer_confidence: float | None = None
    """The probability that the answer is right. None if the bundle or this expert is not calibrated."""
    logprob: float = field(default=0.0, compare=False)
    """The model's own log-probability of the reply."""


class Router:
    """Routes prompts and answers them. Its methods may be called from several threads.

    A prompt is a text, a list of chat messages that ends with the user's or a tool's, or a `Sample`.
    """

    def __init__(self, core: LoadedBundle, batch_size: int = 32) -> None:
        self._core, self._batch_size, self._calibration = core, batch_size, Calibration.read(core.bundle)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        model: str | None = None,
        device: str = "auto",
        dtype: str = "auto",
        min_confidence: float = 0.0,
        turns: int | None = None,
        quantization: Quantization | None = None,
    ) -> Self:
        """Load a bundle from a folder, or from the Hugging Face Hub as `OWNER/NAME` or `OWNER/NAME@REVISION`.

        `model` may point to a copy of its base model, but other weights are rejected.

        A prompt whose route has less than `min_confidence` goes to the fallback. A chat's route depends on
        up to `turns` of the user's turns. `quantization` is that of the model that generates, and changes no
        route. Both default to their values in training.
        """
        bundle = Bundle.open(path).with_turns(turns)
        return cls(LoadedBundle(bundle, model, device, dtype, min_confidence, quantization=quantization))

    @property
    def experts(self) -> list[str]:
        """The experts' names."""
        return [expert.name for expert in self._core.bundle.manifest.experts]

    def route(self, prompts: str | Sequence[Chat | Sample]) -> list[Route]:
        """Return one route per prompt. Only the blocks up to the routing layer are run."""
        batches = in_batches(map(self._routed, _samples(prompts)), 256)
        return [route for batch in batches for route in self._core.route(batch)]

    def generate(
        self,
        prompts: str | Sequence[Chat | Sample],
        *,
        expert: str = AUTO,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> list[Reply]:
        """Return one reply per prompt. By default decoding is greedy, with the length limit from training."""
        core, prompter = self._core, self._core.backbone.prompter
        limit = prompter.max_answer_tokens if max_new_tokens is None else max_new_tokens
        if limit < 1 or not temperature >= 0 or not 0 <= top_p <= 1:
            raise InputError(
                "max_new_tokens must be 1 or more, temperature 0 or more, and top_p from 0 to 1, "
                f"but they are {limit}, {temperature} and {top_p}."
            )
        forced, context = forced_route(core.bundle, expert), core.backbone.architecture.context
        sampling = Sampling(temperature, top_p, seed, logprobs=0)

        def request(sample: Sample) -> GenerationRequest:
            prompt, route = self._routed(sample), forced
            if prompt.cut and prompt.earlier:  # the router's copy keeps turns that the expert's drops
                prompt, route = prompter.question(sample), forced or core.route([prompt])[0]
            return GenerationRequest(prompt, min(limit, context - len(prompt.ids)), route, sampling)

        requests = map(request, _samples(prompts))
        ended = run_in_batches(core.step, requests, self._batch_size, core.backbone.config.batch_tokens)
        replies = {}
        for index, done, last in ended:
            route, finish = last.route, last.finish or "stop"
            sure = answer_confidence(route, self._calibration, done.logprob, finish)
            replies[index] = Reply(prompter.text(done.tokens), route, finish, sure, done.logprob)
        return [replies[index] for index in sorted(replies)]

    def _routed(self, sample: Sample) -> Prompt:
        return self._core.backbone.prompter.routed(sample, self._core.bundle.manifest.routing.turns)


def _samples(prompts: str | Sequence[Chat | Sample]) -> list[Sample]:
    listed = [prompts] if isinstance(prompts, str) else prompts
    return [prompt if isinstance(prompt, Sample) else as_sample(split_chat(prompt), []) for prompt in listed]
