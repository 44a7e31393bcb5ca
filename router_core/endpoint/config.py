"""Where a model answers, and how hard it may be pressed."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from router_core.settings import Settings
from router_core.urls import check_flags, check_url


class EndpointConfig(Settings):
    """The keys that `judge`, `tagger` and a synthesis's `endpoint` share."""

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
    """Of an OpenAI-compatible API, such as http://127.0.0.1:8001/v1."""
    launch: bool = False
    """Without a `url`, start a vLLM when there is something to ask, and stop it afterwards."""
    model: str = Field(default="google/gemma-3-27b-it", min_length=1)
    revision: str | None = None
    """Of a launched model. Behind a `url` it is any label, to tell one set of weights from the next."""
    arguments: Annotated[list[str], AfterValidator(check_flags)] = Field(default_factory=list)
    """More flags for the launched `vllm serve`."""
    key_variable: str = "FUNNEL_ROUTER_ENDPOINT_KEY"
    """The environment variable that holds the key. The key itself is never a setting."""
    concurrency: PositiveInt = 16
    """Requests at once."""
    timeout: PositiveFloat = 300
    """Seconds that one try waits for its reply."""
    retries: NonNegativeInt = 5
    """Further tries after a time-out, a lost connection, 408, 409, 429 or 5xx."""
    max_tokens: PositiveInt = 2048
    """The longest reply."""
    retry_failed: bool = False
    """Ask again where the saved reply was refused, cut off or malformed."""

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
            raise ValueError("it must be a variable's name in capitals, and never the key itself")
        return name
