"""The server on an engine that says what a test tells it to, one token at a time."""

import json
import math
from types import SimpleNamespace

import openai
from openai.lib.streaming.chat import ChatCompletionStreamState
from starlette.testclient import TestClient

from router_core.engines import Service
from router_core.errors import EngineError
from router_core.inference.request import Delta, Logprobs, Route
from router_core.serving.config import ServerOptions
from router_core.serving.server import create_app

ROUTE = Route("weather", "c0", 1.0, False, distance=1.0)
FAILURE = "(the engine fails here)"


class Scripted:
    """`say` sets the replies to the next requests. `requests` has the requests that were made since."""

    def __init__(self, prompter, folder, key=None, calibration=None, **options):
        (folder / "bundle.json").touch()
        resolve = {"c0": "c0", "weather": "c0"}.get
        files = calibration.to_file() if calibration else {}
        manifest = SimpleNamespace(routing=SimpleNamespace(turns=8, dropped=[]), resolve=resolve, files=files)
        bundle = SimpleNamespace(
            folder=folder, names={"c0": "weather"}, fingerprint="fp_0", manifest=manifest, read=files.get
        )
        service = Service(bundle, prompter, self, prompter.context, 1024)
        self.prompter, self.requests, self._replies = prompter, [], []
        self.routed, self.probability, self.sent = ROUTE, 0.5, 0  # that of a whole reply; the tokens so far
        app = create_app(service, ServerOptions(**options), key)
        self.http = TestClient(app, base_url="http://127.0.0.1")

    def say(self, *replies):
        self.requests, self._replies = [], list(replies)

    def prompt(self, number=-1):
        return self.prompter.tokenizer.decode(self.requests[number].prompt.ids)

    def post(self, path="chat/completions", **body):
        given = {"input": "Hi"} if path == "responses" else {"messages": [{"role": "user", "content": "Hi"}]}
        return self.http.post(f"/v1/{path}", json={"model": "auto", **given, **body})

    def events(self, path="chat/completions", **body):
        lines = self.post(path, stream=True, **body).text.splitlines()
        return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]

    def chat(self, *replies, **body):
        """The thinking, text, calls and finish reason, after checking that a stream gives the same."""
        self.say(*replies)
        state = ChatCompletionStreamState()
        self.chunks = self.events(**body)
        for chunk in self.chunks:
            state.handle_chunk(openai.types.chat.ChatCompletionChunk.model_validate(chunk))
        self.say(*replies)
        self.whole = openai.types.chat.ChatCompletion.model_validate(self.post(**body).json())
        streamed, whole = (
            _summary(reply.choices[0]) for reply in (state.current_completion_snapshot, self.whole)
        )
        assert streamed == whole and not self._replies
        return whole

    async def route(self, prompt, cache_salt=""):
        return self.routed

    async def healthy(self):
        return True

    async def stream(self, request):
        self.requests.append(request)
        text, fails, _ = self._replies.pop(0).partition(FAILURE)
        tokens = [*self.prompter.encode_text(text), *([] if fails else [self.prompter.end_of_turn])]
        if request.grammar:
            assert request.grammar.start().consume_tokens(tokens), f"the grammar forbids {text}"
        for count, token in enumerate(tokens[: request.max_tokens], 1):
            finish = (
                "stop" if token in self.prompter.stops else "length" if count == request.max_tokens else None
            )
            place = Logprobs(token, math.log(self.probability) / len(tokens), {})
            self.sent += 1
            yield Delta(
                request.route or self.routed, [token], finish, [place] * (request.sampling.logprobs == 0)
            )
        if fails:
            raise EngineError("scripted")


def _summary(choice):
    message = choice.message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
    return getattr(message, "reasoning_content", ""), message.content or "", calls, choice.finish_reason
