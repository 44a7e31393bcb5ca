"""Settings of where tasks run."""

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from router_core.settings import Settings


class ComputeConfig(Settings):
    """The `compute` section. None of it changes a result."""

    ray_address: str | None = Field(default=None, pattern=r"^(ray://)?\S+:\d+$")
    """Of a running Ray cluster, as HOST:PORT or ray://HOST:PORT. Default: this machine alone."""
    ray_gpus: NonNegativeFloat | None = None
    """What a task that loads a model asks of Ray. Default: 1 if the cluster has a GPU now."""
    workers: PositiveInt | None = None
    """Heavy tasks at once on this machine, each in a process of its own. Default: one a CUDA device."""
    retries: NonNegativeInt = 2
    """Of a task that failed for another reason than bad input."""
    retry_seconds: NonNegativeFloat = 10
    """The wait before the first retry; it doubles each time."""
