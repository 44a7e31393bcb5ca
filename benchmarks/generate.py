"""Compare the throughput of `generate` with the server's for 32 clients, and give its peak memory.

Loading is left out on both sides: that of `generate` is the time that it takes for one row.
"""

import argparse
import asyncio
import json
import os
import subprocess
import time
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.llama_cpp import COMMAND, ask_all, server
from router_core import read_samples


def generate(bundle: str, questions: list[str], limit: str) -> tuple[float, float]:
    """Its seconds, and its peak in MB."""
    with TemporaryDirectory() as folder:
        (rows := Path(folder) / "in.jsonl").write_text(
            "".join(f"{json.dumps({'question': q})}\n" for q in questions)
        )
        started = time.perf_counter()
        process = subprocess.Popen([COMMAND, "generate", bundle, rows, "--out", f"{folder}/out.jsonl", limit])
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        return time.perf_counter() - started, usage.ru_maxrss / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("data")
    parser.add_argument(
        "--rows", type=int, nargs="+", default=[200], help="The server gets the first number."
    )
    parser.add_argument("--max-reply-tokens", type=int, default=256)
    given = parser.parse_args()
    questions = [*islice(cycle(sample.question for sample in read_samples(given.data)), max(given.rows))]
    limit = f"--max-reply-tokens={given.max_reply_tokens}"
    with server(COMMAND, "serve", given.bundle, limit) as url:
        started = time.perf_counter()
        asyncio.run(ask_all(url, lambda _: {}, questions[: given.rows[0]], 32))
        served = given.rows[0] / (time.perf_counter() - started)
    loading, _ = generate(given.bundle, questions[:1], limit)
    for count in given.rows:
        seconds, peak = generate(given.bundle, questions[:count], limit)
        ratio = (count - 1) / (seconds - loading) / served
        print(
            f"{count} rows: {ratio:.2f} times the server's {served:.2f} rows/s, peak {peak:.0f} MB",
            flush=True,
        )


if __name__ == "__main__":
    main()
