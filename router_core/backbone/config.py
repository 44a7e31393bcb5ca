"""Settings of the models that a study loads."""

from typing import Literal

from pydantic import Field, PositiveInt

from router_core.settings import Settings


class ModelConfig(Settings):
    """Which weights, and where they run."""

    operational = frozenset({"model", "device"})  # once resolved, `revision` identifies the weights

    model: str = Field(min_length=1)
    """A Hugging Face Hub id or a local folder."""
    revision: str | None = None
    """A branch, tag or commit on the Hub. A run resolves it to a commit, or to a folder's content hash."""
    device: str = Field(default="auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    """`auto` takes CUDA, else MPS, else the CPU."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is bfloat16 on a CUDA device that has it, else float32. First tokens overflow float16."""


class BackboneConfig(ModelConfig):
    """The `backbone` section."""

    operational = ModelConfig.operational | {"batch_tokens", "shard_mb", "shards_a_task"}

    span: Literal["user", "all"] = "user"
    """The tokens to pool: the last user turn, or the whole templated prompt."""
    max_tokens: int = Field(default=1024, ge=16)
    """The longest prompt, template included."""
    max_answer_tokens: PositiveInt = 256
    """The longest answer that is learned or generated."""
    batch_tokens: PositiveInt = 4096
    """Tokens in one forward pass while reading hidden states."""
    shards_a_task: PositiveInt = 64
    """How many shards a worker writes for one loading of the model."""
    shard_mb: float = Field(default=128, gt=0)
    """The size of one file of hidden states."""
