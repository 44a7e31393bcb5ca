"""Play three weeks of traffic through `serve --handover`, its request log and `train --from`.

python -m benchmarks.weeks BUNDLE DATA.jsonl LATER.jsonl FOLDER

The bundle was trained on DATA. Each week draws from one pool of LATER's rows, so some prompts come back. The
larger model is a stand-in on loopback, which returns the gold answer.
"""

import json
import random
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import fmean

import openai

from router_core import Sample, read_samples
from router_core.bundle.folder import Bundle
from router_core.evaluation.scoring import SourceScorers

_WEEKS, _REQUESTS, _POOL, _CLIENTS = 3, 600, 1800, 32


@contextmanager
def stand_in(answers: Mapping[str, str]) -> Iterator[str]:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]
            choice = {"message": {"content": answers[asked["content"]]}, "finish_reason": "stop"}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [choice]}).encode())

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket.listen(2 * _CLIENTS)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


@contextmanager
def serving(*arguments: str) -> Iterator[tuple[openai.OpenAI, subprocess.Popen[str]]]:
    command = ["funnel-router", "serve", "--port=0", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            address = next(filter(None, (re.search(r"Serving at (\S+)", line) for line in process.stderr)))
            threading.Thread(target=sys.stderr.writelines, args=[process.stderr], daemon=True).start()
            yield openai.OpenAI(base_url=address[1], api_key="unused"), process
        finally:
            process.terminate()


def play(client: openai.OpenAI, rows: list[Sample], earlier: set[str]) -> None:
    scorers = SourceScorers.of(rows)

    def ask(row: Sample) -> tuple[bool, float]:
        reply = client.chat.completions.create(
            model="auto", messages=[{"role": "user", "content": row.question}]
        )
        return reply.model == "stand-in", scorers.score(
            row, (reply.choices[0].message.content or "").strip()
        )[1]

    with ThreadPoolExecutor(_CLIENTS) as clients:
        results = list(clients.map(ask, rows))
    new = [handed for row, (handed, _) in zip(rows, results, strict=True) if row.question not in earlier]
    print(
        f"  handed over {fmean(handed for handed, _ in results):.3f}, "
        f"and {fmean(new):.3f} of the {len(new)} that no earlier week had\n"
        f"  right {fmean(score for _, score in results):.3f}, "
        f"and {fmean(score for handed, score in results if not handed):.3f} of the bundle's own",
        flush=True,
    )


def main(first: str, data: str, later: str, place: str) -> None:
    draw, folder, earlier = random.Random(0), Path(place), set[str]()
    pool = draw.sample(read_samples(later), _POOL)
    bundle, log = shutil.copytree(first, folder / "bundle"), folder / "requests.jsonl"
    retrain = ["funnel-router", "train", data, str(log), f"--from={bundle}", f"--out={bundle}"]
    with (
        stand_in({row.question: row.answer for row in pool}) as url,
        serving(str(bundle), f"--handover={url}", "--handover-model=stand-in", f"--log-requests={log}") as (
            client,
            server,
        ),
    ):
        for week in range(_WEEKS):
            if week:
                subprocess.run(
                    [*retrain, f"--workspace={folder / 'workspace'}"], stdout=sys.stderr, check=True
                )
                server.send_signal(signal.SIGHUP)
            while _fingerprint(client) != Bundle.open(bundle).fingerprint:
                time.sleep(1)
            print(f"Week {week + 1}")
            play(client, rows := draw.choices(pool, k=_REQUESTS), earlier)
            earlier |= {row.question for row in rows}


def _fingerprint(client: openai.OpenAI) -> str:
    body = {"model": "auto", "messages": [{"role": "user", "content": "Hi"}]}
    return client.post("/route", cast_to=dict[str, str], body=body)["system_fingerprint"]


if __name__ == "__main__":
    main(*sys.argv[1:])
