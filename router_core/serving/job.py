"""What every engine takes and gives."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

if TYPE_CHECKING:
    from router_core.backbone.prompts import Prompt

Finish = Literal["stop", "length"]


@dataclass(frozen=True)
class Route:
    """Who answers a prompt."""

    expert: str
    """The expert's name, or `base`."""
    expert_id: str
    confidence: float
    """The winner's share of the routing vote, or a gate's probability; 1 for a forced expert."""
    fallback: bool
    """Whether the prompt is far from the training data. `expert` is then the bundle's fallback."""


@dataclass(frozen=True)
class Job:
    prompt: "Prompt"
    max_tokens: int
    route: Route | None = None
    """None leaves the choice to the engine."""
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None


@dataclass(frozen=True)
class Delta:
    """A job's newest tokens. The last delta has a `finish`."""

    route: Route
    tokens: list[int]
    finish: Finish | None


class EngineError(RuntimeError):
    """The engine failed or is out of reach; the request was not at fault."""


class Engine(Protocol):
    def stream(self, job: Job) -> AsyncGenerator[Delta, None]:
        """Closing the generator abandons the job."""

    async def healthy(self) -> bool: ...
