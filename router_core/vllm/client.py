"""A client for vLLM's HTTP API. Prompts are sent as token ids, so vLLM never templates or tokenizes them."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from router_core.errors import EngineError, EngineRefusal
from router_core.experts.files import adapter_digest
from router_core.inference.request import Finish, GenerationRequest, Logprobs

# llguidance, as in the embedded engine. vLLM's default enforces fewer keywords, and keeps the first backend
# that it chose for all later schemas. With a reasoning parser, it would wait for the end of a thought.
SERVING_FLAGS = [
    *("--structured-outputs-config", '{"backend":"guidance","enable_in_reasoning":true}'),
    "--enable-prompt-tokens-details",
]


class News(NamedTuple):
    """A `Delta` without its route."""

    tokens: list[int]
    finish: Finish | None
    logprobs: list[Logprobs]
    cached_tokens: int = 0


class UnknownModel(EngineError):
    """vLLM does not have the model or adapter, as after a restart."""


class _GaveUp(EngineError):
    """vLLM ended a reply that it had begun."""


def adapter_name(expert_id: str, folder: Path) -> str:
    """A name that includes a content hash: vLLM caches by name, so a retrained adapter needs a new one."""
    return f"{expert_id}-{adapter_digest(folder)[:16]}"


def allowed_rank(rank: int) -> int:
    """Round it up to one that vLLM accepts as its maximum."""
    return next((size for size in (8, 16, 32, 64, 128, 256, 320) if size >= rank), 512)


def lora_flags(rank: int, adapters: int) -> list[str]:
    """The flags that let vLLM batch this many adapters."""
    return ["--enable-lora", "--max-lora-rank", str(allowed_rank(rank)), "--max-loras", str(adapters)]


class VllmClient(httpx.AsyncClient):
    def __init__(self, url: str, key: str | None = None, socket: Path | None = None) -> None:
        self.socket = socket
        # Callers limit their own concurrency. Close idle connections before vLLM does, after 5 seconds.
        limits = httpx.Limits(keepalive_expiry=2)
        super().__init__(
            base_url=url.rstrip("/").removesuffix("/v1"),
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(600, connect=10),
            limits=limits,
            transport=httpx.AsyncHTTPTransport(uds=str(socket), limits=limits) if socket else None,
        )

    async def healthy(self) -> bool:
        try:
            return (await self.get("/health", timeout=5)).is_success
        except httpx.HTTPError:
            return False

    async def models(self) -> list[dict[str, Any]]:
        try:
            return (await self._call("GET", "/v1/models", timeout=10)).json()["data"]
        except (ValueError, KeyError, TypeError):
            raise EngineError("The server's /v1/models did not return a list of models.") from None

    async def load_adapter(self, name: str, folder: Path) -> None:
        await self._call("POST", "/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(folder)})

    async def unload_adapter(self, name: str) -> None:
        await self._call("POST", "/v1/unload_lora_adapter", json={"lora_name": name}, timeout=5)

    async def call_worker(self, method: str, argument: str) -> Any:
        """The method runs between two steps. vLLM must have been started with VLLM_SERVER_DEV_MODE."""
        response = await self._call("POST", "/collective_rpc", json={"method": method, "args": [argument]})
        return response.json()["results"][0]

    async def complete(
        self, model: str | None, request: GenerationRequest, stops: list[int], **fields: Any
    ) -> AsyncGenerator[News, None]:
        """Stream new tokens. Closing the generator disconnects, and vLLM then aborts the request."""
        body = {
            "model": model,
            "prompt": request.prompt.ids,
            "max_tokens": request.max_tokens,
            # Defaults are sent too, or vLLM would take them from the model's own generation config.
            **asdict(request.sampling),
            "top_p": max(request.sampling.top_p, 1e-9),
            "structured_outputs": {"json": request.grammar.schema} if request.grammar else None,
            "return_tokens_as_token_ids": True,
            "stop_token_ids": stops,
            "return_token_ids": True,
            "cache_salt": request.cache_salt or None,
            "stream": True,
            "stream_options": {"include_usage": True},
            **fields,
        }
        grammar, tokens = request.grammar, []
        try:
            async with aclosing(self._news(body, request.sampling.logprobs)) as replies:
                async for news in replies:
                    tokens += news.tokens
                    if grammar and news.finish == "stop":
                        await asyncio.to_thread(grammar.check_reply, tokens)
                    yield news
        except _GaveUp as error:
            # vLLM names no cause. While its engine lives, it ends a single reply when the grammar fails.
            if grammar and await self.healthy():
                raise EngineRefusal("The schema could not be followed. vLLM gave up on it.") from error
            raise

    async def _news(self, body: dict[str, Any], logprobs: int | None) -> AsyncGenerator[News, None]:
        try:
            async with self.stream("POST", "/v1/completions", json=body) as response:
                await _check(response)
                last = None  # held back, because the usage follows it
                async for line in _lines(response):
                    if not line.startswith(b"data: {"):
                        continue
                    event = json.loads(line.removeprefix(b"data: "))
                    if "error" in event:
                        raise _GaveUp(f"vLLM failed: {event['error']}")
                    for choice in event["choices"]:
                        finish = choice.get("finish_reason")
                        if finish not in (None, "stop", "length"):
                            raise _GaveUp(f"vLLM ended the reply with {finish!r}.")
                        news = News(choice["token_ids"] or [], finish, _logprobs(choice, logprobs))
                        if finish:
                            last = news
                        else:
                            yield news
                    if last and (details := (event.get("usage") or {}).get("prompt_tokens_details")):
                        last = last._replace(cached_tokens=details.get("cached_tokens") or 0)
                if last is None:
                    raise EngineError("vLLM closed the connection in the middle of a reply.")
                yield last
        except httpx.HTTPError as error:
            raise _unreachable(error) from None
        except (ValueError, KeyError):
            raise EngineError("The reply is not a vLLM stream of token ids.") from None

    async def _call(self, method: str, path: str, **options: Any) -> httpx.Response:
        try:
            response = await self.request(method, path, **options)
        except httpx.HTTPError as error:
            raise _unreachable(error) from None
        await _check(response)
        return response


async def _lines(response: httpx.Response) -> AsyncIterator[bytes]:
    """httpx's own lines also end at characters such as U+2028, which a reply may contain."""
    rest = b""
    async for chunk in response.aiter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            yield line


def _logprobs(choice: dict[str, Any], count: int | None) -> list[Logprobs]:
    """vLLM lists the chosen token among the best, even where it is not one of them."""
    if not (found := choice.get("logprobs")):
        return []
    places = []
    for token, own, listed in zip(
        choice["token_ids"] or [], found["token_logprobs"], found["top_logprobs"], strict=True
    ):
        best = sorted(listed, key=listed.get, reverse=True)[:count]
        places.append(
            Logprobs(token, own, {int(name.removeprefix("token_id:")): listed[name] for name in best})
        )
    return places


def _unreachable(error: httpx.HTTPError) -> EngineError:
    return EngineError(f"vLLM is unreachable ({type(error).__name__}).")


async def _check(response: httpx.Response) -> None:
    if not response.is_success:
        kind = {400: EngineRefusal, 404: UnknownModel}.get(response.status_code, EngineError)
        await response.aread()
        raise kind(f"vLLM answered {response.status_code}: {response.text[:300]}")
