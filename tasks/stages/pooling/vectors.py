"""Pool each question's hidden states into one vector."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
from safetensors.torch import load_file

from router_core.backbone.batching import batches_by_length
from router_core.backbone.resolve import choose_device
from router_core.backbone.tokens import TokenBatch, TokenStates
from router_core.bundle.manifest import FINDER
from router_core.data.sample import SPLITS
from router_core.data.units import MIN_UNITS
from router_core.errors import InputError
from router_core.extensions import Extension
from router_core.partition.head import NoveltyVectors
from router_core.pooling.pooler import Pooler
from router_core.pooling.poolers import find_pooler
from router_core.progress import progress
from router_core.settings import AddedLater
from storage.tables import read_table, write_table
from storage.workspace import Workspace
from tasks.engine.keys import RenamedFrom
from tasks.engine.step import Step
from tasks.stages.data.samples import Samples
from tasks.stages.pooling.encoder import EncodedVectors
from tasks.stages.pooling.ngrams import blend_ngrams
from tasks.stages.pooling.projected import ProjectedVectors
from tasks.stages.pooling.states import States
from tasks.stages.pooling.targets import Targets
from tasks.stages.pooling.training import WEIGHTS, TrainedFunnel, TrainedPooler, TrainedPoolers
from tasks.stages.pooling.turns import TurnVectors, read_leading

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class PooledVectors(Step):
    stage = "vectors"
    version = 2
    weight = "gpu"

    states: States
    pooler: Annotated[Extension, RenamedFrom("representation")]
    trained: Annotated[TrainedPooler | None, RenamedFrom("funnel")] = None
    """The pooler's weights, if it has any."""
    blend_targets: Annotated[Targets | None, AddedLater(None)] = None
    """If given, an n-gram model learns them too, and adds its prediction to the pooler's."""

    def key_marks(self) -> dict[str, Any]:
        return {"ngram_units": MIN_UNITS, "ngram_penalty": "idf"} if self.blend_targets else {}

    @property
    def samples(self) -> Samples:
        return self.states.samples

    @property
    def representation(self) -> str:
        return self.pooler.name

    @property
    def layer(self) -> int:
        return self.states.layer

    @property
    def name(self) -> str:
        return f"{self.representation} L{self.layer}"

    @property
    def label(self) -> str:
        return f"vectors {self.name}"

    def build(self, workspace: Workspace, out: Path) -> None:
        shards = self.states.load(workspace)
        pool = Pooler(self.pooler, self._weights(workspace, choose_device(self.states.backbone.device)))
        with progress(self.label, sum(map(shards.count, SPLITS)), "text") as bar:
            lengths, vectors = self._pool(pool, shards.questions(), bar.update)
            turns = TurnVectors(*self._pool(pool, shards.turns(), lambda done: None))
        sample_ids = [row["sample_id"] for row in lengths]
        if self.blend_targets:
            ngrams, vectors = blend_ngrams(lengths, vectors, self.blend_targets, workspace, out)
            turns = turns.mapped(partial(ngrams, texts=[row["text"] for row in turns.rows]))
        turns.write_mixed(out, sample_ids, vectors)
        write_table(out, "lengths", lengths)
        if finder := self.states.finder:  # a bundle is made from this artifact, and the states may be evicted
            (out / FINDER).write_bytes(finder.artifact(workspace).verified(FINDER))

    def _pool(
        self, pool: Pooler, shards: Iterable[tuple[Rows, list[TokenStates]]], advance: Callable[[int], object]
    ) -> tuple[Rows, torch.Tensor]:
        """The rows with their numbers of `tokens`, and their vectors in the same order."""
        backbone, found, batches, order = self.states.backbone, Rows(), [], []
        device = choose_device(backbone.device)
        for rows, texts in shards:
            tokens = [len(text.states) for text in texts]
            for batch in batches_by_length(tokens, backbone.batch_tokens):
                order += [len(found) + index for index in batch]
                batches.append(pool(TokenBatch.of([texts[index] for index in batch], device)).cpu())
                advance(len(batch))
            found += [row | {"tokens": n} for row, n in zip(rows, tokens, strict=True)]
        if len({batch.shape[1] for batch in batches}) > 1 or not all(b.isfinite().all() for b in batches):
            raise InputError(
                f"The pooler {self.representation} must give every prompt a finite vector of the same width."
            )
        return found, torch.cat(batches)[torch.tensor(order).argsort()] if found else torch.empty(0)

    def _weights(self, workspace: Workspace, device: torch.device) -> dict[str, torch.Tensor] | None:
        if self.trained is None:
            return None
        with self.trained.artifact(workspace).on_disk() as folder:
            return {name: tensor.to(device) for name, tensor in load_file(folder / WEIGHTS).items()}


Vectors = PooledVectors | EncodedVectors | ProjectedVectors
# For each of the study's seeds, the vectors of every representation at every layer.
VectorsBySeed = dict[int, list[Vectors]]


def pool_states(
    states: Sequence[States],
    trained: TrainedPoolers,
    encoded: EncodedVectors | ProjectedVectors,
    representations: Sequence[str],
    seeds: Sequence[int],
    ngrams: bool,
) -> VectorsBySeed:
    def pooled(pooler: Extension, layer_states: States, seed: int) -> PooledVectors:
        weights = trained.get((pooler.name, layer_states.layer, seed))
        targets = weights.targets if ngrams and isinstance(weights, TrainedFunnel) else None
        return PooledVectors(layer_states, pooler, weights, targets)

    def vectors(representation: str, seed: int) -> list[Vectors]:
        if representation == "encoder":
            return [encoded]
        return [pooled(find_pooler(representation), layer_states, seed) for layer_states in states]

    return {seed: [step for name in representations for step in vectors(name, seed)] for seed in seeds}


def novelty_vectors(vectors: Vectors) -> Vectors:
    """The second input of a routing head, which it uses to detect prompts unlike the training data."""
    if isinstance(vectors, PooledVectors):
        return PooledVectors(vectors.states, find_pooler("average"))
    return vectors.encoded if isinstance(vectors, ProjectedVectors) else vectors


def read_novelty(step: Vectors, workspace: Workspace, sample_ids: list[str]) -> NoveltyVectors:
    """Of each sample's leading turn."""
    artifact = step.artifact(workspace)
    vectors = read_leading(artifact, sample_ids)
    if isinstance(step, EncodedVectors):
        return NoveltyVectors.whole(vectors)
    rows = [*read_table(artifact, "lengths"), *reversed(TurnVectors.read(artifact).rows)]
    by_id = {row["sample_id"]: row for row in rows}
    tokens = torch.tensor([by_id[name]["tokens"] for name in sample_ids], dtype=torch.float32)
    return NoveltyVectors(
        vectors, tokens, torch.tensor([bool(by_id[n].get("after_text")) for n in sample_ids])
    )
