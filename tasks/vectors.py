"""One vector a sample, by each representation."""

from dataclasses import dataclass
from pathlib import Path

import torch

from router_core.backbone.batching import batches_by_length
from router_core.backbone.resolve import choose_device
from router_core.data.sample import SPLITS
from router_core.partition.head import General
from router_core.pooling.config import Representation
from router_core.pooling.fixed import FIXED_POOLERS
from router_core.pooling.folded import FoldedFunnel
from router_core.pooling.tokens import TokenBatch
from router_core.progress import progress
from storage.tables import read_table, read_vectors, write_table, write_vectors
from storage.workspace import Workspace
from tasks.encoded import EncodedVectors
from tasks.funnel import TrainedFunnel
from tasks.samples import Samples
from tasks.states import States
from tasks.step import Step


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


def general_vectors(vectors: Vectors) -> Vectors:
    """What a routing head reads beside `vectors`, to notice what it has not seen."""
    return PooledVectors(vectors.states, "average") if isinstance(vectors, PooledVectors) else vectors


def read_general(step: Vectors, workspace: Workspace, sample_ids: list[str]) -> General:
    artifact = step.artifact(workspace)
    vectors = torch.from_numpy(read_vectors(artifact, sample_ids))
    if isinstance(step, EncodedVectors):
        return General.whole(vectors)
    tokens = {row["sample_id"]: row["tokens"] for row in read_table(artifact, "lengths")}
    return General(vectors, torch.tensor([tokens[name] for name in sample_ids], dtype=torch.float32))
