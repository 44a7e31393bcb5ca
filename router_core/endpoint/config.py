"""The config of a model endpoint: its address, concurrency, timeout and retries."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from router_core.settings import Settings
from router_core.urls import check_flags, check_url


class EndpointConfig(Settings):
    """The settings shared by `judge`, `tagger` and the `endpoint` of `synthesize`."""

    operational = frozenset(
        {
            "url",
            "launch",
            "arguments",
            "key_variable",
            "concurrency",
            "timeout",
            "retries",
            "max_tokens",
            "retry_failed",
        }
    )

    url: str | None = None
    """The base URL of an OpenAI-compatible API, such as http://127.0.0.1:8001/v1."""
    launch: bool = False
    """If there is no `url`, start a vLLM server when requests need one, and stop it afterwards."""
    model: str = Field(default="google/gemma-3-27b-it", min_length=1)
    """The model's name at the `url`, or the Hub id or folder of the model to launch."""
    revision: str | None = None
    """The Hub revision of a launched model. With a `url`, any label that tells model versions apart."""
    arguments: Annotated[list[str], AfterValidator(check_flags)] = Field(default_factory=list)
    """Extra flags for `vllm serve`, used with `launch`."""
    key_variable: str = "FUNNEL_ROUTER_ENDPOINT_KEY"
    """The name of the environment variable that holds the API key. Never put the key itself in a config."""
    concurrency: PositiveInt = 16
    """The maximum number of concurrent requests."""
    timeout: PositiveFloat = 300
    """The timeout of one attempt at a request, in seconds."""
    retries: NonNegativeInt = 5
    """How often to retry a request after a timeout, a lost connection, or status 408, 409, 429 or 5xx."""
    max_tokens: PositiveInt | None = None
    """The maximum reply length in tokens. Default: 2,048, and 16,384 once reasoning has used that up."""
    retry_failed: bool = False
    """Repeat the requests whose cached reply was a refusal, cut off or malformed."""

    @property
    def available(self) -> bool:
        return self.launch or self.url is not None

    @property
    def launched(self) -> bool:
        return self.launch and self.url is None

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        if url is not None:
            check_url(url, "it")
        return url

    @field_validator("key_variable")
    @classmethod
    def _check_variable(cls, name: str) -> str:
        if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
            raise ValueError("it must be the upper-case name of an environment variable, not the key itself")
        return name
