"""Settings of the HTTP server."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from router_core.endpoint.config import EndpointConfig
from router_core.errors import InputError, suggest
from router_core.serving.unsupported import UNSUPPORTED

DEFAULT_ACCURACY = 0.95


@dataclass(frozen=True)
class ServerOptions:
    max_requests: int = 64
    max_prompt_tokens: int | None = None
    origins: Sequence[str] = ()
    """The origins of the web pages that may call the API."""
    ignored: Sequence[str] = ()
    """Unsupported options of a request that are ignored instead of refused."""
    request_log: Path | None = None
    keyless: bool = False
    """Whether it may listen beyond loopback without an API key."""
    hosts: Sequence[str] = ()
    """The names that it answers to without an API key, besides localhost and IP addresses."""
    handover: EndpointConfig | None = None
    """The larger model."""
    target_accuracy: float | None = None
    """Of the answers that are not handed over. None means `DEFAULT_ACCURACY`, if the bundle is calibrated."""

    def __post_init__(self) -> None:
        if self.request_log and self.request_log.suffix.lower() not in (".jsonl", ".ndjson"):
            raise InputError(
                "--log-requests takes a name that ends in .jsonl, so that `train` can read the file, "
                f"not {self.request_log.name!r}."
            )
        for origin in self.origins:  # a browser sends exactly this form, so no other could ever match
            if not re.fullmatch(r"\*|[a-z][a-z\d+.-]*://[^/\s*A-Z]+", origin):
                raise InputError(
                    "--allow-origin takes * or an origin in lower case without a path, such as "
                    f"https://app.example.com, not {origin!r}."
                )
        for host in self.hosts:
            if not re.fullmatch(r"[a-z\d_.-]+", host):
                raise InputError(
                    "--allow-host takes a name in lower case without a port, such as llm.example.com, "
                    f"not {host!r}."
                )
        for name in self.ignored:
            if name not in UNSUPPORTED:
                raise InputError(f"--ignore-option: {name!r} is never refused. {suggest(name, UNSUPPORTED)}")
