"""The OpenAI-compatible HTTP server."""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable
from contextlib import aclosing, closing, suppress
from dataclasses import replace
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from router_core.bundle.folder import Bundle
from router_core.engines import EngineOptions, Service, start_engine
from router_core.serving.access import api_key, guarded, listen
from router_core.serving.api_errors import ApiError, error_response
from router_core.serving.config import ServerOptions
from router_core.serving.connection import ImpatientProtocol
from router_core.serving.handlers import Handlers
from router_core.serving.metrics import Metrics
from router_core.serving.served import Reloader, ServedBundle

logger = logging.getLogger(__name__)


def create_app(service: Service, options: ServerOptions, key: str | None) -> ASGIApp:
    """The server of one bundle, which is never reloaded."""
    served, metrics = ServedBundle(service, options), Metrics()
    metrics.serving(service.bundle)
    return _app(Handlers(lambda: served, metrics, options), options, key)


def _app(handlers: Handlers, options: ServerOptions, key: str | None) -> ASGIApp:
    app, metrics, current = FastAPI(openapi_url=None), handlers.metrics, handlers.current
    app.router.routes += handlers.routes()

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": list(current().cards.values())}

    @app.get("/v1/models/{name}")
    async def model(name: str) -> Response:
        bundle, cards = current().service.bundle, current().cards
        name = bundle.names.get(bundle.manifest.resolve(name) or name, name)
        if name not in cards:
            return error_response(ApiError(404, "model_not_found", f"There is no expert {name!r}.", "model"))
        return JSONResponse(cards[name])

    @app.get("/health")
    async def health() -> Response:
        if not await current().service.engine.healthy():
            return error_response(ApiError(503, "engine_unavailable", "The engine does not work."))
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def report() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def unknown(request: Request, error: HTTPException) -> Response:
        return error_response(ApiError(error.status_code, "unknown_url", error.detail))

    return guarded(app, options, key)


def http_server(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http=ImpatientProtocol,
        lifespan="off",
        ws="none",
        log_level="warning",
        timeout_graceful_shutdown=30,
    )
    return uvicorn.Server(config)


def serve(
    bundle: Bundle,
    engine: EngineOptions,
    options: ServerOptions,
    host: str,
    port: int,
    reopen: Callable[[], Bundle],
) -> None:
    """Serve until SIGINT or SIGTERM. The port is bound first, so a port in use fails right away.

    SIGHUP switches to the bundle that `reopen` gives.
    """
    key = api_key(options)
    listener = listen(host, port, beyond_loopback=bool(key) or options.keyless)
    options = replace(options, hosts=[*options.hosts, host.lower()]) if host and ":" not in host else options
    # Connections inherit this option. Without it, each reply on a keep-alive connection waits 40 ms for an
    # ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    address, port = listener.getsockname()[:2]

    async def run() -> None:
        metrics, hung_up = Metrics(), asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hung_up.set)
        with closing(Handlers(lambda: bundles.current, metrics, options)) as handlers:
            async with (
                start_engine(bundle, engine) as make_service,
                aclosing(Reloader(make_service, options, metrics)) as bundles,
            ):
                await bundles.start(bundle)
                bundles.reload_when(hung_up, reopen)
                logger.info("Serving at http://%s:%d/v1", f"[{address}]" if ":" in address else address, port)
                await http_server(_app(handlers, options, key)).serve([listener])

    # uvicorn re-raises a signal after it has stopped. The default handler would then exit without cleaning
    # up, and leave vLLM running.
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    with listener, suppress(KeyboardInterrupt):
        asyncio.run(run())
