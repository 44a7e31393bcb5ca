"""Settings of the representations."""

import math
from collections import ChainMap
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from router_core.backbone.config import ModelConfig
from router_core.pooling.poolers import POOLERS
from router_core.settings import NameOrReference, Seed, Settings

# A representation is a way to turn a prompt into a vector: a pooler, or the external sentence encoder.
BUILT_IN_REPRESENTATIONS = ChainMap({"encoder": ""}, POOLERS).keys()
Representation = Annotated[str, NameOrReference(BUILT_IN_REPRESENTATIONS)]

DEFAULT_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_EPOCHS, _MAX_EPOCHS, _MIN_STEPS = 8, 40, 300


class FunnelConfig(Settings):
    """The `funnel` section."""

    # Steps take all but the first as fields of their own.
    operational = frozenset({"checkpoint_seconds", "seed", "neighbor_rows", "remove_language", "ngrams"})

    recipe: Literal["distilled", "encoder_free", "paper"] = "distilled"
    """What the Funnel learns: targets from the encoder or from the backbone, or the paper's alignment."""
    width: int = Field(default=128, gt=0, multiple_of=4)
    """The size of every slot and of the final vector, split among 4 attention heads."""
    epochs: PositiveInt | None = None
    """Passes over the training split. Default: 8, and more on small data; 3 for `paper`."""
    batch_size: int = Field(default=64, ge=2)
    """Question/answer pairs per step. For `paper`, the batch's other answers are the negatives."""
    learning_rate: PositiveFloat | None = None
    """The peak learning rate of AdamW. Default: 1e-3; 3e-4 for `paper`."""
    dropout: float = Field(default=0.2, ge=0, lt=1)
    """Dropout on the input states. The `paper` recipe does not use it."""
    temperature: PositiveFloat = 0.25
    """For `paper`: tau of the InfoNCE loss."""
    ema: float = Field(default=0.95, ge=0, le=1)
    """For `paper`: beta, how much of itself the teacher keeps at each step."""
    neighbor_rows: PositiveInt = 20_000
    """The most training rows among which a target's neighbours are searched. This keeps the time linear."""
    remove_language: bool | None = None
    """Whether the targets subtract each language's mean. Default: yes, except with the default encoder."""
    ngrams: bool | None = None
    """Whether a model of character n-grams is blended into the vector. Default: if there is a trunk."""
    seed: Seed | None = None
    """Train one Funnel with this seed, so that `seeds` varies only UMAP and the clustering."""
    checkpoint_seconds: NonNegativeFloat = 300
    """Seconds between two checkpoints, which is the most training time that a crash can lose."""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.ngrams and self.recipe == "paper":
            raise ValueError("ngrams learn the Funnel's targets, and `recipe: paper` has none")
        return self

    def removes_language(self, encoder: str) -> bool:
        """The default encoder already ignores language. A mean would only erase a topic of one language."""
        if self.remove_language is not None:
            return self.remove_language
        return self.recipe == "encoder_free" or Path(encoder).name != Path(DEFAULT_ENCODER).name

    def with_defaults(self, train_rows: int) -> Self:
        """With the recipe's own defaults filled in."""
        enough = math.ceil(_MIN_STEPS / math.ceil(train_rows / self.batch_size))
        epochs, rate = (3, 3e-4) if self.recipe == "paper" else (min(max(_EPOCHS, enough), _MAX_EPOCHS), 1e-3)
        return self.model_copy(
            update={"epochs": self.epochs or epochs, "learning_rate": self.learning_rate or rate}
        )


class EncoderConfig(ModelConfig):
    """The `encoder` section."""

    operational = ModelConfig.operational | {"batch_size", "distilled"}  # the last one chooses the step

    model: str = Field(default=DEFAULT_ENCODER, min_length=1)
    """A sentence-transformers model: a Hub id or a local folder."""
    batch_size: PositiveInt = 64
    """Texts per forward pass."""
    distilled: bool | None = None
    """Whether the `encoder` representation learns the Funnel's targets too. Default: if the Funnel does."""
