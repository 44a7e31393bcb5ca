"""What the Funnel and the n-grams each add to a bundle's router.

python -m benchmarks.router_parts BUNDLE DATA.jsonl

DATA marks its splits and topics. Each part's vectors of the training rows are clustered anew, with three
seeds. The figure is the share of test prompts whose cluster has mostly their topic, plain and wrapped.
"""

import random
import sys
from collections.abc import Sequence
from statistics import fmean, mode

import numpy as np
import torch
from safetensors.numpy import load
from sklearn.preprocessing import normalize

from benchmarks.wrapped import wrap, wrappers_by_kind
from router_core import Router, read_samples
from router_core.backbone.tokens import TokenBatch
from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import NGRAMS
from router_core.inference.loaded import LoadedBundle
from router_core.inference.selector import Selector
from router_core.partition.clusters import cluster_points
from router_core.pooling.ngrams import Ngrams

_TRAIN_ROWS, _TEST_ROWS, _SEEDS = 2000, 600, 3


class Recorder(Selector):
    """Keeps the Funnel's vector and the text of each prompt's question."""

    def __init__(self, bundle: Bundle, device: torch.device) -> None:
        super().__init__(bundle, device)
        self.vectors, self.texts = list[torch.Tensor](), list[str]()

    def pool(self, tokens: TokenBatch, texts: Sequence[str]) -> torch.Tensor:
        self.vectors.append(self._pooler(tokens)[0].cpu())
        self.texts.append(texts[0])
        return super().pool(tokens, texts)


def main(folder: str, data: str) -> None:
    bundle, draw, rows = Bundle.open(folder), random.Random(0), read_samples(data)
    train, test = (
        draw.sample(own, min(len(own), most))
        for split, most in (("train", _TRAIN_ROWS), ("test", _TEST_ROWS))
        for own in [[row for row in rows if row.split == split]]
    )
    kinds = [*wrappers_by_kind("test").values()]
    core = LoadedBundle(bundle, generates=False)
    core.selector = seen = Recorder(bundle, core.backbone.model.device)
    Router(core).route([*train, *test, *(wrap(row, draw.choice(kinds), draw) for row in test)])

    ngrams, pooled = Ngrams(**load(bundle.read(NGRAMS))), torch.stack(seen.vectors)
    parts = {
        "Funnel": pooled.numpy(),
        "n-grams": ngrams.predict(seen.texts),
        "both": ngrams(pooled, seen.texts).numpy(),
    }
    topics, k = np.array([row.topic for row in (*train, *test, *test)]), len(bundle.manifest.routing.clusters)
    fitted = np.arange(len(topics)) < len(train)
    print(f"K = {k}. Shares of the Funnel and the n-grams: {ngrams.shares.round(2)}")
    for name, vectors in parts.items():
        found = []
        for seed in range(_SEEDS):
            clusters = cluster_points(normalize(vectors), fitted, k, seed)[1]
            topic_of = np.array([mode(topics[fitted & (clusters == cluster)]) for cluster in range(k)])
            found.append((topic_of[clusters] == topics)[~fitted].reshape(2, -1).mean(axis=1))
        plain, wrapped = map(fmean, zip(*found, strict=True))
        print(f"{name}: {plain:.3f} plain, {wrapped:.3f} wrapped")


if __name__ == "__main__":
    main(*sys.argv[1:])
