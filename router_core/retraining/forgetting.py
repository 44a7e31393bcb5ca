"""Take the rows that have left the data out of a bundle's router.

Four of its files hold something of single rows: the n-grams, the finder's own, the head's points and the
reference.
"""

from collections.abc import Sequence

import torch
from safetensors import numpy as arrays
from safetensors.torch import load, save
from torch import Tensor

from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import FINDER, GATES, HEAD, NGRAMS, REFERENCE
from router_core.data.sample import SPLITS, StudySample
from router_core.inference.loaded import LoadedBundle
from router_core.inference.request import Route
from router_core.inference.router import Router
from router_core.inference.selector import Selector
from router_core.partition.gates import KEPT, Gates, Reference
from router_core.partition.head import NoveltyVectors, RoutingHead
from router_core.pooling.finder import Finder
from router_core.pooling.mixing import mix_turns
from router_core.pooling.ngrams import Ngrams
from router_core.pooling.wrapping import spelling_examples


def ngrams_of(ngrams: Ngrams | None, rows: Sequence[StudySample]) -> dict[str, bytes]:
    """A router's file of n-grams, if it has any, with only those that several units of `rows` have."""
    if ngrams is None:
        return {}
    train = [row for row in rows if row.split == "train"]
    limited = ngrams.limited_to([row.user_turn for row in train], [row.unit for row in train])
    return {NGRAMS: arrays.save(vars(limited))}


def finder_of(bundle: Bundle, rows: Sequence[StudySample]) -> dict[str, bytes]:
    """The same for the finder."""
    if FINDER not in bundle.manifest.files:
        return {}
    examples = spelling_examples([row for row in rows if row.split == "train"])
    return {FINDER: Finder.from_bytes(bundle.read(FINDER)).limited_to(*examples).to_bytes()}


def vectors_of(loaded: LoadedBundle, rows: Sequence[StudySample]) -> dict[str, bytes]:
    """The head and the reference, with the vectors of `rows`, which are in random order, for the stored ones.

    A bundle does not say which vector is which row's, so they are all computed again.
    """
    bundle, clusters = loaded.bundle, len(loaded.bundle.manifest.routing.clusters)
    head = RoutingHead(**load(bundle.read(HEAD)))
    most = KEPT | {"train": max(KEPT["train"], len(head.points))}
    rows = [row for split in SPLITS for row in [r for r in rows if r.split == split][: most[split]]]
    loaded.selector = recorder = _Recorder(bundle, loaded.backbone.model.device)
    Router(loaded).route(rows)

    vectors, leading, *general = (torch.cat(part).cpu() for part in zip(*recorder.seen, strict=True))
    novelty = NoveltyVectors(*general)
    found, whitened = head(vectors, novelty, leading), head.whiten(novelty)
    if bundle.manifest.routing.added:
        found = Gates(**load(bundle.read(GATES)))(found, whitened, clusters)
    near, splits = ~found.far, [row.split for row in rows]

    voting = near & (found.cluster < clusters) & torch.tensor([split == "train" for split in splits])
    files = {HEAD: save(head.with_voters(vectors[voting]).tensors())}
    if REFERENCE in bundle.manifest.files:
        splits = [split for split, kept in zip(splits, near.tolist(), strict=True) if kept]
        files[REFERENCE] = save(vars(Reference.of(whitened[near], splits, found.cluster[near])))
    return files


class _Recorder(Selector):
    """Keeps what the head gets for each prompt."""

    def __init__(self, bundle: Bundle, device: torch.device) -> None:
        super().__init__(bundle, device)
        self.seen: list[tuple[Tensor, ...]] = []

    def _route(self, vectors: Tensor, novelty: NoveltyVectors, shares: dict[int, float]) -> Route:
        mixed = mix_turns(vectors, shares.values())[None] if len(shares) > 1 else vectors
        self.seen.append(
            (mixed, vectors[:1], novelty.vectors[:1], novelty.tokens[:1], novelty.leeway[:1] > 1)
        )
        return super()._route(vectors, novelty, shares)
