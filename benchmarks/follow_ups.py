"""Count the short follow-ups that keep their opening's expert, with the demo's bundle.

python -m benchmarks.follow_ups BUNDLE
"""

import json
import sys
from pathlib import Path

from router_core import Router

_CASES = Path(__file__).parents[1] / "tests" / "cases" / "follow_ups.json"


def main(bundle: str) -> None:
    chats = [
        [
            {"role": role, "content": text}
            for role, text in zip(("user", "assistant", "user"), turns, strict=True)
        ]
        for opening, answer, follow_ups in json.loads(_CASES.read_bytes())
        for turns in ((opening, answer, text) for text in follow_ups if len(text) < len(opening))
    ]
    for name, turns in (("the conversation", None), ("its last turn", 1)):
        router = Router.load(bundle, turns=turns)
        pairs = zip(router.route([chat[:1] for chat in chats]), router.route(chats), strict=True)
        print(
            f"Routed by {name}: {sum(first.expert == then.expert for first, then in pairs)} of {len(chats)}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
