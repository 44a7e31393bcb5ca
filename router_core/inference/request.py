"""The request and response types that all engines share."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

from router_core.bundle.confidence import Calibration, Evidence
from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import AUTO
from router_core.errors import EngineError, InputError, suggest

if TYPE_CHECKING:
    from router_core.backbone.prompts import Prompt
    from router_core.inference.grammar import Grammar

T = TypeVar("T")
Finish = Literal["stop", "length"]
LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


@dataclass(frozen=True)
class Route:
    """The routing decision: which expert answers a prompt."""

    expert: str
    """The expert's name, or `base`."""
    expert_id: str
    confidence: float
    """The expert's share of the routing vote, or its gate's probability. 1 for a forced expert."""
    fallback: bool
    """Whether the prompt is far from the training data, or its confidence below the minimum.

    `expert` is then the bundle's fallback.
    """
    distance: float | None = field(default=None, compare=False, repr=False)
    """From the training data, in the routing head's own units. None for a forced expert."""

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "distance"}


def is_calibrated(route: Route, calibration: Calibration | None) -> bool:
    """A forced expert is not, because it may get prompts that the router would never send to it."""
    return calibration is not None and route.distance is not None and route.expert_id in calibration.experts


def answer_confidence(
    route: Route, calibration: Calibration | None, logprob: float, finish: str | None
) -> float | None:
    """An answer that was cut off is never right."""
    if calibration is None or route.distance is None or not is_calibrated(route, calibration):
        return None
    return 0.0 if finish == "length" else calibration.of(Evidence(logprob, route.distance, route.confidence))


@dataclass(frozen=True)
class Sampling:
    """The fields have the names and meanings of vLLM's."""

    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    logprobs: int | None = None
    """How many of the most likely tokens to report beside each chosen one. None reports nothing."""


@dataclass(frozen=True)
class GenerationRequest:
    prompt: "Prompt"
    max_tokens: int
    route: Route | None = None
    """The route to use. If None, the engine routes the prompt."""
    sampling: Sampling = Sampling()
    grammar: "Grammar | None" = None
    long: bool = False
    """Whether the prompt should be read in chunks, so that other requests go on. It needs a `route`."""
    cache_salt: str = ""
    """Only requests with the same salt share cached work. It is empty or has 64 hex digits."""


@dataclass(frozen=True)
class Logprobs:
    token: int
    logprob: float
    best: dict[int, float]
    """The most likely tokens at this place, in descending order."""


@dataclass(frozen=True)
class Delta:
    """The newest tokens of a request. The last delta has a `finish` reason."""

    route: Route
    tokens: list[int]
    finish: Finish | None
    logprobs: Sequence[Logprobs] = ()
    cached_tokens: int = 0
    """How many of the prompt's tokens came from a cache. vLLM may say so only in the last delta."""


class Engine(Protocol):
    async def route(self, prompt: "Prompt", cache_salt: str = "") -> Route: ...

    def stream(self, request: GenerationRequest) -> AsyncGenerator[Delta, None]:
        """Stream the reply. Closing the generator cancels the request."""

    async def healthy(self) -> bool: ...


class DeviceThread:
    """Runs an engine's blocking work, and knows whether its device still works.

    Running out of memory spoils one step, but a CUDA error spoils all later ones. The `probe` tells which.
    """

    def __init__(self, thread: Executor, probe: Callable[[], object]) -> None:
        self._thread, self._probe, self._suspect = thread, probe, False

    async def run(self, work: Callable[..., T], *arguments: object) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)
        except Exception as error:  # not the request's fault
            self._suspect = True
            raise EngineError(str(error) or type(error).__name__) from error

    async def healthy(self) -> bool:
        if self._suspect:
            with suppress(EngineError):
                await self.run(self._probe)
                self._suspect = False
        return not self._suspect


def forced_route(bundle: Bundle, expert: str) -> Route | None:
    """The route to an expert given by id, name or alias; None for `auto`."""
    if expert == AUTO:
        return None
    if expert_id := bundle.manifest.resolve(expert):
        return Route(bundle.names[expert_id], expert_id, 1.0, expert in bundle.manifest.routing.dropped)
    raise InputError(f"There is no expert {expert!r}. {suggest(expert, [AUTO, *bundle.names.values()])}")
