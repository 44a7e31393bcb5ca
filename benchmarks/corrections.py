"""Correct 20 prompts that a bundle gets wrong, with one `train --from`.

python -m benchmarks.corrections BUNDLE DATA.jsonl LATER.jsonl FOLDER

The bundle was trained on DATA. The prompts are drawn from LATER, which has calls that are new to it.
"""

import json
import random
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from router_core import Router, Sample, read_samples
from router_core.evaluation.scoring import SourceScorers

_CORRECTIONS = 20


def wrong(router: Router, rows: Sequence[Sample]) -> list[Sample]:
    scorers, replies = SourceScorers.of(rows), router.generate(rows)
    return [
        row for row, own in zip(rows, replies, strict=True) if scorers.score(row, own.text.strip())[1] < 1
    ]


def main(bundle: str, data: str, later: str, place: str) -> None:
    router, rows, folder = Router.load(bundle), read_samples(later), Path(place)
    random.Random(0).shuffle(rows)
    found: list[Sample] = []
    while rows and len(found) < _CORRECTIONS:
        found, rows = (found + wrong(router, rows[:64]))[:_CORRECTIONS], rows[64:]
    folder.mkdir()
    file, out = folder / "corrections.jsonl", folder / "bundle"
    lines = (json.dumps({"question": row.question, "answer": row.answer}) + "\n" for row in found)
    file.write_text("".join(lines), encoding="utf-8")

    flags = f"--from={bundle}", f"--out={out}", f"--workspace={folder / 'workspace'}"
    subprocess.run(
        ["funnel-router", "train", data, str(file), *flags], check=True
    )  # it prints the test scores
    print(f"{len(found) - len(wrong(Router.load(out), found))} of {len(found)} corrections hold")


if __name__ == "__main__":
    main(*sys.argv[1:])
