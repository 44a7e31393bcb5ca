"""Who may use the server.

A client with the API key may. Without a key, every program that can reach the port may, but a web page in a
user's browser must not. A page can send a form to any address, and can point its own name at this one.
"""

import os
import re
import secrets
import socket
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from router_core.errors import InputError
from router_core.serving.api_errors import ApiError, error_response
from router_core.serving.config import ServerOptions

KEY_VARIABLE = "FUNNEL_ROUTER_API_KEY"

_LOCAL_NAME = re.compile(r"(.+\.)?localhost")


def api_key(options: ServerOptions) -> str | None:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if key and (options.keyless or options.hosts):
        raise InputError(
            f"--no-api-key and --allow-host are for a server without a key, but {KEY_VARIABLE} is set. "
            "A client with the key may use any host name."
        )
    return key or None


def listen(host: str, port: int, beyond_loopback: bool) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host or None, port, family, flags=socket.AI_PASSIVE)[0][4]
        if not beyond_loopback and not ip_address(address[0]).is_loopback:
            raise InputError(
                f"Anyone who can reach {address[0]} could use this server. Set {KEY_VARIABLE}, "
                "or give --no-api-key if it is meant to be open."
            )
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"Cannot listen on {host} port {port}: {reason}.") from None


def guarded(app: ASGIApp, options: ServerOptions, key: str | None) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        headers, refusal = Headers(scope=scope), None
        if scope["path"] != "/health":
            refusal = _without_key(headers, key) if key else _from_a_page(scope["method"], headers, options)
        await (error_response(refusal) if refusal else app)(scope, receive, send)

    if not options.origins:
        return guard
    # Outside the key's check: a browser's preflight request has no key, and a page must see a 401.
    return CORSMiddleware(
        guard, options.origins, ["GET", "POST"], allow_headers=["*"], expose_headers=["Retry-After"]
    )


def _without_key(headers: Headers, key: str) -> ApiError | None:
    given = headers.get("authorization", "").encode("latin-1")
    if secrets.compare_digest(given, os.fsencode(f"Bearer {key}")):
        return None
    return ApiError(401, "invalid_api_key", "The API key is missing or wrong.")


def _from_a_page(method: str, headers: Headers, options: ServerOptions) -> ApiError | None:
    host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
    name = re.sub(r":\d*\Z", "", host)
    if not (_is_address(name) or _LOCAL_NAME.fullmatch(name) or name in options.hosts):
        message = f"A server without an API key answers to the name {name[:80]!r} only with --allow-host."
        return ApiError(403, "host_not_allowed", message)
    allowed = {f"http://{host}", f"https://{host}", *options.origins}
    if origin is not None and not allowed & {origin, "*"}:
        message = f"A server without an API key answers pages from {origin[:80]!r} only with --allow-origin."
        return ApiError(403, "origin_not_allowed", message)
    kind = headers.get("content-type", "").partition(";")[0].strip().lower()
    if method == "POST" and kind != "application/json":
        return ApiError(415, "unsupported_media_type", "Send the header Content-Type: application/json.")
    return None


def _is_address(name: str) -> bool:
    """Unlike a name, an address cannot be pointed elsewhere after a page was loaded from it."""
    try:
        ip_address(name.strip("[]"))
    except ValueError:
        return False
    return True
