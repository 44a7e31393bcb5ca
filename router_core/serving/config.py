"""Settings of vLLM and of the latency flow."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveInt

from router_core.settings import Settings, Several
from router_core.urls import check_flags


class VllmConfig(Settings):
    """The `vllm` section."""

    executable: str = "vllm"
    """vLLM often lives in an environment of its own."""
    arguments: Annotated[list[str], AfterValidator(check_flags)] = Field(default_factory=list)
    """More flags for `vllm serve`, such as --gpu-memory-utilization=0.8."""


class LatencyConfig(Settings):
    """The `latency` section."""

    engine: Literal["transformers", "vllm"] = "transformers"
    """What runs the prefill."""
    prompt_tokens: Several[PositiveInt] = Field(default=[17, 64, 256, 1024], min_length=1)
    """The lengths to time."""
    repeats: PositiveInt = 9
    """Timings of each method at each length."""
