"""Print the locales and scenarios of MASSIVE that calls.jsonl leaves out, as JSON Lines.

python -m benchmarks.other_calls MASSIVE_FOLDER calls.jsonl > other.jsonl
"""

import json
import random
import sys
from collections import defaultdict

from router_core import Sample, read_samples

UTTERANCES = 50  # per scenario


def main(massive: str, calls: str) -> None:
    seen = read_samples(calls)
    languages, topics = {sample.language for sample in seen}, {sample.topic for sample in seen}
    scenarios: dict[str, dict[str | None, list[Sample]]] = defaultdict(lambda: defaultdict(list))
    for sample in read_samples(massive, reader="massive"):
        if sample.language not in languages and sample.metadata["scenario"] not in topics:
            scenarios[sample.metadata["scenario"]][sample.group].append(sample)
    for topic, utterances in scenarios.items():
        for translations in random.Random(0).sample(list(utterances.values()), UTTERANCES):
            for sample in translations:
                fields = {name: getattr(sample, name) for name in ("question", "answer", "language", "group")}
                print(json.dumps(fields | {"topic": topic}))


if __name__ == "__main__":
    main(*sys.argv[1:])
