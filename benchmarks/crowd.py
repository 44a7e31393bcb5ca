"""Compare the throughput of running servers, with 32 clients that sample from a large vocabulary.

python -m benchmarks.crowd --widen MODEL FOLDER    saves a copy of the model with 128,256 tokens
python -m benchmarks.crowd NAME=URL ...            the servers take turns
"""

import argparse
import asyncio
import statistics
import time

from openai import AsyncOpenAI
from transformers import AutoModelForCausalLM, AutoTokenizer

_CLIENTS, _REPLY_TOKENS, _ROUNDS, _VOCABULARY = 32, 64, 3, 128_256


def widen(model_name: str, folder: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(model_name)
    model.resize_token_embeddings(_VOCABULARY)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(model_name).save_pretrained(folder)


async def tokens_per_second(client: AsyncOpenAI, reply_tokens: int) -> float:
    async def ask(number: int) -> int:
        reply = await client.chat.completions.create(
            model="auto",
            messages=[{"role": "user", "content": f"Tell a long story about {number + 2} sailors."}],
            max_tokens=reply_tokens,
            temperature=0.8,
            top_p=0.95,
            seed=number,
        )
        assert reply.usage is not None
        return reply.usage.completion_tokens

    started = time.perf_counter()
    return sum(await asyncio.gather(*map(ask, range(_CLIENTS)))) / (time.perf_counter() - started)


async def compare(servers: list[str]) -> None:
    clients = {
        name: AsyncOpenAI(base_url=url, api_key="unused")
        for name, _, url in (server.partition("=") for server in servers)
    }
    for client in clients.values():
        await tokens_per_second(client, 2)
    rounds = [[await tokens_per_second(c, _REPLY_TOKENS) for c in clients.values()] for _ in range(_ROUNDS)]
    for name, own in zip(clients, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {statistics.median(own):.1f} tokens/s ({min(own):.1f} to {max(own):.1f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    either = parser.add_mutually_exclusive_group(required=True)
    either.add_argument("servers", nargs="*", default=[], metavar="NAME=URL")
    either.add_argument("--widen", nargs=2, metavar=("MODEL", "FOLDER"))
    options = parser.parse_args()
    if options.widen:
        widen(*options.widen)
    else:
        asyncio.run(compare(options.servers))
