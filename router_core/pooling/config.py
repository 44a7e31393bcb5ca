"""Settings of the representations."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from router_core.backbone.config import ModelConfig
from router_core.settings import Settings

Representation = Literal["average", "attention", "funnel", "encoder"]


class FunnelConfig(Settings):
    """The `funnel` section."""

    operational = frozenset({"checkpoint_seconds"})

    recipe: Literal["paper"] = "paper"
    """How the Funnel is trained."""
    width: int = Field(default=128, gt=0, multiple_of=4)
    """The size of every slot and of the final vector, shared among 4 heads."""
    epochs: PositiveInt = 3
    """Passes over the training split."""
    batch_size: int = Field(default=64, ge=2)
    """Pairs in a step; the other answers in the batch are a question's negatives."""
    learning_rate: PositiveFloat = 3e-4
    """Of AdamW."""
    temperature: PositiveFloat = 0.25
    """Tau of the InfoNCE loss."""
    ema: float = Field(default=0.95, ge=0, le=1)
    """Beta: how much of itself the teacher keeps at each step."""
    checkpoint_seconds: NonNegativeFloat = 300
    """The most training that a kill may cost."""


class EncoderConfig(ModelConfig):
    """The `encoder` section."""

    operational = ModelConfig.operational | {"batch_size"}

    model: str = Field(default="sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", min_length=1)
    """A sentence-transformers model: a Hub id or a local folder."""
    batch_size: PositiveInt = 64
    """Texts in one forward pass."""
