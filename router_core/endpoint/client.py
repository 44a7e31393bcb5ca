"""Send many requests to an endpoint. Replies are cached, so that each is paid for only once."""

import asyncio
import hashlib
import json
import logging
import os
import re
from collections import deque
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Protocol, Self

import httpx2
import openai
from jsonschema import Draft202012Validator, validators

from router_core.backbone.config import BackboneConfig
from router_core.backbone.model import release_backbone
from router_core.data.reasoning import split_reasoning
from router_core.endpoint.config import EndpointConfig
from router_core.endpoint.requests import MISSING, Outcome, Request, count_failures, record
from router_core.errors import EngineError, InputError
from router_core.progress import progress
from router_core.vllm.config import VllmConfig
from router_core.vllm.gpus import on_enough_gpus
from router_core.vllm.process import vllm_server

logger = logging.getLogger(__name__)

_CONTEXT = 8192
_REPLY_TOKENS, _REASONING_TOKENS = 2048, 16384
_RATE_SECONDS = 20  # most limits are per minute, and the client's own retries end well before that
_PROBE_AFTER = 32  # consecutive requests without a reply, after which the endpoint is checked
_ONLY_THOUGHT = Outcome(None, "unanswered", "It spent all its tokens on reasoning. Raise its `max_tokens`.")
# Length limits in a schema only keep replies short. A reply that exceeds them is still valid.
_Validator = validators.extend(
    Draft202012Validator, dict.fromkeys(["maxLength", "maxItems"], lambda *_: None)
)


class ReplyStore(Protocol):
    def get(self, key: str) -> Outcome | None: ...

    def put(self, key: str, outcome: Outcome) -> None: ...


