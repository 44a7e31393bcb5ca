"""The request and response types that all engines share."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import AUTO
from router_core.errors import InputError, suggest

if TYPE_CHECKING:
    from router_core.backbone.prompts import Prompt

Finish = Literal["stop", "length"]


@dataclass(frozen=True)
class Route:
    """The routing decision: which expert answers a prompt."""

    expert: str
    """The expert's name, or `base`."""
    expert_id: str
    confidence: float
    """The expert's share of the routing vote, or its gate's probability. 1 for a forced expert."""
    fallback: bool
    """Whether the prompt is far from the training data. `expert` is then the bundle's fallback."""


@dataclass(frozen=True)
class GenerationRequest:
    prompt: "Prompt"
    max_tokens: int
    route: Route | None = None
    """The route to use. If None, the engine routes the prompt."""
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None


@dataclass(frozen=True)
class Delta:
    """The newest tokens of a request. The last delta has a `finish` reason."""

    route: Route
    tokens: list[int]
    finish: Finish | None


class Engine(Protocol):
    def stream(self, job: GenerationRequest) -> AsyncGenerator[Delta, None]:
        """Stream the reply. Closing the generator cancels the request."""

    async def healthy(self) -> bool: ...


def forced_route(bundle: Bundle, expert: str) -> Route | None:
    """The route to an expert given by name or id; None for `auto`."""
    if expert == AUTO:
        return None
    for expert_id, name in bundle.names.items():
        if expert in (expert_id, name):
            return Route(name, expert_id, 1.0, fallback=False)
    raise InputError(f"There is no expert {expert!r}. {suggest(expert, [AUTO, *bundle.names.values()])}")
