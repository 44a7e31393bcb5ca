"""How a bundle that saw only single questions routes a second turn.

python -m benchmarks.follow_ups BUNDLE     (the demo's)
python -m benchmarks.follow_ups BUNDLE DATA.jsonl

The first counts the short follow-ups that keep their opening's expert. The second puts a test row of DATA
after one on another topic, and counts those that get the same expert as they do alone.
"""

import json
import random
import sys
from pathlib import Path

from router_core import Router, read_samples

_CASES = Path(__file__).parents[1] / "tests" / "cases" / "follow_ups.json"
_SWITCHES = 200
Case = tuple[tuple[str, str, str], str]  # three turns, and the question whose expert they should get


def _follow_ups() -> list[Case]:
    return [
        ((opening, answer, text), opening)
        for opening, answer, texts in json.loads(_CASES.read_bytes())
        for text in texts
        if len(text) < len(opening)
    ]


def _switches(data: str) -> list[Case]:
    draw, rows = random.Random(0), [row for row in read_samples(data) if row.split == "test"]
    cases = []
    for row in draw.sample(rows, _SWITCHES):
        first = draw.choice([r for r in rows if r.language == row.language and r.topic != row.topic])
        cases.append(((first.question, first.answer, row.question), row.question))
    return cases


def main(bundle: str, data: str | None = None) -> None:
    cases, roles = _switches(data) if data else _follow_ups(), ("user", "assistant", "user")
    chats = [
        [{"role": r, "content": text} for r, text in zip(roles, turns, strict=True)] for turns, _ in cases
    ]
    for name, turns in (("the conversation", None), ("its last turn", 1)):
        router = Router.load(bundle, turns=turns)
        pairs = zip(router.route([alone for _, alone in cases]), router.route(chats), strict=True)
        print(f"Routed by {name}: {sum(a.expert == b.expert for a, b in pairs)} of {len(cases)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
