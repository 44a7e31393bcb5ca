"""Measure time and peak memory at 7,000 and 70,000 rows. Each size runs in its own process."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from flows.config_file import PRESETS
from storage.warehouse import publish, query
from storage.workspace import Workspace

SIZES = (7_000, 70_000)
STAGES = {"dump": ["states", "shards"], "Funnel": ["funnel"], "UMAP": ["reduced"]}


def save_backbone(folder: Path, vocabulary: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(vocabulary)
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig.from_dict({"vocab_size": len(tokenizer), **shape})).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def measure(folder: Path, rows: int) -> dict[str, tuple[float, float | None]]:
    demo = [json.loads(line) for line in (PRESETS / "demo.jsonl").read_text(encoding="utf-8").splitlines()]
    with (folder / "data.jsonl").open("w", encoding="utf-8") as file:
        for number in range(rows):
            row = demo[number % len(demo)]
            print(
                json.dumps(
                    row | {"question": f"{row['question']} #{number:05}", "id": number, "group": number}
                ),
                file=file,
            )
    config = {
        "backbone": {"model": "model", "shard_mb": 8},  # so that the smaller size fills several shards too
        "sources": [{"path": "data.jsonl"}],
        "representations": ["funnel"],
        "funnel": {"recipe": "paper", "width": 32, "epochs": 1},
        "partition": {"dimensions": 16},
        "experts": {"recipe": "independent"},  # no trunk
    }
    (folder / "study.yaml").write_text(json.dumps(config))
    command = [
        str(Path(sys.executable).with_name("funnel-router")),
        "study",
        "study.yaml",
        "--until=partition",
    ]
    subprocess.run([*command, f"--workspace={rows}"], cwd=folder, check=True, stdout=sys.stderr)

    workspace, costs = Workspace.open(str(folder / str(rows))), {}
    for name, stages in STAGES.items():
        sql = "SELECT sum(seconds) AS seconds, max(peak_memory_mb) AS memory FROM tasks WHERE stage IN $1"
        (cost,) = query(workspace, sql, [stages]).to_pylist()
        costs[name] = cost["seconds"], cost["memory"]
    started = time.perf_counter()
    publish(workspace)
    return {**costs, "publishing": (time.perf_counter() - started, None)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    with TemporaryDirectory() as folder:
        save_backbone(Path(folder) / "model", parser.parse_args().tokenizer)
        small, large = (measure(Path(folder), rows) for rows in SIZES)
    for name, (seconds, memory) in small.items():
        more_seconds, more_memory = large[name]
        line = f"{name:<11}{seconds:7.1f} s ->{more_seconds:7.1f} s ({more_seconds / seconds:.1f}x)"
        if memory and more_memory:
            line += f"{memory:8.0f} MB ->{more_memory:6.0f} MB ({more_memory / memory:.2f}x)"
        print(line)


if __name__ == "__main__":
    main()