class Endpoint:
    """A context manager. With `launch`, vLLM starts at the first uncached request and stops on exit."""

    def __init__(self, role: str, config: EndpointConfig, vllm: VllmConfig, store: ReplyStore) -> None:
        self.role, self.config, self.vllm, self.store = role, config, vllm, store
        self._loop, self._exit_stack = asyncio.Runner(), AsyncExitStack()
        self._socket: Path | None = None
        self._has_answered = False
        self._refused: set[str] = set()  # the options that this endpoint does not take
        self._max_tokens = config.max_tokens or _REPLY_TOKENS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._loop:
            self._loop.run(self._exit_stack.aclose())

    def ask(self, requests: Sequence[Request]) -> list[Outcome]:
        """Return one outcome per request. Replies are cached as they arrive, and cached ones are reused."""
        keys = [self._key(request) for request in requests]
        outcomes: dict[str, Outcome] = {}
        waiting: dict[str, Request] = {}
        for key, request in dict(zip(keys, requests, strict=True)).items():
            if (saved := self.store.get(key)) and not (saved.failure and self.config.retry_failed):
                outcomes[key] = saved
            else:
                waiting[key] = request
        logger.info("%s: %d requests to send, %d already cached", self.role, len(waiting), len(outcomes))
        if waiting:
            self._loop.run(self._ask_all(waiting, outcomes))

        failed = [outcome for outcome in outcomes.values() if outcome.failure]
        self._has_answered |= any(outcome.failure not in MISSING for outcome in outcomes.values())
        if failed and not self._has_answered:
            raise self._no_answer_error(failed[0])
        if failed:
            counts = ", ".join(f"{count} {kind}" for kind, count in count_failures(failed).items())
            logger.warning(
                "%s: of %d requests, %s. First failure: %s",
                self.role,
                len(outcomes),
                counts,
                failed[0].detail,
            )
        return [outcomes[key] for key in keys]

    def check(self) -> None:
        """Send one small request, to detect a wrong URL, key or model before hours of other work."""

        async def probe() -> None:
            async with await self._client() as client:
                await self._probe(client)

        self._loop.run(probe())

    async def _probe(self, client: openai.AsyncOpenAI) -> None:
        request = Request('Reply {"ready": true}.', record(ready={"type": "boolean"}))
        if (outcome := await self._ask_one(client, request)).failure in MISSING:
            raise self._no_answer_error(outcome)

    def _key(self, request: Request) -> str:
        identity = [self.config.model, self.config.revision, asdict(request)]
        return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]

    def _no_answer_error(self, outcome: Outcome) -> EngineError:
        return EngineError(
            f"The {self.role} does not answer: {outcome.detail} "
            "The replies so far are cached. Run again to resume."
        )

    async def _ask_all(self, waiting: dict[str, Request], outcomes: dict[str, Outcome]) -> None:
        queue, missing = deque(waiting.items()), 0

        async def work(client: openai.AsyncOpenAI) -> None:
            nonlocal missing
            try:
                while queue:
                    key, request = queue.popleft()
                    outcome = outcomes[key] = await self._ask_one(client, request)
                    if outcome.failure not in MISSING:
                        await asyncio.to_thread(self.store.put, key, outcome)
                    missing = missing + 1 if outcome.failure in MISSING else 0
                    if missing == _PROBE_AFTER:  # find out whether these prompts or the endpoint are at fault
                        await self._probe(client)
                        missing = 0
                    bar.update()
            finally:
                # After an error, the other workers only finish and cache their current requests.
                queue.clear()

        async with await self._client() as client:
            with progress(self.role, len(waiting), "request") as bar:
                workers = (work(client) for _ in range(self.config.concurrency))
                for error in filter(None, await asyncio.gather(*workers, return_exceptions=True)):
                    raise error

    async def _client(self) -> openai.AsyncOpenAI:
        config = self.config
        if config.url is None and self._socket is None:
            release_backbone()
            server = vllm_server(*launch_settings(config, self.vllm), _CONTEXT, [], {}, watched=False)
            self._socket = (await self._exit_stack.enter_async_context(server)).socket
        return open_client(config, self._socket)

    def _redact_key(self, text: str) -> str:
        """Remove the API key from a text. Endpoints may echo it, possibly with its punctuation escaped."""
        pattern = ".{1,12}?".join(re.findall(r"[A-Za-z0-9]+", _api_key(self.config)))
        return re.sub(pattern, "[key]", text) if pattern else text

    async def _ask_one(self, client: openai.AsyncOpenAI, request: Request) -> Outcome:
        """A reasoning model may need a second try: without sampling options, or with room to think."""
        config, waits = self.config, 0
        while True:
            limit, sampling = self._max_tokens, {"temperature": request.temperature, "seed": request.seed}
            sampling = {name: value for name, value in sampling.items() if name not in self._refused}
            try:
                outcome = _parse_response(await self._send(client, request, limit, sampling), request.schema)
            except openai.APIStatusError as error:
                status, text = error.status_code, error.response.text
                if status == 400 and (named := {n for n in sampling if re.search(rf"\b{n}\b", text)}):
                    self._refused |= named
                elif status == 429 and waits < config.retries and "insufficient_quota" not in text:
                    waits += 1
                    await asyncio.sleep(_RATE_SECONDS)
                else:
                    return self._failure(status, text)
            except openai.APIConnectionError as error:
                return Outcome(None, "unanswered", error.message)
            else:
                if (
                    outcome != _ONLY_THOUGHT
                    or config.max_tokens
                    or limit == _REASONING_TOKENS
                    or self._socket
                ):
                    return replace(outcome, detail=outcome.detail and self._redact_key(outcome.detail)[:300])
                self._max_tokens = _REASONING_TOKENS

    async def _send(
        self, client: openai.AsyncOpenAI, request: Request, limit: int, sampling: dict[str, Any]
    ) -> str:
        content = [
            {"type": "image_url", "image_url": {"url": request.image}},
            {"type": "text", "text": request.prompt},
        ]
        message: Any = {"role": "user", "content": content if request.image else request.prompt}
        response = await client.chat.completions.with_raw_response.create(
            model=self.config.model,
            messages=[message],
            response_format={
                "type": "json_schema",
                "json_schema": {"name": "reply", "strict": True, "schema": request.schema},
            },
            max_completion_tokens=limit,
            **sampling,
        )
        return response.text

    def _failure(self, status: int, text: str) -> Outcome:
        detail = self._redact_key(text)[:300]
        if status in (401, 403):  # the response body may contain part of the key
            detail = f"(check the key in {self.config.key_variable})."
        elif status == 404:
            detail += f" Check its `url` (most end in /v1) and its `model` ({self.config.model})."
        transient = status in (408, 409, 429) or status >= 500
        return Outcome(None, "unanswered" if transient else "rejected", f"{status} {detail}")


