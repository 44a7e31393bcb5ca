"""The draft of a bundle, from a workspace's artifacts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from router_core.backbone.architecture import read_architecture
from router_core.backbone.config import BackboneConfig
from router_core.backbone.prompts import Prompter
from router_core.bundle.draft import Draft, DraftExpert
from router_core.bundle.identity import pin
from router_core.bundle.ledger import TrainedWith
from router_core.bundle.manifest import (
    FINDER,
    HEAD,
    NGRAMS,
    PROJECTION,
    REFERENCE,
    Prompting,
    Routing,
    Trunk,
    pooler_file,
)
from router_core.bundle.naming import Clusters, cluster_titles
from router_core.bundle.profile import Profiles
from router_core.data.follow_ups import DEFAULT_TURNS
from router_core.data.sample import StudySample
from router_core.errors import InputError
from router_core.evaluation.endings import check_replies_end
from router_core.evaluation.profiles import ScoredAnswers, profile_experts, score_experts, typical_first
from router_core.evaluation.selection import SINGLE_ADAPTER
from router_core.pooling.config import EncoderConfig
from storage.adapters import write_whole
from storage.artifacts import Artifact
from storage.ledgers import first_ledger
from storage.tables import read_samples, read_table, read_vectors
from tasks.engine.sinks import check_trained_with_sinks
from tasks.stages.pooling.training import WEIGHTS
from tasks.stages.pooling.turns import has_turns
from tasks.stages.trunk import TRUNK


@dataclass(frozen=True)
class BundleRouter:
    """Everything in a bundle except the experts."""

    backbone: BackboneConfig
    encoder: EncoderConfig
    head: Artifact
    representation: str
    layer: int | None
    clusters: list[str]
    """The id of each cluster's expert."""
    fallback: str
    trunk: Trunk | None = None
    turns: int = DEFAULT_TURNS

    def draft(
        self,
        experts: Sequence[DraftExpert],
        profiles: Profiles | None = None,
        more_files: Mapping[str, bytes] | None = None,
    ) -> Draft:
        backbone = self.backbone
        prompting = Prompting(
            template=Prompter(backbone, read_architecture(backbone)).template,
            **backbone.model_dump(include={"span", "max_tokens", "max_answer_tokens", "chat_format"}),
            thinking=bool(backbone.thinking),
        )
        # The weights come from the head's own inputs, so they are the ones that the head was fitted on.
        vectors = input_of(intact(self.head), "vectors")
        routing = Routing(
            representation=self.representation,
            layer=self.layer,
            encoder=pin(self.encoder) if self.layer is None else None,
            head="neighbors",
            clusters=self.clusters,
            fallback=self.fallback,
            turns=self.turns,
            trained_on_chats=vectors is not None and has_turns(vectors),
        )
        files = files_of(self.head, HEAD, REFERENCE) | dict(more_files or {})
        if vectors:
            files |= files_of(vectors, PROJECTION, NGRAMS, FINDER)
            if weights := input_of(vectors, "funnel"):  # any pooler's weights are listed under this name
                files[pooler_file(self.representation)] = weights.verified(WEIGHTS)
        return Draft(pin(backbone), prompting, routing, self.trunk, files, experts, profiles or {})


@dataclass(frozen=True)
class TrainedExperts:
    """One set of experts, or the one adapter. `train` takes it from its steps, and `export` from a record."""

    router: BundleRouter
    samples: Artifact
    partition: Artifact
    """It gives each training row its expert."""
    adapters: Mapping[str, Artifact]
    """By expert id: those of the router's clusters, and any trunk or fallback."""
    tags: Sequence[Artifact]
    scores: Artifact | None
    one_adapter_scores: Artifact | None
    trained_with: TrainedWith

    def draft(self, examples: int) -> Draft:
        """Each expert shows up to `examples` of its training questions."""
        head, clusters = self.router.head, self.router.clusters
        check_built_from(intact(head), intact(self.partition))
        assignments = read_table(self.partition, "assignments")
        expert_of = {row["sample_id"]: clusters[row["cluster"]] for row in assignments}
        samples = read_samples(intact(self.samples))
        train = [sample for sample in samples if sample.split == "train"]
        members = {i: [sample for sample in train if expert_of[sample.sample_id] == i] for i in clusters}
        members = with_typical_first(members, head, examples)

        general = sorted(self.adapters.keys() - {*clusters}, key=lambda expert_id: expert_id != TRUNK)
        titles = {} if clusters == [SINGLE_ADAPTER] else cluster_titles(members)
        experts = []
        for expert_id in (*clusters, *general):
            adapter = intact(self.adapters[expert_id])
            check_trained_with_sinks(adapter, self.router.backbone)
            for source in (self.partition, self.adapters.get(TRUNK, self.partition)):
                check_built_from(adapter, source)
            questions = [sample.question for sample in members.get(expert_id, [])[:examples]]
            experts.append(stored_expert(expert_id, titles.get(expert_id, "general"), adapter, questions))

        tags = {
            row["sample_id"]: row["topic"] for own in self.tags for row in read_table(intact(own), "tags")
        }
        answers = _answers(self.scores)
        check_replies_end(self.router.backbone, samples, answers, self.adapters)
        scores = score_experts(samples, answers, _answers(self.one_adapter_scores))
        ledger = first_ledger(self.trained_with, samples, expert_of)
        return self.router.draft(experts, profile_experts(members, scores, tags, general), ledger.to_file())


def stored_expert(expert_id: str, title: str, adapter: Artifact, examples: Sequence[str] = ()) -> DraftExpert:
    return DraftExpert(expert_id, title, partial(write_whole, intact(adapter)), examples)


def files_of(artifact: Artifact, *names: str) -> dict[str, bytes]:
    return {name: artifact.verified(name) for name in names if name in artifact.manifest()["files"]}


def _answers(scores: Artifact | None) -> ScoredAnswers:
    """Empty if they are missing, because a bundle does not need them."""
    rows = read_table(scores, "answers") if scores and scores.is_intact() else ()
    return {row["sample_id"]: row for row in rows}


def with_typical_first(clusters: Clusters, head: Artifact, count: int = 0) -> dict[str, list[StudySample]]:
    """Order each cluster's rows by `typical_first`, with the vectors that the head routes by."""
    source = input_of(head, "vectors")
    if source is None:
        raise InputError(f"{head.name} does not name its vectors. Run the study again.")
    vectors = read_vectors(source, [row.sample_id for rows in clusters.values() for row in rows])
    ordered = {}
    for expert_id, rows in clusters.items():
        own, vectors = vectors[: len(rows)], vectors[len(rows) :]
        ordered[expert_id] = typical_first(rows, own, count) if rows else []
    return ordered


def intact(artifact: Artifact) -> Artifact:
    if not artifact.is_intact():
        raise InputError(f"{artifact.name} is missing or damaged. Run the study again to restore it.")
    return artifact


def input_of(artifact: Artifact, argument: str) -> Artifact | None:
    """The artifact that this one was built from, by the name of that step's field."""
    if (name := artifact.manifest()["arguments"].get(argument)) is None:
        return None
    found = Artifact(artifact.workspace, *name.split("/"))
    check_built_from(artifact, intact(found))
    return found


def check_built_from(artifact: Artifact, source: Artifact) -> None:
    """A later run may have rebuilt `source` under the same key, with other content, and then stopped."""
    if artifact.manifest()["inputs"].get(source.key) not in (None, source.digest()):
        raise InputError(
            f"{source.name} was rebuilt after {artifact.name} was made from it. Run the study again."
        )
