"""Give a topic to the samples that have none. Topics only measure the clusters; nothing trains on them."""

from dataclasses import dataclass
from pathlib import Path

from router_core.endpoint.requests import count_failures
from router_core.evaluation.tagging import nearest_categories, tag_request
from router_core.evaluation.taxonomy import TaggerConfig
from router_core.pooling.encoder import encode, load_encoder
from router_core.vllm.config import VllmConfig
from storage.tables import read_vectors, write_table
from storage.workspace import Workspace
from tasks.engine.step import Step
from tasks.stages.data.samples import Samples
from tasks.stages.endpoint import EndpointStep, write_failures
from tasks.stages.pooling.encoder import EncodedVectors


@dataclass(frozen=True)
class LlmTags(EndpointStep):
    stage = label = "tags"
    version = 1
    role = "tagger"

    samples: Samples
    categories: list[str]

    def build(self, workspace: Workspace, out: Path) -> None:
        samples = [sample for sample in self.samples.load(workspace) if sample.topic is None]
        with self.connect(workspace) as tagger:
            outcomes = tagger.ask([tag_request(sample, self.categories) for sample in samples])
        rows = (
            {
                "sample_id": sample.sample_id,
                "topic": None if outcome.failure else outcome.value["category"],
                "tagger": f"llm:{self.endpoint.model}",
                "failure": outcome.failure,
                "detail": outcome.detail,
            }
            for sample, outcome in zip(samples, outcomes, strict=True)
        )
        write_table(out, "tags", rows)
        write_failures(out, count_failures(outcomes))


@dataclass(frozen=True)
class NearestTags(Step):
    stage = label = "tags"
    version = 1
    weight = "gpu"

    vectors: EncodedVectors
    categories: list[str]

    def build(self, workspace: Workspace, out: Path) -> None:
        encoder = self.vectors.encoder
        ids = [sample.sample_id for sample in self.vectors.samples.load(workspace) if sample.topic is None]
        nearest = nearest_categories(
            read_vectors(self.vectors.artifact(workspace), ids),
            encode(load_encoder(encoder), self.categories, encoder.batch_size),
        )
        rows = (
            {"sample_id": sample_id, "topic": self.categories[index], "tagger": f"encoder:{encoder.model}"}
            for sample_id, index in zip(ids, nearest, strict=True)
        )
        write_table(out, "tags", rows)


def tag_topics(
    encoded: EncodedVectors, categories: list[str] | None, config: TaggerConfig, vllm: VllmConfig
) -> list[Step]:
    """Use the tagger model if there is one, or else the encoder. Without `categories` nothing is tagged."""
    if categories is None:
        return []
    if config.available:
        return [LlmTags(encoded.samples, categories, endpoint=config, vllm=vllm)]
    return [NearestTags(encoded, categories)]
