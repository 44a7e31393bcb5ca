"""Settings of the models that a study loads."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt, WithJsonSchema

from router_core.settings import AddedLater, Settings

Quantization = Literal["none", "nf4"]
_ONLY_MODEL = WithJsonSchema({"type": "string", "const": "model"})


class ModelConfig(Settings):
    """Which model to load, and on which device."""

    operational = frozenset({"model", "device"})  # once resolved, `revision` identifies the weights

    model: str = Field(min_length=1)
    """A Hugging Face Hub id or a local folder."""
    revision: str | None = None
    """A branch, tag or commit on the Hub. A run resolves it to a commit (for a folder, a content hash)."""
    device: str = Field(default="auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    """The device to run the model on. `auto` picks CUDA, then MPS, then the CPU."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The model's dtype. `auto` is bfloat16 where the hardware has it, and float32 otherwise.

    On a CPU, that takes AVX-512 BF16 or AMX, and a model that is stored in bfloat16.
    float16 is not offered, because the hidden states of first tokens overflow it.
    """


class BackboneConfig(ModelConfig):
    """The `backbone` section."""

    operational = ModelConfig.operational | {"batch_tokens", "shard_mb", "shards_a_task", "max_cut_rows"}

    quantization: Annotated[Quantization, AddedLater("none")] = "none"
    """`nf4` loads the blocks' weights in 4 bits (QLoRA). It needs the `quantization` extra."""
    span: Literal["user", "all"] = "user"
    """Which tokens to pool: the user's turns (`user`), or the whole templated prompt (`all`)."""
    max_tokens: int | None = Field(default=None, ge=16)
    """The maximum prompt length in tokens, with the chat template. Default: from the data, at least 1,024."""
    max_answer_tokens: PositiveInt | None = None
    """The maximum answer length in tokens, to learn and to generate. Default: from the data, at least 256."""
    max_cut_rows: float = Field(default=0.1, ge=0, le=1)
    """The share of a source's rows that may be over a token limit. If more are, the run stops.

    A long prompt is cut, and a training row with a long answer is skipped. Only 1 cuts answers too, and
    allows experts whose replies do not end.
    """
    chat_format: Annotated[Literal["model", "plain"], AddedLater("plain"), _ONLY_MODEL] = "model"
    """Not a setting. It is `plain` for a stored bundle or run that learned each reply alone, as text."""
    thinking: Annotated[bool | None, AddedLater(False)] = None
    """Whether experts think before they answer. Default: if the training data has reasoning."""
    batch_tokens: PositiveInt = 4096
    """The number of tokens per forward pass, when extracting hidden states and when training."""
    shards_a_task: PositiveInt = 64
    """The number of hidden-state shards that one task writes. Each task loads the model once."""
    shard_mb: float = Field(default=128, gt=0)
    """The size of one shard (a file of hidden states) in MB."""

    @property
    def prompt_limit(self) -> int:
        """Planning sets both limits from the data. Without data, they have their least default."""
        return self.max_tokens or 1024

    @property
    def answer_limit(self) -> int:
        return self.max_answer_tokens or 256
