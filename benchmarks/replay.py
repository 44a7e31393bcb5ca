"""Replay conversations with a long system prompt on running servers, and compare their speed.

python -m benchmarks.replay dialogues.jsonl --ours NAME=URL ... [--bare URL] [--adapters URL]

`--bare` is a stock vLLM without adapters. `--adapters` is one with the bundle's, and it is told the expert
that the first of `--ours` chose. The servers take turns, on conversations that none of them has seen.
"""

import argparse
import asyncio
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby, islice, pairwise
from typing import Any

from openai import AsyncOpenAI

from router_core import Sample, read_samples

_RULE = "Rule {}: confirm the date, the place and the price with the customer before you book anything."
SYSTEM = " ".join(_RULE.format(number) for number in range(1, 46))  # about 1,000 tokens
_REPLY_TOKENS = 8
_WARM_UP = 8  # conversations


@dataclass(frozen=True)
class Turn:
    first_token: float
    prompt_tokens: int
    cached_tokens: int
    reply_tokens: int


@dataclass(frozen=True)
class Server:
    name: str
    client: AsyncOpenAI
    model: Callable[[Sample], str]


async def ask(server: Server, sample: Sample, experts: dict[int, str]) -> Turn:
    question = {"role": "user", "content": sample.question}
    messages: Any = [{"role": "system", "content": SYSTEM}, *sample.history, question]
    started, first = time.perf_counter(), 0.0
    async for chunk in await server.client.chat.completions.create(
        model=server.model(sample),
        messages=messages,
        max_tokens=_REPLY_TOKENS,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    ):
        first = first or time.perf_counter() - started  # no server sends a chunk before its first token
        if route := getattr(chunk, "route", None):
            experts.setdefault(id(sample), route["expert_id"])
    usage: Any = chunk.usage
    cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else 0
    return Turn(first, usage.prompt_tokens, cached, usage.completion_tokens)


async def replay(server: Server, chats: list[list[Sample]], clients: int, experts: dict[int, str]) -> str:
    waiting, turns, started = iter(chats), [], time.perf_counter()

    async def client() -> None:
        for chat in waiting:
            for sample in chat:
                turns.append(await ask(server, sample, experts))

    await asyncio.gather(*(client() for _ in range(clients)))
    seconds, waits = time.perf_counter() - started, [turn.first_token for turn in turns]
    share = sum(turn.cached_tokens for turn in turns) / sum(turn.prompt_tokens for turn in turns)
    return (
        f"{share:.1%} cached, first token after {statistics.median(waits):.3f} s (median) and "
        f"{statistics.mean(waits):.3f} s (mean), {sum(t.reply_tokens for t in turns) / seconds:.2f} tokens/s"
    )


async def stock_server(name: str, url: str, expert_of: Callable[[Sample], str]) -> Server:
    """An adapter's name starts with its expert's id. The base model is listed first."""
    client = AsyncOpenAI(base_url=url, api_key="unused")
    base, *adapters = [model.id async for model in client.models.list()]
    by_expert = {adapter.rpartition("-")[0]: adapter for adapter in adapters} | {"base": base}
    return Server(name, client, lambda sample: by_expert[expert_of(sample)])


async def main(options: argparse.Namespace) -> None:
    experts: dict[int, str] = {}
    servers = [
        Server(name, AsyncOpenAI(base_url=url, api_key="unused"), lambda _: "auto")
        for name, _, url in (given.partition("=") for given in options.ours)
    ]
    if options.bare:
        servers.append(await stock_server("bare vLLM", options.bare, lambda _: "base"))
    if options.adapters:
        servers.append(
            await stock_server("vLLM with the adapter", options.adapters, lambda s: experts[id(s)])
        )

    chats = ([*turns] for _, turns in groupby(read_samples(options.data), lambda sample: sample.group))
    warm_up = [chat[:2] for chat in islice(chats, _WARM_UP)]
    for server in servers:
        await replay(server, warm_up, 1, experts)
    for clients, count in ((1, options.conversations), (8, max(8, options.conversations))):
        fresh = [chat[: options.turns] for chat in islice(chats, count)]
        for server in servers:
            print(
                f"{clients} at once, {server.name}: {await replay(server, fresh, clients, experts)}",
                flush=True,
            )
        pairs = [pair for chat in fresh for pair in pairwise(chat)]
        moved = sum(experts[id(a)] != experts[id(b)] for a, b in pairs)
        print(f"{sum(map(len, fresh))} turns. {moved} of the {len(pairs)} later ones changed their expert.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--ours", action="append", required=True, metavar="NAME=URL")
    parser.add_argument("--bare", metavar="URL")
    parser.add_argument("--adapters", metavar="URL")
    parser.add_argument("--conversations", type=int, default=8)
    parser.add_argument("--turns", type=int, default=6, help="The most turns of each conversation.")
    asyncio.run(main(parser.parse_args()))
