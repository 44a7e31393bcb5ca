"""Settings of the representations."""

import math
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from router_core.backbone.config import ModelConfig
from router_core.settings import Seed, Settings

Representation = Literal["average", "attention", "funnel", "encoder"]

_EPOCHS, _MOST_EPOCHS, _FEWEST_STEPS = 8, 40, 300


class FunnelConfig(Settings):
    """The `funnel` section."""

    operational = frozenset({"checkpoint_seconds", "seed"})  # a step takes its seed separately

    recipe: Literal["distilled", "encoder_free", "paper"] = "distilled"
    """What the Funnel learns: targets from the encoder or from the backbone, or the paper's alignment."""
    width: int = Field(default=128, gt=0, multiple_of=4)
    """The size of every slot and of the final vector, shared among 4 heads."""
    epochs: PositiveInt | None = None
    """Passes over the training split. Default: 8, and more on small data; 3 for `paper`."""
    batch_size: int = Field(default=64, ge=2)
    """Pairs in a step. For `paper`, the other answers in the batch are a question's negatives."""
    learning_rate: PositiveFloat | None = None
    """Of AdamW, at its peak. Default: 1e-3; 3e-4 for `paper`."""
    dropout: float = Field(default=0.2, ge=0, lt=1)
    """On the input states. Not for `paper`."""
    temperature: PositiveFloat = 0.25
    """For `paper`: tau of the InfoNCE loss."""
    ema: float = Field(default=0.95, ge=0, le=1)
    """For `paper`: beta, how much of itself the teacher keeps at each step."""
    seed: Seed | None = None
    """Gives all of the study's `seeds` one Funnel, so that they vary only UMAP and K-means."""
    checkpoint_seconds: NonNegativeFloat = 300
    """The most training that a kill may cost."""

    def settled(self, train_rows: int) -> Self:
        """With the recipe's own defaults filled in."""
        enough = math.ceil(_FEWEST_STEPS / math.ceil(train_rows / self.batch_size))
        epochs, rate = (
            (3, 3e-4) if self.recipe == "paper" else (min(max(_EPOCHS, enough), _MOST_EPOCHS), 1e-3)
        )
        return self.model_copy(
            update={"epochs": self.epochs or epochs, "learning_rate": self.learning_rate or rate}
        )


class EncoderConfig(ModelConfig):
    """The `encoder` section."""

    operational = ModelConfig.operational | {"batch_size"}

    model: str = Field(default="sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", min_length=1)
    """A sentence-transformers model: a Hub id or a local folder."""
    batch_size: PositiveInt = 64
    """Texts in one forward pass."""
