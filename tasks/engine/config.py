"""Settings of where tasks run."""

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from router_core.settings import Settings


class ComputeConfig(Settings):
    """The `compute` section. None of it changes a result."""

    ray_address: str | None = Field(default=None, pattern=r"^(ray://)?\S+:\d+$")
    """The address of a running Ray cluster, as HOST:PORT or ray://HOST:PORT. Default: this machine only."""
    ray_gpus: NonNegativeFloat | None = None
    """The GPUs that a task which loads a model requests from Ray. Default: 1 if the cluster has a GPU now."""
    workers: PositiveInt | None = None
    """The processes that share the work, here or on Ray. Default: as many as the GPUs can hold the model."""
    retries: NonNegativeInt = 2
    """How often a failed task is retried. Bad input is never retried."""
    retry_seconds: NonNegativeFloat = 10
    """Seconds to wait before the first retry. The wait doubles each time."""
    tensorboard: bool = False
    """Write each adapter's loss curves to `tensorboard/` in the workspace. Needs the `tensorboard` extra."""
