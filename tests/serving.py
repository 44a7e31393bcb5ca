"""What the serving tests share: the reference, and a server in a process of its own."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import httpx
import openai
import torch
from peft import PeftModel
from studies import rows
from tiny import reference_model
from transformers import AutoTokenizer

from router_core.bundle.local_models import model_location
from router_core.inference.answering import answer_samples

COMMAND = Path(sys.executable).with_name("funnel-router")
VLLM = os.environ.get("FUNNEL_ROUTER_VLLM", "vllm")
TIE = 5e-5  # gaps between a tiny model's logits were seen to move by 2.5e-5 from AVX2 to AVX-512


def routed_questions(workspace, representation="funnel", each=2, fallback="trunk"):
    """Questions for each expert and for the fallback, with the expert id that the study gave them.

    Held-out questions come first, because a run with a trunk routes varied copies of the others.
    """
    found = rows(
        workspace,
        f"""SELECT question, if(fallback, '{fallback}', 'c' || cluster) AS expert
            FROM routes JOIN samples USING (run, sample_id) WHERE representation = '{representation}'
            QUALIFY row_number() OVER (PARTITION BY expert ORDER BY split = 'train', sample_id) <= {each}
            ORDER BY sample_id""",
    )
    assert {row["expert"] for row in found} == {"c0", "c1", "c2", fallback}
    return {row["question"]: row["expert"] for row in found}


def base_of(bundle):
    return model_location(json.loads((bundle / "bundle.json").read_text())["base"]["model"])


@cache
def reference(bundle, expert):
    """Stock transformers, with stock PEFT for an expert."""
    model = reference_model(base_of(bundle))
    model = model if expert == "base" else PeftModel.from_pretrained(model, bundle / "experts" / expert)
    return model, AutoTokenizer.from_pretrained(base_of(bundle))


@cache
def reference_text(bundle, expert, question, max_tokens=8):
    return reference_reply(bundle, expert, chat(question), max_tokens)


@cache
def reference_texts(bundle, expert, question, max_tokens):
    return [*greedy_replies(bundle, expert, chat(question), max_tokens)]


def reference_reply(bundle, expert, messages, max_tokens):
    return next(greedy_replies(bundle, expert, messages, max_tokens))


def greedy_replies(bundle, expert, messages, max_tokens, start=()):
    """The greedy reply, and then the others that ties allow: rounding decides those, and differs by CPU."""
    model, tokenizer = reference(bundle, expert)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    stops, tokens, logits = tokenizer.convert_tokens_to_ids(["<|end|>", "</s>"]), [*start], ()
    if len(tokens) < max_tokens and not {*tokens} & {*stops}:
        output = model.generate(
            input_ids=torch.tensor([prompt + tokens]),
            max_new_tokens=max_tokens - len(tokens),
            do_sample=False,
            eos_token_id=stops,
            output_logits=True,
            return_dict_in_generate=True,
        )
        tokens, logits = output.sequences[0, len(prompt) :].tolist(), output.logits
    yield tokenizer.decode(tokens, skip_special_tokens=True)
    for place, (row,) in enumerate(logits, len(start)):
        for tied in {*torch.where(row > row.max() - TIE)[0].tolist()} - {tokens[place]}:
            yield from greedy_replies(bundle, expert, messages, max_tokens, [*tokens[:place], tied])


def answer_texts(*given, **named):
    return [answered.answer for answered in answer_samples(*given, **named)]


def chat(question):
    return [{"role": "user", "content": question}]


def ask(client, question, stream=False, **options):
    """The reply's text and its expert's id."""
    options = {"model": "auto", "max_tokens": 8, **options}
    reply = client.chat.completions.create(messages=chat(question), stream=stream, **options)
    if not stream:
        return reply.choices[0].message.content, reply.route["expert_id"]
    chunks = list(reply)
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks), chunks[0].route["expert_id"]


def check_replies(client, folder, questions, max_tokens=8):
    def one(numbered):
        return ask(client, numbered[1], stream=numbered[0] % 2 == 0, max_tokens=max_tokens)

    with ThreadPoolExecutor(len(questions)) as pool:
        replies = list(pool.map(one, enumerate(questions)))
    assert [expert for _, expert in replies] == [*questions.values()]
    for (text, expert), question in zip(replies, questions, strict=True):
        assert text in reference_texts(folder, expert, question, max_tokens)


def metric(text, name):
    """The sum of a metric's series; `name` may go on into its labels."""
    return sum(float(line.split()[-1]) for line in text.splitlines() if line.startswith(name))


@contextmanager
def served(bundle, *arguments, key="test-key"):
    """`funnel-router serve` on a free loopback port, as an `openai` client with the server's `log`."""
    command = [COMMAND, "serve", bundle, "--port", "0", *arguments]
    environment = os.environ | {"FUNNEL_ROUTER_API_KEY": key}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        log = []
        try:
            for line in process.stderr:
                log.append(line)
                if address := re.search(r"Serving at (\S+)", line):
                    break
            else:
                raise AssertionError("".join(log))
            reader = threading.Thread(target=log.extend, args=[process.stderr])
            reader.start()
            with openai.OpenAI(base_url=address[1], api_key=key, max_retries=0, timeout=120) as client:
                client.log, client.process = log, process
                yield client
        finally:
            process.terminate()
            process.wait(90)
        reader.join()
    assert process.returncode == 0 and "Traceback" not in "".join(log), "".join(log)


@contextmanager
def stock_vllm(model, log, *flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        VLLM,
        "serve",
        model,
        "--host=127.0.0.1",
        f"--port={port}",
        "--dtype=float32",
        "--enforce-eager",
    ]
    command += ["--enable-lora", "--max-loras=4", *flags]
    environment = os.environ | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=environment, stdout=output, stderr=output) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as http,
    ):
        try:
            while True:
                assert process.poll() is None, log.read_text()
                with suppress(httpx.TransportError):
                    if http.get("/health").is_success:
                        break
                time.sleep(0.5)
            yield http
        finally:
            process.terminate()
