"""The state of a request that is being generated, and the loop that runs many to their end."""

from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from router_core.errors import EngineError
from router_core.inference.past import Past
from router_core.inference.request import Delta, Finish, GenerationRequest, Route
from router_core.inference.sampling import Sampler
from router_core.inference.slabs import Seat


@dataclass(eq=False)
class Cohort:
    """Sequences that share a model's own cache."""

    expert_id: str
    length: int
    """The next step reads each row's token at this place, and those before it if there is no cache."""
    rows: list[tuple[list[int], list[int]]] = field(default_factory=list)
    """Each sequence's prompt, and its growing reply."""
    cache: Any = None


@dataclass(eq=False)
class Generation:
    request: GenerationRequest
    chunk_tokens: int | None = None
    """The most tokens of the prompt to read in one step. Default: all."""
    route: Route | None = field(init=False)
    sampler: Sampler = field(init=False)
    tokens: list[int] = field(default_factory=list)
    logprob: float = 0.0
    """Of all `tokens`, if the request asks for log-probabilities."""
    past: Past = field(default_factory=Past)
    seat: Seat | None = None
    """Where the keys and values are, from the first decoding step on."""
    cohort: tuple[Cohort, int] | None = None
    """For a model that cannot run packed, a cohort and a row of it take the place of the `seat`."""
    cached_tokens: int = 0
    """How many of the prompt's tokens came from the prefix cache."""
    failure: EngineError | None = None

    def __post_init__(self) -> None:
        self.route, self.sampler = self.request.route, Sampler(self.request)

    @property
    def length(self) -> int:
        return len(self.request.prompt.ids) + len(self.tokens)

    @property
    def next_input_ids(self) -> list[int]:
        return self.tokens[-1:] or self.request.prompt.ids[self.past.length :][: self.chunk_tokens]

    def draw(self, logits: Tensor, stops: Container[int]) -> Delta:
        """Add the next token."""
        assert self.route is not None
        try:
            token = self.sampler(logits, self.tokens)
        except EngineError as error:  # the others in the batch go on
            self.failure = error
            return Delta(self.route, [], "stop")
        self.tokens.append(token)
        finish: Finish | None = None
        if token in stops:
            finish = "stop"
        elif len(self.tokens) >= self.request.max_tokens:
            finish = "length"
        logprobs = self.sampler.logprobs(logits, token)
        self.logprob += sum(place.logprob for place in logprobs)
        return Delta(self.route, [token], finish, logprobs, self.cached_tokens)


def has_room(batch: Iterable[Generation], batch_tokens: int) -> bool:
    """Whether the batch is still under its token budget, so that one more prompt may join."""
    return sum(len(generation.next_input_ids) for generation in batch) < batch_tokens


def run_in_batches(
    step: Callable[[Sequence[Generation]], list[Delta]],
    requests: Iterable[GenerationRequest],
    batch_size: int,
    batch_tokens: int,
) -> Iterator[tuple[int, Generation, Delta]]:
    """Yield each request's index, state and last delta as it ends. The next one then takes its place."""
    waiting = deque(enumerate(map(Generation, requests)))
    running: dict[int, Generation] = {}
    while waiting or running:
        while waiting and len(running) < batch_size and has_room(running.values(), batch_tokens):
            running.update([waiting.popleft()])
        for index, delta in zip(list(running), step(list(running.values())), strict=True):
            if failure := running[index].failure:
                raise failure
            if delta.finish:
                yield index, running.pop(index), delta
