"""An OpenAI-compatible endpoint on loopback, whose replies a test scripts."""

import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Raw:
    status: int
    body: str = "{}"
    headers: dict = field(default_factory=dict)


def completion(content, finish="stop", **message):
    choice = {"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish}
    return Raw(200, json.dumps({"choices": [choice]}))


@dataclass
class Seen:
    body: dict
    key: str
    headers: dict = field(default_factory=dict)
    at: float = field(default_factory=time.monotonic)

    @property
    def prompt(self):
        return self.body["messages"][0]["content"]

    @property
    def fields(self):
        return self.body["response_format"]["json_schema"]["schema"]["properties"]

    @property
    def data(self):
        (fenced,) = re.findall(r"<data>(.*?)</data>", self.prompt, re.DOTALL)
        return json.loads(fenced)


def a_call(request):
    def value(name, schema):
        return schema.get("enum", [{"day": "2026-05-01"}.get(name, "09:30")])[0]

    arguments = {
        name: value(name, schema) for name, schema in request.fields["arguments"]["properties"].items()
    }
    return {"request": f"Please {request.body['seed']}", "arguments": arguments}


@contextmanager
def endpoint(reply, ready=None):
    """`reply(seen)` gives a value to send as the model's JSON, or a `Raw`. Yields the URL and what it saw."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            request = Seen(body, self.headers["Authorization"], dict(self.headers))
            if "'ready'" in str(body.get("response_format")):
                answer = ready or {"ready": True}
            else:
                seen.append(request)
                answer = reply(request)
            raw = answer if isinstance(answer, Raw) else completion(json.dumps(answer))
            with suppress(OSError):  # the client has timed out, or was killed
                self.send_response(raw.status)
                for name, value in {"Content-Type": "application/json", **raw.headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(raw.body.encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", seen
        finally:
            server.shutdown()
