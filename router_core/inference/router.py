"""The Python API of a bundle."""

import os
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from router_core.backbone.batching import in_batches
from router_core.backbone.prompts import Prompt
from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import AUTO
from router_core.data.sample import Sample
from router_core.errors import InputError
from router_core.inference.chat import Chat, split_chat
from router_core.inference.decoder import Generation
from router_core.inference.loaded import LoadedBundle
from router_core.inference.request import Finish, GenerationRequest, Route, Sampling, forced_route

_BATCH_SIZE = 32


@dataclass(frozen=True)
class Reply:
    text: str
    route: Route
    finish_reason: Finish


class Router:
    """Routes prompts and answers them. Its methods may be called from several threads.

    A prompt is a text, a list of chat messages that ends with the user's or a tool's, or a `Sample`.
    """

    def __init__(self, core: LoadedBundle) -> None:
        self._core = core

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        model: str | None = None,
        device: str = "auto",
        dtype: str = "auto",
        min_confidence: float = 0.0,
    ) -> Self:
        """Load a bundle. `model` may point to a copy of its base model, but other weights are rejected.

        A prompt whose route has less than `min_confidence` goes to the fallback.
        """
        return cls(LoadedBundle(Bundle.open(path), model, device, dtype, min_confidence))

    @property
    def experts(self) -> list[str]:
        """The experts' names."""
        return [expert.name for expert in self._core.bundle.manifest.experts]

    def route(self, prompts: str | Sequence[Chat | Sample]) -> list[Route]:
        """Return one route per prompt. Only the blocks up to the routing layer are run."""
        return [
            route for batch in in_batches(self._render(prompts), 256) for route in self._core.route(batch)
        ]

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
        sampling = Sampling(temperature, top_p, seed)
        waiting = deque(
            (index, Generation(GenerationRequest(p, min(limit, context - len(p.ids)), forced, sampling)))
            for index, p in enumerate(self._render(prompts))
        )

        replies: dict[int, Reply] = {}
        running: dict[int, Generation] = {}
        while waiting or running:
            while waiting and len(running) < _BATCH_SIZE and core.has_room(running.values()):
                running.update([waiting.popleft()])
            for index, delta in zip(list(running), core.step(list(running.values())), strict=True):
                if delta.finish:
                    replies[index] = Reply(
                        prompter.text(running.pop(index).tokens), delta.route, delta.finish
                    )
        return [replies[index] for index in sorted(replies)]

    def _render(self, prompts: str | Sequence[Chat | Sample]) -> list[Prompt]:
        prompter = self._core.backbone.prompter

        def render(prompt: Chat | Sample) -> Prompt:
            if isinstance(prompt, Sample):
                return prompter.question(prompt)
            history, question, tool_turns = split_chat(prompt)
            return prompter.chat(history, question, [], tool_turns)

        return list(map(render, [prompts] if isinstance(prompts, str) else prompts))
