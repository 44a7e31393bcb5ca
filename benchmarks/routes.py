"""How steady a bundle's routes are, and what its fallback catches.

python -m benchmarks.routes BUNDLE DATA.jsonl [OUT_OF_SCOPE.jsonl]

It draws up to 1,500 of the rows that DATA marks as test rows. Every third
out-of-scope question is left out, because the fallback's distance was chosen on those.
"""

import json
import random
import sys
from pathlib import Path
from statistics import fmean

from router_core import Router, read_samples


def main(bundle: str, data: str, out_of_scope: str | None = None) -> None:
    router = Router.load(bundle)
    rows = [row for row in read_samples(data) if row.split == "test"]
    rows = random.Random(0).sample(rows, min(len(rows), 1500))
    routes = router.route([row.question for row in rows])
    print(f"False alarms on {len(rows)} rows: {fmean(route.fallback for route in routes):.3f}")
    for language in sorted({str(row.language) for row in rows}):
        own = [
            route.fallback for route, row in zip(routes, rows, strict=True) if str(row.language) == language
        ]
        print(f"  {language}: {sum(own)} of {len(own)}")

    texts = [row.question[:1].upper() + row.question[1:] + "?."[n % 2] for n, row in enumerate(rows)]
    pairs = list(zip(routes, router.route(texts), strict=True))
    print("With a capital letter and a final mark:")
    print(f"  moved: {fmean(old.expert_id != new.expert_id for old, new in pairs):.3f}")
    print(f"  into or out of the fallback: {fmean(old.fallback != new.fallback for old, new in pairs):.3f}")
    print(f"  false alarms: {fmean(new.fallback for _, new in pairs):.3f}")

    if out_of_scope:
        lines = Path(out_of_scope).read_text(encoding="utf-8").splitlines()
        far = router.route([json.loads(line)["question"] for n, line in enumerate(lines) if n % 3])
        print(f"Out of scope: {sum(route.fallback for route in far)} of {len(far)} caught")


if __name__ == "__main__":
    main(*sys.argv[1:])
