"""Random bundles on one base model, and traffic that goes on while a real server switches between them."""

import hashlib
import json
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import httpx
from handmade import SYSTEM
from safetensors.torch import load_file, save_file
from serving import chat, metric
from tiny import DEMO_ROWS, backbone_of

from benchmarks.random_bundle import random_bundle
from router_core import Router
from router_core.bundle.folder import Bundle
from router_core.bundle.replacing import replacing
from router_core.experts.config import LoraSettings

QUESTIONS = [row["question"] for row in DEMO_ROWS[::120]]
# The last ones are long enough for the prefix caches.
CHATS = [*map(chat, QUESTIONS), *([*SYSTEM, *chat(question)] for question in QUESTIONS[:3])]
TOKENS = 3


def made(model, folder, seed, rank=4):
    backbone = backbone_of(model, max_tokens=400, max_answer_tokens=100)
    return random_bundle(backbone, LoraSettings(rank=rank), 64, folder, seed).folder


def edited(folder, change):
    manifest = json.loads((folder / "bundle.json").read_text())
    change(manifest)
    (folder / "bundle.json").write_text(json.dumps(manifest))
    return folder


def two_bundles(model, folder):
    """They have the same ids, but other weights, names, templates and routing layers."""

    def change(manifest):
        manifest["routing"]["layer"] = 0
        manifest["prompting"]["template"] = "Be brief. " + manifest["prompting"]["template"]
        for expert in manifest["experts"]:
            expert["name"] = f"मौसम-{expert['id']}"

    return [edited(made(model, folder / "a", 1), change), made(model, folder / "b", 2)]


def misshapen(folder):
    """Its hashes are right, but its weights do not fit the model."""
    for path in folder.glob("experts/*/*.safetensors"):
        save_file({k: w[:, :-1].clone() if "lora_A" in k else w for k, w in load_file(path).items()}, path)
        name, digest = path.relative_to(folder).as_posix(), hashlib.sha256(path.read_bytes()).hexdigest()
        edited(folder, lambda manifest, new={name: digest}: manifest["files"].update(new))


def alone(folder):
    """The fingerprint, the expert and the text that this bundle gives to each chat."""
    replies = Router.load(folder).generate(CHATS, max_new_tokens=TOKENS)
    assert len({reply.route.expert for reply in replies}) > 1
    return [(Bundle.open(folder).fingerprint, reply.route.expert, reply.text) for reply in replies]


def put(bundle, place):
    """As `train --out` replaces a bundle."""
    with replacing(place) as draft:
        shutil.copytree(bundle, draft, dirs_exist_ok=True)
    return place


def until(condition):
    for _ in range(6000):
        if found := condition():
            return found
        time.sleep(0.02)
    raise AssertionError("it never happened")


class Operator:
    """Uses a server of `served`."""

    def __init__(self, client):
        self.log, self.process = client.log, client.process
        url = str(client.base_url).removesuffix("v1/")
        self.http = httpx.Client(base_url=url, headers={"Authorization": "Bearer test-key"}, timeout=120)

    def metric(self, name):
        return metric(self.http.get("/metrics").text, f"funnel_router_{name}")

    def reload(self):
        """Send SIGHUP, and return what the server says about it."""
        seen = len(self.log)
        self.process.send_signal(signal.SIGHUP)
        return until(lambda: next((s for s in self.log[seen:] if "erving " in s or "reload failed" in s), ""))

    def ask(self, number, stream=False):
        body = {"model": "auto", "messages": CHATS[number], "max_tokens": TOKENS, "stream": stream}
        response = self.http.post("/v1/chat/completions", json=body).raise_for_status()
        if stream:
            assert response.text.endswith("data: [DONE]\n\n")
            parts = [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]
            text = "".join(part["choices"][0]["delta"].get("content", "") for part in parts)
        else:
            parts = [response.json()]
            text = parts[0]["choices"][0]["message"]["content"]
        (origin,) = {(part["system_fingerprint"], part["model"]) for part in parts}
        return (*origin, text)

    def check_reloads(self, place, bundles, requests, reloads, clients=12):
        """The server has the first of the two bundles. Requests go on until both numbers are reached."""
        expected, numbers, over = [*map(alone, bundles)], count(), threading.Event()
        assert all(a[1] != b[1] and a[2] != b[2] for a, b in zip(*expected, strict=True))
        replies = []

        def send():
            while (number := next(numbers)) < requests or not over.is_set():
                replies.append((number % len(CHATS), self.ask(number % len(CHATS), stream=number % 3 == 0)))

        with ThreadPoolExecutor(clients) as pool:
            senders = [pool.submit(send) for _ in range(clients)]
            try:
                for turn in range(1, reloads + 1):
                    due = max(turn * requests // (reloads + 1), len(replies) + clients)
                    until(lambda due=due: len(replies) >= due or any(sender.done() for sender in senders))
                    put(bundles[turn % 2], place)
                    assert "Reloaded" in self.reload(), self.log
                    assert self.ask(-1) == expected[turn % 2][-1]
            finally:
                over.set()
        for sender in senders:
            sender.result()
        mixed = [(n, reply) for n, reply in replies if reply not in [own[n] for own in expected]]
        assert not mixed, (mixed, expected)
        assert len(replies) >= requests and len({reply[0] for _, reply in replies}) == 2
        until(lambda: self.metric("bundles_loaded") == 1)
        assert [self.ask(number) for number in range(len(CHATS))] == expected[reloads % 2]
        until(lambda: not self.metric("requests_running"))
        return len(replies) + reloads + len(CHATS)
