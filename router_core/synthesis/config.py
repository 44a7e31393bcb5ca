"""Settings of the `synthesize` flow."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from router_core.data.unpacking import MAX_UNPACKED_MB
from router_core.endpoint.config import EndpointConfig
from router_core.settings import Seed, Settings
from router_core.vllm.config import VllmConfig

Kind = Literal["calls", "manual"]


class SynthesisConfig(Settings):
    """What to write, and the model that writes it."""

    # Cache keys use the files' content and the endpoint's model instead.
    operational = frozenset({"files", "max_unpacked_mb", "endpoint", "vllm"})

    kind: Kind
    """`calls` writes function calls, and `manual` writes questions and answers on your `files`."""
    files: list[str] = Field(default_factory=list)
    """The manuals to generate questions from: PDF or Markdown files, or folders of them."""
    rows: PositiveInt = 10_000
    """The number of function calls to generate."""
    pairs: int = Field(default=3, ge=1, le=20)
    """The number of question/answer pairs to request per section of a manual."""
    pdf: Literal["text", "vision"] = "text"
    """How to read a PDF: extract its `text`, or send page images to the model (`vision`, as in the paper)."""
    max_unpacked_mb: PositiveInt = MAX_UNPACKED_MB
    """How many MB a zip archive or a PDF may unpack to. 100 times its own size is always allowed."""
    seed: Seed = 0
    """The seed of the requests to the model."""
    endpoint: EndpointConfig
    vllm: VllmConfig = VllmConfig()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.endpoint.available:
            raise ValueError("synthesis needs a model: give --url, or --set endpoint.launch=true")
        if bool(self.files) != (self.kind == "manual"):
            raise ValueError("`manual` needs PDF or Markdown files, and `calls` takes none")
        return self
