"""How often topic tags agree with a file of labels (section 5.1)."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import Any

from router_core.data.cells import folded_name
from router_core.data.files import SUFFIXES, Dialect, check_sizes, read_tables
from router_core.data.locations import find_files
from router_core.data.rows import NoSample
from router_core.data.units import folded_text
from router_core.errors import InputError, error_context
from router_core.evaluation.bootstrap import bootstrap_mean


def tag_agreement(path: str, samples: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return one row per tagger, plus rows that count labels whose sample is untagged or not in the run."""
    by_id = {sample["sample_id"]: sample for sample in samples}
    by_question = {folded_text(sample["question"]): sample for sample in samples}
    groups: dict[str, list[bool]] = defaultdict(list)
    left_out = {"(no tag)": 0, "(not in the run)": 0}
    for label in _labels(path):
        sample = by_id.get(label.get("sampleid")) or by_question.get(folded_text(label.get("question", "")))
        if sample and sample["topic"]:
            groups[sample["tagger"]].append(folded_text(sample["topic"]) == folded_text(label["topic"]))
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
    with error_context(path):
        allowance = check_sizes(files := find_files(path, SUFFIXES), Dialect())
        for file in files:
            with read_tables(
                file, Dialect(), lambda names: "topic" in map(folded_name, names), allowance
            ) as tables:
                rows = [*chain(*tables.values())]
            for row in rows:
                if isinstance(row.fault, NoSample):
                    continue
                label = {
                    folded_name(name): str(value).strip()
                    for name, value in row.values.items()
                    if value is not None
                }
                if not (label.get("topic") and (label.get("sampleid") or label.get("question"))):
                    fault = (
                        row.fault
                        or f"it needs a `topic`, and a `sample_id` or `question`. It has {row.values}."
                    )
                    raise InputError(f"{row.place}: {fault}")
                labels.append(label)
    return labels
