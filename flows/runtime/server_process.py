"""Serve Prefect's API on a free loopback port. Prints the port once it is up; stops when stdin closes.

Given a port, it is the pool's server, with the UI and the scheduler.
"""

import asyncio
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import uvicorn
from prefect.server.api.server import create_app

_STOP_SECONDS = 30
_TRIES = 10


def retrying(app: Any) -> Any:
    """Prefect answers 503 if another request wrote to SQLite meanwhile, and its UI never tries again.

    While one request is tried again, new ones wait. Otherwise they could take its turn every time.
    """
    turn = asyncio.Lock()

    async def attempt(scope: Any, body: list[Any], receive: Any, send: Any) -> bool:
        busy = False

        async def replay() -> Any:
            return body.pop(0) if body else await receive()

        async def send_unless_busy(message: Any) -> None:
            nonlocal busy
            if not (busy := busy or message.get("status") == 503):
                await send(message)

        try:
            await app(dict(scope), replay, send_unless_busy)
        except Exception:  # it is raised after its response
            if not busy:
                raise
        return not busy

    async def serve(scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        body = [await receive()]
        while body[-1].get("more_body"):
            body.append(await receive())
        async with turn:
            pass
        if await attempt(scope, [*body], receive, send):
            return None
        async with turn:
            for number in range(_TRIES):
                await asyncio.sleep(0.1 * number)
                if await attempt(scope, [*body], receive, send):
                    return None
        await send({"type": "http.response.start", "status": 503})
        return await send({"type": "http.response.body"})

    return serve


def main(port: str = "0") -> None:
    try:
        listener = socket.create_server(("127.0.0.1", int(port)))
    except (OSError, OverflowError) as error:
        sys.exit(f"Error: cannot listen on port {port} ({error}).")
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply stalls for 40 ms
    app = retrying(create_app(ephemeral=port == "0"))
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="on"))

    def print_port() -> None:
        while not server.started:
            time.sleep(0.05)
        with suppress(BrokenPipeError):  # the run was stopped meanwhile
            os.write(sys.stdout.fileno(), b"%d\n" % listener.getsockname()[1])

    def stop_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        server.should_exit = True
        time.sleep(_STOP_SECONDS)
        os._exit(1)  # stuck, perhaps on a locked database, and a killed parent cannot end it

    for target in (print_port, stop_with_parent) if port == "0" else ():
        threading.Thread(target=target, daemon=True).start()
    server.run([listener])


if __name__ == "__main__":
    main(*sys.argv[1:])
