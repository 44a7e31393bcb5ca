"""Settings of vLLM."""

from typing import Annotated

from pydantic import AfterValidator, Field

from router_core.settings import Settings
from router_core.urls import check_flags


class VllmConfig(Settings):
    """The `vllm` section."""

    executable: str = "vllm"
    """The name or path of the `vllm` executable. It may be in another Python environment."""
    arguments: Annotated[list[str], AfterValidator(check_flags)] = Field(default_factory=list)
    """Extra flags for `vllm serve`, such as --gpu-memory-utilization=0.8."""
