"""Settings of the latency flow."""

from typing import Literal

from pydantic import Field, PositiveInt

from router_core.settings import Settings, Several


class LatencyConfig(Settings):
    """The `latency` section."""

    engine: Literal["transformers", "vllm"] = "transformers"
    """The engine whose prefill is timed."""
    prompt_tokens: Several[PositiveInt] = Field(default=[17, 64, 256, 1024], min_length=1)
    """The prompt lengths to time, in tokens."""
    repeats: PositiveInt = 9
    """The number of timings per method and prompt length."""