def launch_settings(config: EndpointConfig, vllm: VllmConfig) -> tuple[VllmConfig, BackboneConfig]:
    """Raises `InputError` if the model does not fit on this machine's GPUs."""
    model = BackboneConfig(model=config.model, revision=config.revision)
    own = vllm.model_copy(update={"arguments": vllm.arguments + config.arguments})
    return on_enough_gpus(own, model), model


def open_client(config: EndpointConfig, socket: Path | None = None) -> openai.AsyncOpenAI:
    """It sends the key in the config's variable, and no other."""
    transport = httpx2.AsyncHTTPTransport(uds=str(socket)) if socket else None
    url, key = config.url or "http://vllm/v1", _api_key(config) or "none"  # or it would send OPENAI_API_KEY
    return openai.AsyncOpenAI(
        base_url=url,
        api_key=key,
        # This takes the place of one in OPENAI_CUSTOM_HEADERS.
        default_headers={} if _is_openai(httpx2.URL(url)) else {"Authorization": f"Bearer {key}"},
        timeout=config.timeout,
        max_retries=config.retries,
        http_client=openai.DefaultAsyncHttpxClient(
            transport=transport, event_hooks={"request": [_keep_openai_headers_home]}
        ),
    )


def _api_key(config: EndpointConfig) -> str:
    key = os.environ.get(config.key_variable, "").strip()
    if not (key.isascii() and key.isprintable()):  # the HTTP library would print such a key in its error
        raise InputError(f"{config.key_variable} must contain only printable ASCII characters.")
    return key


def _is_openai(url: httpx2.URL) -> bool:
    """Whether it is the host that the OPENAI_ variables are for."""
    home = httpx2.URL(os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com")
    return (url.scheme, url.host, url.port) == (home.scheme, home.host, home.port)


async def _keep_openai_headers_home(request: httpx2.Request) -> None:
    """OpenAI's client adds them from the environment for any URL, and also after a redirect."""
    if not _is_openai(request.url):
        custom = re.findall(r"(?m)^(.*?):", os.environ.get("OPENAI_CUSTOM_HEADERS", ""))
        names = {"openai-organization", "openai-project", *(name.strip().lower() for name in custom)}
        for name in names - {"authorization"}:
            request.headers.pop(name, None)


def _parse_response(body: str, schema: dict[str, Any]) -> Outcome:
    try:
        choice = json.loads(body)["choices"][0]
        finish, message = choice.get("finish_reason"), choice["message"]
        text, refusal = message.get("content"), message.get("refusal")
    except (ValueError, LookupError, TypeError, AttributeError):
        return Outcome(None, "unanswered", f"The reply is not a chat completion: {body!r}")
    if refusal or finish == "content_filter":
        return Outcome(None, "refused", repr(refusal or finish))
    if isinstance(text, str) and not text.lstrip().startswith("{"):
        text = split_reasoning(text)[1]
    if finish == "length" and not text:
        return _ONLY_THOUGHT
    if finish == "length":
        return Outcome(None, "cut_off", f"It reached max_tokens: {text!r}")
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # rejects NaN and unpaired surrogates
    except (ValueError, TypeError, RecursionError):
        return Outcome(None, "malformed", f"Not JSON: {text!r}")
    if fault := next(_Validator(schema).iter_errors(value), None):
        return Outcome(None, "malformed", f"{fault.json_path} breaks `{fault.validator}`: {text!r}")
    return Outcome(value)
