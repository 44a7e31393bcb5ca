"""docs/quickstart.md, run in one shell as it is written, with a tiny model."""

import csv
import json
import os
import re
import shlex
import socket
import sys
from pathlib import Path

import pytest
from tiny import DEMO_ROWS, SMOLLM

from router_core.bundle.folder import Bundle
from router_core.processes import process_group

pytestmark = [pytest.mark.operations, pytest.mark.long]
PAGE = (Path(__file__).parents[1] / "docs/quickstart.md").read_text(encoding="utf-8")
# What the page asks its reader to do by hand. The question is repeated, so that a wording is trained on.
REVIEW = """
import json, pathlib
file = pathlib.Path("reviewed.jsonl")
row = json.loads(file.read_text()) | {"completion": '{"name": "weather_forecast"}', "keep": True}
asked = [row["prompt"][0] | {"content": row["prompt"][0]["content"].replace("Oslo", city)} for city in
         ("Oslo", "Bergen", "Lima", "Kyoto", "Accra", "Perth")]
file.write_text("".join(json.dumps(row | {"prompt": [turn]}) + "\\n" for turn in asked))
"""


def test_the_quickstart_works_as_written(tiny, prefect_api, tmp_path):
    with (tmp_path / "faq.csv").open("w", encoding="utf-8", newline="") as file:
        rows = [("question", "answer"), *((row["question"], row["answer"]) for row in DEMO_ROWS[::3])]
        csv.writer(file).writerows(rows)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    small = [f"encoder.model={tiny('xlm_roberta')}", "funnel.epochs=1", "partition.k=3", "experts.steps=1"]
    small += ["backbone.max_answer_tokens=4", "backbone.max_cut_rows=1", "experts.baselines=[]"]
    settings = shlex.join(word for setting in small for word in ("--set", setting))
    metrics = f"curl -sf http://127.0.0.1:{port}/metrics"
    reloaded = f"until {metrics} | grep 'reloads_total.* 1'; do sleep 1; done; {metrics}"
    script = (
        "\n".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL))
        .replace("8000", port)
        .replace(f"{SMOLLM} --out week-1", f"{tiny('llama')} --out week-1 {settings}")
        .replace("reviewed.jsonl\n", f"reviewed.jsonl\npython -c {shlex.quote(REVIEW)}\n")
        .replace("kill $server", f"{reloaded}; kill $server")
    )
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "PREFECT_API_URL": prefect_api, "no_proxy": "127.0.0.1"}
    with (
        (tmp_path / "said").open("w") as out,
        process_group(["bash", "-ec", script], 10, cwd=tmp_path, env=env, stdout=out) as shell,
    ):
        assert shell.wait(timeout=1200) == 0

    said, old, new = (tmp_path / "said").read_text(), *(Bundle.open(tmp_path / f"week-{n}") for n in (1, 2))
    reply = json.loads(re.search(r'\{"id":.*\}', said)[0])
    assert reply["system_fingerprint"] == old.fingerprint != new.fingerprint and new.names == old.names
    assert said.count("Recommendation:") == 2 and "Retrained " in said
    assert f"0 of {len(rows) - 1} prompts change expert." in said
    assert f'funnel_router_bundle_info{{fingerprint="{new.fingerprint}"}} 1' in said
