"""Settings of `train --from`."""

from pydantic import Field, PositiveFloat

from router_core.settings import Settings


class RetrainConfig(Settings):
    """The `retrain` section."""

    min_growth: float | None = Field(default=None, ge=0)
    """The share by which new rows must grow an expert before it is retrained. 0 retrains on any new row.

    Default: 0.05, or a quarter of the largest growth if that is less.
    """
    max_missing: float = Field(default=0.5, ge=0, le=1)
    """The share of the bundle's training questions that the files may lack. If more are, the run stops."""
    passes: PositiveFloat = 3
    """How often a retrained expert sees each row that is new to it."""
