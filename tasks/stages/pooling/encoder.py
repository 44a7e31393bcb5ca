"""Embed each question with the external sentence encoder."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from router_core.pooling.config import EncoderConfig
from router_core.pooling.encoder import encode, load_encoder
from storage.tables import write_vectors
from storage.workspace import Workspace
from tasks.engine.step import Step
from tasks.stages.data.samples import Samples


@dataclass(frozen=True)
class EncodedVectors(Step):
    stage = "vectors"
    version = 1
    representation: ClassVar[str] = "encoder"
    name = "encoder"
    label = "vectors encoder"
    layer = trained = None
    weight = "gpu"

    samples: Samples
    encoder: EncoderConfig

    def build(self, workspace: Workspace, out: Path) -> None:
        samples = self.samples.load(workspace)
        vectors = encode(load_encoder(self.encoder), [s.user_turn for s in samples], self.encoder.batch_size)
        write_vectors(out, [sample.sample_id for sample in samples], vectors)
