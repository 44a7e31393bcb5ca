"""Addresses and flags that users give. They are logged and recorded, so they must hold no secret."""

import re

from pydantic import HttpUrl

from router_core.errors import InputError


def check_url(url: str, setting: str) -> None:
    try:
        parsed = HttpUrl(url)
    except ValueError:
        raise InputError(f"{setting} must be an http:// or https:// URL with a host.") from None
    if parsed.username or parsed.password or parsed.query:
        raise InputError(f"{setting} must hold no password or query. Keys come from the environment.")


def check_location(location: str) -> str:
    """A path or URL that is about to be recorded with the run."""
    if re.search(r"://([^/]*:[^/]*@|.*\?)", location):
        raise InputError("A URL must hold no password or query, since it is recorded. Use the environment.")
    return location


def check_flags(flags: list[str]) -> list[str]:
    if any(re.match(r"--(hf[-_]token|api[-_]key)", flag) for flag in flags):
        raise InputError("a key would be recorded with the run. Give it in the environment")
    return flags
