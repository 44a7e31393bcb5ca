"""How many questions keep their expert when other text surrounds them.

python -m benchmarks.wrapped BUNDLE DATA.jsonl [validation]

DATA marks its test rows. `wrappers.jsonl` is model-written, apart from the wrappers that the router learns
from, and shares no text with them. A question gets a wrapper in its own language or in English. A prompt that
enters or leaves the fallback has not kept its expert.
"""

import json
import random
import sys
from collections import defaultdict
from pathlib import Path

from router_core import Router, read_samples
from router_core.data.sample import Sample

_PROMPTS = 200  # per kind
Wrapper = dict[str, str]


def wrappers_by_kind(split: str) -> dict[str, list[Wrapper]]:
    by_kind = defaultdict(list)
    for wrapper in map(json.loads, Path(__file__).with_name("wrappers.jsonl").read_bytes().splitlines()):
        if wrapper["split"] == split:
            by_kind[wrapper["kind"]].append(wrapper)
    return by_kind


def wrap(row: Sample, wrappers: list[Wrapper], draw: random.Random) -> list[dict[str, str]]:
    language = draw.choice([row.language, row.language, "en"])
    wrapper = draw.choice([own for own in wrappers if own["language"] == language] or wrappers)
    kind, text, asked = wrapper["kind"], wrapper["text"], {"role": "user", "content": row.user_turn}
    if kind == "system":
        return [{"role": "system", "content": text}, asked]
    if kind == "note":
        return [asked, {"role": "user", "content": text}]
    if kind == "follow_up":
        return [asked, {"role": "assistant", "content": row.answer}, {"role": "user", "content": text}]
    return [{"role": "user", "content": text.replace("{question}", row.user_turn)}]


def main(bundle: str, data: str, split: str = "test") -> None:
    router, draw = Router.load(bundle), random.Random(0)
    rows = [row for row in read_samples(data) if row.split == split]
    rows = draw.sample(rows, min(len(rows), _PROMPTS))
    plain = router.route(rows)
    print(f"{len(rows)} rows, of which {sum(route.fallback for route in plain)} go to the fallback")
    for kind, wrappers in wrappers_by_kind(split).items():
        routes = router.route([wrap(row, wrappers, draw) for row in rows])
        kept = sum(old.expert_id == new.expert_id for old, new in zip(plain, routes, strict=True))
        print(f"{kind}: {kept} keep their expert, {sum(r.fallback for r in routes)} fall back", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
