"""Train on a file without some rows of two topics, then add those rows with `train --from`.

python -m benchmarks.retraining FILE.jsonl FOLDER TOPIC TOPIC --model ID [other flags of train]
"""

import json
import shlex
import sys
from pathlib import Path

from benchmarks.commands import run
from router_core import Router
from router_core.bundle.folder import Bundle
from router_core.data.units import short_hash

_GROWTH = 0.1


def main(file: str, place: str, first_topic: str, second_topic: str, *flags: str) -> None:
    lines, folder = Path(file).read_text(encoding="utf-8").splitlines(keepends=True), Path(place)
    rows = [json.loads(line) for line in lines]
    # Translations of one request stay together.
    order = sorted(range(len(rows)), key=lambda i: short_hash(rows[i].get("group", i)))
    in_topics = [i for i in order if rows[i]["topic"] in (first_topic, second_topic)]
    added = set(in_topics[: round(len(rows) * _GROWTH / (1 + _GROWTH))])
    folder.mkdir()
    old_file, new_file, old, new = (folder / name for name in ("old.jsonl", "new.jsonl", "old", "new"))
    for path, is_new in ((old_file, False), (new_file, True)):
        path.write_text("".join(t for i, t in enumerate(lines) if (i in added) == is_new), encoding="utf-8")

    train = ["funnel-router", "train", *flags, "--workspace", str(folder / "workspace"), str(old_file)]
    _, fresh = run(shlex.join([*train, "--out", str(old)]))
    _, again = run(shlex.join([*train, str(new_file), "--from", str(old), "--out", str(new)]))
    print(f"{len(added)} rows added to {len(rows) - len(added)}")
    print(f"fresh {fresh:.0f} s, --from {again:.0f} s, ratio {again / fresh:.3f}")

    before, after = Bundle.open(old), Bundle.open(new)
    for expert in before.manifest.experts:
        files = [name for name in before.manifest.files if name.startswith(f"experts/{expert.id}/")]
        print(
            expert.name, "identical" if all(before.read(n) == after.read(n) for n in files) else "retrained"
        )
    prompts = [row["question"] for i, row in enumerate(rows) if i not in added]
    routes = ([route.expert for route in Router.load(bundle).route(prompts)] for bundle in (old, new))
    print(
        f"{sum(a == b for a, b in zip(*routes, strict=True))} of {len(prompts)} old prompts keep their expert"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
