"""Settings of `train --from`."""

from pydantic import Field, PositiveFloat

from router_core.settings import Settings


class RetrainConfig(Settings):
    """The `retrain` section."""

    max_missing: float = Field(default=0.5, ge=0, le=1)
    """The share of the bundle's training questions that the files may lack. If more are, the run stops."""
    passes: PositiveFloat = 3
    """How often a retrained expert sees each row that is new to it."""
