"""One vector a sample, by each representation."""

from dataclasses import dataclass
from pathlib import Path

import torch

from router_core.backbone.batching import batches_by_length
from router_core.backbone.resolve import choose_device
from router_core.backbone.tokens import TokenBatch
from router_core.data.sample import SPLITS
from router_core.partition.head import NoveltyVectors
from router_core.pooling.config import Representation
from router_core.pooling.fixed import FIXED_POOLERS
from router_core.pooling.folded import FoldedFunnel
from router_core.progress import progress
from storage.tables import read_table, read_vectors, write_table, write_vectors
from storage.workspace import Workspace
from tasks.engine.step import Step
from tasks.stages.data.samples import Samples
from tasks.stages.pooling.encoder import EncodedVectors
from tasks.stages.pooling.states import States
from tasks.stages.pooling.training import TrainedFunnel


@dataclass(frozen=True)
class PooledVectors(Step):
    stage = "vectors"
    version = 2
    weight = "gpu"

    states: States
    representation: Representation
    funnel: TrainedFunnel | None = None

    @property
    def samples(self) -> Samples:
        return self.states.samples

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
        backbone, shards = self.states.backbone, self.states.load(workspace)
        device = choose_device(backbone.device)
        pool = (
            FoldedFunnel(self.funnel.load(workspace).to(device))
            if self.funnel
            else FIXED_POOLERS[self.representation]
        )
        sample_ids, vectors, lengths = [], [], []
        with progress(self.label, sum(map(shards.count, SPLITS)), "text") as bar:
            for ids, texts in shards.questions():
                tokens = [len(text.states) for text in texts]
                lengths += [{"sample_id": name, "tokens": n} for name, n in zip(ids, tokens, strict=True)]
                for batch in batches_by_length(tokens, backbone.batch_tokens):
                    sample_ids += [ids[index] for index in batch]
                    vectors.append(pool(TokenBatch.of([texts[index] for index in batch], device)).cpu())
                    bar.update(len(batch))
        write_vectors(out, sample_ids, torch.cat(vectors).numpy())
        write_table(out, "lengths", lengths)


Vectors = PooledVectors | EncodedVectors


def novelty_vectors(vectors: Vectors) -> Vectors:
    """What a routing head reads beside `vectors`, to notice what it has not seen."""
    return PooledVectors(vectors.states, "average") if isinstance(vectors, PooledVectors) else vectors


def read_novelty(step: Vectors, workspace: Workspace, sample_ids: list[str]) -> NoveltyVectors:
    artifact = step.artifact(workspace)
    vectors = torch.from_numpy(read_vectors(artifact, sample_ids))
    if isinstance(step, EncodedVectors):
        return NoveltyVectors.whole(vectors)
    tokens = {row["sample_id"]: row["tokens"] for row in read_table(artifact, "lengths")}
    return NoveltyVectors(vectors, torch.tensor([tokens[name] for name in sample_ids], dtype=torch.float32))
