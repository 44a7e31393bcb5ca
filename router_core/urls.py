"""Addresses that users give."""

from pydantic import HttpUrl

from router_core.errors import InputError


def check_url(url: str, setting: str) -> None:
    try:
        parsed = HttpUrl(url)
    except ValueError:
        raise InputError(f"{setting} must be an http:// or https:// URL with a host.") from None
    if parsed.username or parsed.password or parsed.query:
        raise InputError(f"{setting} must hold no password or query. Keys come from the environment.")
