"""Time a short request alone, and beside large ones, on a running server.

funnel-router serve BUNDLE
python -m benchmarks.large_request [URL]

Each kind of large request is sent again as soon as it is answered, for as long as the short one runs.
"""

import asyncio
import json
import statistics
import sys
import time
from typing import Any

import httpx

ROUNDS = 5
_SENTENCE = "The quick brown fox jumps over the lazy dog, and then it rests. "
_QUESTION = {"role": "user", "content": "Will it rain in Porto on Friday?"}
_MEGABYTE = 1_000_000 // len(_SENTENCE)
_EXCHANGE = [{"role": role, "content": _SENTENCE * (_MEGABYTE // 500)} for role in ("user", "assistant")]
LARGE = {
    "a system prompt of 1 MB": [{"role": "system", "content": _SENTENCE * _MEGABYTE}, _QUESTION],
    "a history of 1 MB": [*_EXCHANGE * 250, _QUESTION],
}


def _body(messages: list[Any]) -> str:
    return json.dumps({"model": "auto", "messages": messages, "max_tokens": 16})


async def _short(http: httpx.AsyncClient) -> float:
    started = time.perf_counter()
    (await http.post("chat/completions", content=_body([_QUESTION]))).raise_for_status()
    return time.perf_counter() - started


async def _beside(http: httpx.AsyncClient, large: str) -> float:
    async def keep_sending() -> None:
        while (reply := await http.post("chat/completions", content=large)).status_code in (200, 400):
            pass
        raise SystemExit(f"The large request got {reply.status_code}: {reply.text}")

    sending = asyncio.create_task(keep_sending())
    await asyncio.sleep(0.05)
    try:
        return await _short(http)
    finally:
        sending.cancel()
        await asyncio.sleep(1)  # for the server to finish the step that it has begun


async def main(url: str = "http://127.0.0.1:8000/v1") -> None:
    async with httpx.AsyncClient(base_url=url, timeout=600) as http:
        await _short(http)  # a warm-up
        for name, messages in LARGE.items():
            pairs = [(await _short(http), await _beside(http, _body(messages))) for _ in range(ROUNDS)]
            alone, beside = map(statistics.median, zip(*pairs, strict=True))
            print(f"Alone {alone:.2f} s, beside {name} {beside:.2f} s: {beside / alone:.2f}x")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
