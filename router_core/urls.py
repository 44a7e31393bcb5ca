"""Validate URLs and flags from users. They are logged and recorded, so they must not contain secrets."""

import re

from pydantic import HttpUrl

from router_core.errors import InputError


def check_url(url: str, setting: str) -> None:
    try:
        parsed = HttpUrl(url)
    except ValueError:
        raise InputError(f"{setting} must be an http:// or https:// URL with a host.") from None
    if parsed.username or parsed.password or parsed.query:
        raise InputError(f"{setting} must contain no password or query. Set keys in the environment.")


def check_location(location: str) -> str:
    """Validate a path or URL that will be recorded with the run."""
    if re.search(r"://([^/]*:[^/]*@|.*\?)", location):
        raise InputError(
            "A URL must contain no password or query, because it is recorded with the run. "
            "Set credentials in environment variables."
        )
    return location


def check_flags(flags: list[str]) -> list[str]:
    if any(re.match(r"--(hf[-_]token|api[-_]key)", flag) for flag in flags):
        raise InputError("a key in a flag would be recorded with the run. Set it in an environment variable")
    return flags
