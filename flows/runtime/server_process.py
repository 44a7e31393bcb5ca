"""Serve Prefect's API on a free loopback port. Prints the port once it is up; stops when stdin closes."""

import socket
import sys
import threading
import time

import uvicorn
from prefect.server.api.server import create_app


def main() -> None:
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply stalls for 40 ms
    server = uvicorn.Server(uvicorn.Config(create_app(ephemeral=True), log_level="error", lifespan="on"))

    def attend() -> None:
        try:
            while not server.started:
                time.sleep(0.05)
            print(listener.getsockname()[1], flush=True)
            sys.stdin.read()
        finally:
            server.should_exit = True

    threading.Thread(target=attend, daemon=True).start()
    server.run([listener])


if __name__ == "__main__":
    main()
