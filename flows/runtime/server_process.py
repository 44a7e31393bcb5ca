"""Serve Prefect's API on a free loopback port. Prints the port once it is up; stops when stdin closes."""

import os
import socket
import sys
import threading
import time
from contextlib import suppress

import uvicorn
from prefect.server.api.server import create_app

_STOP_SECONDS = 30


def main() -> None:
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply stalls for 40 ms
    server = uvicorn.Server(uvicorn.Config(create_app(ephemeral=True), log_level="error", lifespan="on"))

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

    for target in (print_port, stop_with_parent):
        threading.Thread(target=target, daemon=True).start()
    server.run([listener])


if __name__ == "__main__":
    main()
