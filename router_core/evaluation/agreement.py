"""How often topic tags agree with a file of labels (section 5.1)."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from router_core.data.files import SUFFIXES, read_rows
from router_core.data.locations import find_files
from router_core.data.splits import plain_form
from router_core.errors import InputError
from router_core.evaluation.bootstrap import bootstrap_mean


def tag_agreement(path: str, samples: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """A row for each tagger, and one each for labels whose sample has no tag or is not in the run."""
    by_column = {
        "sample_id": {sample["sample_id"]: sample for sample in samples},
        "question": {plain_form(sample["question"]): sample for sample in samples},
    }
    groups: dict[str, list[bool]] = defaultdict(list)
    left_out = {"(no tag)": 0, "(not in the run)": 0}
    for label in _labels(path):
        sample = by_column["sample_id"].get(label.get("sample_id", "")) or by_column["question"].get(
            plain_form(label.get("question", ""))
        )
        if sample and sample["topic"]:
            groups[sample["tagger"]].append(plain_form(sample["topic"]) == plain_form(label["topic"]))
        else:
            left_out["(no tag)" if sample else "(not in the run)"] += 1
    if not groups:
        raise InputError(f"{path}: no label belongs to a sample that has a topic ({left_out}).")
    columns = ("tagger", "n", "agreement", "ci_low", "ci_high")
    rows: list[tuple[Any, ...]] = []
    for tagger, agreed in sorted(groups.items()):
        mean = bootstrap_mean(agreed, list(map(str, range(len(agreed)))), seed=0)
        rows.append((tagger, mean.n, mean.score, mean.ci_low, mean.ci_high))
    rows += [(reason, count, None, None, None) for reason, count in left_out.items() if count]
    return [dict(zip(columns, row, strict=True)) for row in rows]


def _labels(path: str) -> list[dict[str, str]]:
    labels = []
    try:
        for file in find_files(path, SUFFIXES):
            for where, row in read_rows(file, "utf-8-sig", None, None):
                label = {
                    name.strip().casefold(): str(value).strip()
                    for name, value in row.items()
                    if value is not None
                }
                if not (label.get("topic") and (label.get("sample_id") or label.get("question"))):
                    raise InputError(
                        f"{where} needs a `topic`, and a `sample_id` or `question`. It has {row}."
                    )
                labels.append(label)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return labels
