"""The README, followed to the letter with the built wheel, in a folder that has packages of our names."""

import csv
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

import httpx
import pytest
from tiny import DEMO_ROWS, SMOLLM

pytestmark = pytest.mark.operations
ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The `bin` of an environment that has the wheel and borrows its dependencies, but not the checkout."""
    folder = tmp_path_factory.mktemp("installed")
    shutil.copytree(
        ROOT, folder / "source", ignore=shutil.ignore_patterns(".*", "*.egg-info", "workspace", "build")
    )
    venv.create(folder / "env", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, folder / "source"], check=True)
    python = folder / "env/bin/python"
    subprocess.run([*pip, "--python", python, "install", "--no-deps", *folder.glob("*.whl")], check=True)
    (next(folder.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return python.parent


def test_the_readme_works_as_written(installed, tiny, prefect_api, tmp_path):
    for name in ("tasks.py", "flows/__init__.py", "storage/__init__.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("raise SystemExit('the wrong package was imported')")
    with (tmp_path / "faq.csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = [("Question", "Answer"), *((row["question"], row["answer"]) for row in DEMO_ROWS[::3][:300])]
        csv.writer(file, delimiter=";").writerows(rows)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    (tmp_path / "faq.yaml").write_text(
        re.search(r"```yaml\n(.*?)```", README, re.DOTALL)[1].replace(SMOLLM, tiny("llama"))
    )

    path = f"{installed}{os.pathsep}{os.environ['PATH']}"
    place = {
        "cwd": tmp_path,
        "text": True,
        "env": os.environ | {"PATH": path, "PREFECT_API_URL": prefect_api},
    }
    small = [
        f"backbone.model={tiny('llama')}",
        f"encoder.model={tiny('xlm_roberta')}",
        "layers=1",
        "funnel.epochs=1",
    ]
    small += [
        "backbone.max_answer_tokens=4",
        "backbone.max_cut_rows=1",
        "experts.steps=1",
        "partition.reducer=none",
        "compute.workers=2",
    ]
    commands = [
        shlex.split(line.replace(SMOLLM, tiny("llama")), comments=True)
        for block in re.findall(r"```sh\n(.*?)```", README, re.DOTALL)
        for line in block.replace("\\\n", "").splitlines()
        if line.startswith("funnel-router")
    ]
    (serve,) = (command for command in commands if command[1] == "serve")
    said = {}
    for command in commands:
        if command is not serve:
            settings = (
                small[: None if command[1] == "train" else -1]
                if command[1] in ("demo", "train", "study")
                else []
            )
            settings += ["sources.0.limit=300"] if command[1] == "demo" else []
            done = subprocess.run(
                [*command, *(w for s in settings for w in ("--set", s))], capture_output=True, **place
            )
            assert done.returncode == 0, done.stderr
            said[command[1]] = done.stdout
    assert said.keys() == {"demo", "inspect", "train", "study", "sql"}
    assert said["demo"].endswith("run: funnel-router serve workspace/bundle\n") and "Tallinn" in said["demo"]
    assert "One adapter" in said["train"] and "funnel" in said["sql"]

    with subprocess.Popen([*serve, "--port", port], **place) as server:
        try:
            while server.poll() is None and not answers(f"http://127.0.0.1:{port}/health"):
                time.sleep(0.2)
            snippets = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
            printed = [
                subprocess.check_output(["python", "-c", code.replace("8000", port)], **place)
                for code in snippets
            ]
        finally:
            server.terminate()
    assert len(printed) == 2 and len({text.split()[0] for text in printed}) == 1  # both name the same expert


def answers(url):
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False
