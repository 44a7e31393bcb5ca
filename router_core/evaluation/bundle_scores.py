"""Score a bundle on samples that it has not seen."""

import importlib
import math
import numbers
import runpy
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from router_core.backbone.batching import in_batches
from router_core.data.sample import Sample
from router_core.data.splits import units_of
from router_core.errors import InputError
from router_core.evaluation.bootstrap import bootstrap_mean
from router_core.inference.router import Router
from router_core.progress import progress

Scorer = Callable[[Sample, str], tuple[str, float]]


def load_scorer(reference: str) -> Scorer:
    """A user's `function(sample, answer) -> number`, named as FILE.py:function or module:function."""
    place, _, name = reference.rpartition(":")
    if not (place and name):
        raise InputError(f"--scorer {reference} must look like my_scorer.py:function or module:function.")
    try:
        names = runpy.run_path(place) if place.endswith(".py") else vars(importlib.import_module(place))
    except (OSError, ImportError) as error:
        raise InputError(f"Cannot load the scorer {reference}: {error}") from None
    if not callable(function := names.get(name)):
        raise InputError(f"{place} has no function {name!r}.")

    def score(sample: Sample, answer: str) -> tuple[str, float]:
        value = function(sample, answer)
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise InputError(f"The scorer {name} must return a number, and gave {value!r}.")
        return name, float(value)

    return score


def evaluate(router: Router, samples: Sequence[Sample], scorer: Scorer) -> list[dict[str, Any]]:
    """By scorer, the mean and its interval: `overall`, and for each expert that answered."""
    scores, units = defaultdict(list), defaultdict(list)
    with progress("evaluate", len(samples), "answer") as bar:
        for batch in in_batches(zip(samples, units_of(samples), strict=True), 128):
            for (sample, unit), reply in zip(
                batch, router.generate([sample for sample, _ in batch]), strict=True
            ):
                name, score = scorer(sample, reply.text.strip())
                for expert in ("", reply.route.expert):
                    scores[name, expert].append(score)
                    units[name, expert].append(unit)
            bar.update(len(batch))
    return [
        {
            "scorer": name,
            "expert": expert or "overall",
            **asdict(bootstrap_mean(values, units[name, expert], seed=0)),
        }
        for (name, expert), values in sorted(scores.items())
    ]
