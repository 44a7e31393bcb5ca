"""Compare a served bundle with its merged model and its GGUF files: their replies, and their speed.

python -m benchmarks.llama_cpp BUNDLE DATA LLAMA_CPP [--dtype float32]

LLAMA_CPP is llama.cpp's source, with `llama-server` and `llama-quantize` built for this CPU in build/bin.
The servers take turns, with as many threads as torch has. DATA's test rows are the prompts.
"""

import argparse
import asyncio
import random
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import torch
from openai import AsyncOpenAI
from transformers import AutoModelForCausalLM, AutoTokenizer

from router_core import Router, read_samples
from router_core.bundle.folder import Bundle
from router_core.conversion.gguf import write_gguf
from router_core.conversion.merged import write_merged
from router_core.processes import process_group

COMMAND = Path(sys.executable).with_name("funnel-router")
Options = Callable[[str], dict[str, Any]]  # what a request needs beside its question


@dataclass(frozen=True)
class Timed:
    text: str
    tokens: int
    decoding: float
    """The seconds from its first token to its last."""


@contextmanager
def server(*command: object) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with process_group(words, 10, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(httpx.TransportError):
                if httpx.get(f"http://127.0.0.1:{port}/health").is_success:
                    break
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}/v1"


async def ask_all(url: str, options: Options, questions: Sequence[str], clients: int) -> list[Timed]:
    waiting = iter(enumerate(questions))
    replies: dict[int, Timed] = {}

    async def client() -> None:
        for number, question in waiting:
            text, first = "", 0.0
            async for chunk in await api.chat.completions.create(
                model="auto",
                messages=[{"role": "user", "content": question}],
                temperature=0,
                max_tokens=256,
                stream=True,
                stream_options={"include_usage": True},
                extra_body=options(question),
            ):
                text += "".join(choice.delta.content or "" for choice in chunk.choices)
                first = first or (time.perf_counter() if text else 0.0)
            assert chunk.usage
            replies[number] = Timed(text.strip(), chunk.usage.completion_tokens, time.perf_counter() - first)

    async with AsyncOpenAI(base_url=url, api_key="unused") as api:
        await asyncio.gather(*(client() for _ in range(clients)))
    return [replies[number] for number in range(len(questions))]


def merged_replies(folder: Path, dtype: str, questions: Sequence[str]) -> list[str]:
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    tokenizer: Any = AutoTokenizer.from_pretrained(folder, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    replies = model.generate(**prompts)[:, prompts["input_ids"].shape[1] :]
    return [text.strip() for text in tokenizer.batch_decode(replies, skip_special_tokens=True)]


def report_agreement(name: str, found: Sequence[str], served: Sequence[Timed]) -> None:
    same = sum(text == reply.text for text, reply in zip(found, served, strict=True))
    print(f"{name}: {same} of {len(served)} replies are the served ones", flush=True)


def main(bundle: Bundle, data: str, source: Path, dtype: str, folder: Path, stack: ExitStack) -> None:
    tests = [sample.question for sample in read_samples(data) if sample.split == "test"]
    questions = random.Random(0).sample(tests, 140)
    routes = Router.load(bundle.folder).route(questions)
    expert_of = {question: route.expert_id for question, route in zip(questions, routes, strict=True)}
    ids, expert = [*bundle.adapter_folders()], Counter(expert_of.values()).most_common(1)[0][0]
    write_merged(bundle, folder / "merged", expert, None)
    write_gguf(bundle, gguf := folder / "gguf", None, None, str(source))
    quantize = [source / "build/bin/llama-quantize", gguf / "base.gguf", gguf / "q8.gguf", "Q8_0"]
    subprocess.run([*map(str, quantize)], check=True, capture_output=True)

    def lora(question: str) -> dict[str, Any]:
        return {"lora": [{"id": ids.index(expert_of[question]), "scale": 1}]}

    ours = stack.enter_context(server(COMMAND, "serve", bundle.folder, "--dtype", dtype))
    servers: dict[str, tuple[str, Options]] = {"embedded": (ours, lambda _: {})}
    for name, file in (("llama-server f16", "base.gguf"), ("llama-server Q8_0", "q8.gguf")):
        flags = ["-m", gguf / file, "--lora", ",".join(f"{gguf}/{i}.gguf" for i in ids), "-np", 8, "-c", 8192]
        llama = server(source / "build/bin/llama-server", *flags, "--threads", torch.get_num_threads())
        servers[name] = stack.enter_context(llama), lora

    compared = questions[:100]
    forced = asyncio.run(ask_all(ours, lambda _: {"model": expert}, compared, 32))
    report_agreement(f"merged {expert}", merged_replies(folder / "merged", dtype, compared), forced)
    served = asyncio.run(ask_all(*servers["embedded"], compared, 32))
    for name in ("llama-server f16", "embedded"):  # other batches round differently
        found = asyncio.run(ask_all(*servers[name], compared, 8))
        report_agreement(f"{name}, routed", [reply.text for reply in found], served)

    for clients, fresh in ((1, questions[100:108]), (8, questions[108:])):
        for name, (url, options) in servers.items():
            started, replies = time.perf_counter(), asyncio.run(ask_all(url, options, fresh, clients))
            whole = (time.perf_counter() - started) / sum(reply.tokens for reply in replies)
            gap = sum(reply.decoding for reply in replies) / sum(reply.tokens - 1 for reply in replies)
            figures = f"{1e3 * whole:.1f} ms per token in all, {1e3 * gap:.1f} ms between a reply's tokens"
            print(f"{clients} at once, {name}: {figures}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for argument in ("bundle", "data", "llama_cpp"):
        parser.add_argument(argument)
    parser.add_argument("--dtype", default="auto", help="Of our server and of the merged model.")
    given = parser.parse_args()
    with TemporaryDirectory() as scratch, ExitStack() as running:
        main(
            Bundle.open(given.bundle), given.data, Path(given.llama_cpp), given.dtype, Path(scratch), running
        )
