"""Settings of the latency flow."""

from typing import Literal

from pydantic import Field, PositiveInt

from router_core.settings import Settings, Several


class LatencyConfig(Settings):
    """The `latency` section."""

    engine: Literal["transformers", "vllm"] = "transformers"
    """What runs the prefill."""
    prompt_tokens: Several[PositiveInt] = Field(default=[17, 64, 256, 1024], min_length=1)
    """The lengths to time."""
    repeats: PositiveInt = 9
    """Timings of each method at each length."""
