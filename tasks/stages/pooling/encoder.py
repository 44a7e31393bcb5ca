"""Embed each question with the external sentence encoder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

import torch

from router_core.data.follow_ups import earlier_turns, turn_shares
from router_core.data.sample import StudySample
from router_core.pooling.config import EncoderConfig
from router_core.pooling.encoder import encode, load_encoder
from router_core.settings import AddedLater
from storage.workspace import Workspace
from tasks.engine.step import Step
from tasks.stages.data.samples import Samples
from tasks.stages.pooling.turns import TurnVectors


@dataclass(frozen=True)
class EncodedVectors(Step):
    stage = "vectors"
    version = 1
    representation: ClassVar[str] = "encoder"
    name = "encoder"
    layer = trained = None
    weight = "gpu"

    samples: Samples
    encoder: EncoderConfig
    turns: Annotated[int, AddedLater(1)] = 1

    @property
    def label(self) -> str:
        return "vectors encoder" if self.turns == 1 else "vectors encoder chats"

    def build(self, workspace: Workspace, out: Path) -> None:
        samples = self.samples.load(workspace)
        turns = [turn for sample in samples for turn in self._deciding(sample)]
        texts = [*(sample.user_turn for sample in samples), *(turn["text"] for turn in turns)]
        vectors = torch.from_numpy(encode(load_encoder(self.encoder), texts, self.encoder.batch_size))
        sample_ids = [sample.sample_id for sample in samples]
        TurnVectors(turns, vectors[len(samples) :]).write_mixed(out, sample_ids, vectors[: len(samples)])

    def _deciding(self, sample: StudySample) -> list[dict[str, Any]]:
        places = earlier_turns(sample.history, sample.user_turn, self.turns)
        texts = [*(sample.history[place]["content"] for place in places), sample.user_turn]
        shares = turn_shares(texts) if places else {}
        return [{"sample_id": sample.sample_id, "text": texts[i], "share": s} for i, s in shares.items()]
