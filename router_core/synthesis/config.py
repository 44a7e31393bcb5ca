"""Settings of the `synthesize` flow."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from router_core.endpoint.config import EndpointConfig
from router_core.settings import Seed, Settings
from router_core.vllm.config import VllmConfig

Kind = Literal["calls", "manual"]


class SynthesisConfig(Settings):
    operational = frozenset({"files", "endpoint", "vllm"})  # files count by content, the endpoint by model

    kind: Kind
    files: list[str] = Field(default_factory=list)
    """The manuals: PDF or Markdown files, or folders of them."""
    rows: PositiveInt = 10_000
    """Function calls to write."""
    pairs: int = Field(default=3, ge=1, le=20)
    """Questions to ask for, on each section of a manual."""
    pdf: Literal["text", "vision"] = "text"
    """Extract a PDF page's text, or have the model read its picture, as in the paper."""
    seed: Seed = 0
    endpoint: EndpointConfig
    vllm: VllmConfig = VllmConfig()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.endpoint.available:
            raise ValueError("synthesis needs a model: give --url, or --set endpoint.launch=true")
        if bool(self.files) != (self.kind == "manual"):
            raise ValueError("`manual` needs PDF or Markdown files, and `calls` takes none")
        return self
