"""Generate each expert's answers to its questions, with the decoder that serves or with vLLM."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from router_core.backbone.config import BackboneConfig
from router_core.backbone.model import release_backbone, shared_backbone
from router_core.data.sample import Sample, Split, StudySample
from router_core.evaluation.automatic import choose_scorers
from router_core.evaluation.lookup import lookup_answers
from router_core.evaluation.scoring import SourceScorers, majority_answer, score_answer
from router_core.experts.config import LOOKUP, ExpertsConfig
from router_core.extensions import Extension
from router_core.inference.answering import Answered, answer_samples
from router_core.memory import AdaptiveBatchSize
from router_core.settings import AddedLater
from router_core.team import TEAM
from router_core.vllm.config import VllmConfig
from router_core.vllm.generation import generate_with_vllm
from storage.adapters import adapter_folder
from storage.tables import read_table, write_table
from storage.workspace import Workspace
from tasks.engine.keys import RenamedFrom
from tasks.engine.step import BatchedStep, Step
from tasks.stages.data.samples import Limit, Samples
from tasks.stages.experts.adapters import ImportedAdapter
from tasks.stages.experts.given_bundle import BundleAnswers, BundleSubset
from tasks.stages.experts.subsets import RoutedSubset, Subset
from tasks.stages.experts.systems import Answerer, System, TrainedAdapter
from tasks.stages.trunk import BundleTrunk


@dataclass(frozen=True)
class Answers(Step):
    stage = "answers"
    version = 1
    ignores = frozenset({"span"})
    weight = "gpu"
    table = "generated"

    subset: Annotated[Subset | RoutedSubset | BundleSubset, RenamedFrom("domain")]
    backbone: BackboneConfig
    adapter: TrainedAdapter | ImportedAdapter | BundleTrunk | None
    batch_size: int = field(compare=False)
    split: Split = "test"
    limit: Annotated[Limit, AddedLater(None)] = None

    @property
    def label(self) -> str:
        name = self.adapter.name if self.adapter else "base"
        return f"answers {name}" if self.split == "test" else f"answers {name} {self.split}"

    @property
    def divisible(self) -> float:
        return self.subset.share * (1 if self.adapter else 4)  # an untrained model answers at length

    def build(self, workspace: Workspace, out: Path) -> None:
        samples, backbone = self.questions(workspace), shared_backbone(self.backbone)
        size = AdaptiveBatchSize(self.batch_size, "prompts")
        with self.adapter_folder(workspace) as adapter:

            def answer(own: list[StudySample]) -> list[Answered]:
                return size.run(partial(answer_samples, backbone, adapter, own, label=self.label))

            _write(out, samples, TEAM.get().map(answer, samples, [len(s.question) + 1 for s in samples]))

    def questions(self, workspace: Workspace) -> list[StudySample]:
        asked = set(self.subset.samples.ids(workspace, self.split, self.limit))
        return [sample for sample in self.subset.load(workspace) if sample.sample_id in asked]

    def adapter_folder(self, workspace: Workspace) -> AbstractContextManager[Path | None]:
        return adapter_folder(self.adapter.artifact(workspace)) if self.adapter else nullcontext()


@dataclass(frozen=True, kw_only=True)
class VllmAnswers(BatchedStep, Answers):
    """All experts of one system answer together, on one server."""

    divisible = 0.0

    engine: str = "vllm"
    system: str = field(compare=False)
    vllm: VllmConfig = field(compare=False)

    @property
    def batch(self) -> str:
        return self.system

    @classmethod
    def build_together(cls, workspace: Workspace, outs: Sequence[tuple[Self, Path]]) -> None:
        release_backbone()
        first = outs[0][0]
        rank = max(step.adapter.rank if step.adapter else 0 for step, _ in outs)
        with ExitStack() as stack:
            work = [
                (stack.enter_context(step.adapter_folder(workspace)), step.questions(workspace))
                for step, _ in outs
            ]
            answers = asyncio.run(generate_with_vllm(work, first.backbone, rank, first.vllm))
        for (_, out), (_, samples), said in zip(outs, work, answers, strict=True):
            _write(out, samples, said)


@dataclass(frozen=True)
class MajorityAnswers(Step):
    """The baseline that ignores the question, and gives its source's most common training answer."""

    stage = "answers"
    version = 1
    label = "answers majority"
    table = "generated"
    adapter = None

    samples: Samples
    from_data: Annotated[bool, AddedLater(False)] = False
    """Whether to guess for the scorers that the data calls for, such as a whole call and not only a name."""

    def build(self, workspace: Workspace, out: Path) -> None:
        samples = self.samples.load(workspace)
        train, test = ([s for s in samples if s.split == split] for split in ("train", "test"))
        guesses = {}
        for source in {s.source for s in test}:
            for format, scorer in choose_scorers([s for s in samples if s.source == source]).items():
                own = [s for s in train if (s.source, s.format) == (source, format)]
                guesses[source, format] = majority_answer(own, scorer if self.from_data else None)
        _write(out, test, [guesses[sample.source, sample.format] for sample in test])


@dataclass(frozen=True)
class LookupAnswers(Step):
    stage = "answers"
    version = 1
    label = "answers lookup"
    weight = "cpu"
    table = "generated"
    adapter = None

    samples: Samples
    scorer: Extension | None
    """It decides between the nearest answer and the question. None chooses one from the data."""

    def build(self, workspace: Workspace, out: Path) -> None:
        samples, asked, answers = self.samples.load(workspace), [], []
        for source in self.samples.sources:
            own = [s for s in samples if s.source == source]
            score = partial(self._score, SourceScorers.of(own))
            for format in sorted({s.format for s in own}):
                rows = [s for s in own if s.format == format]
                asked += [s for s in rows if s.split == "test"]
                answers += lookup_answers(rows, score)
        _write(out, asked, answers)

    def _score(self, automatic: SourceScorers, sample: Sample, answer: str) -> float:
        return (
            score_answer(sample, answer, self.scorer) if self.scorer else automatic.score(sample, answer)
        )[1]


ByExpert = dict[str, Answers | MajorityAnswers | LookupAnswers | BundleAnswers]


class SystemAnswers(NamedTuple):
    system: System
    by_expert: ByExpert


def generate_answers(
    systems: Sequence[System],
    backbone: BackboneConfig,
    config: ExpertsConfig,
    vllm: VllmConfig,
    scorer: Extension | None,
) -> list[SystemAnswers]:
    def answer(system: System, expert: Answerer) -> Answers:
        size = config.generation_batch_size
        common = expert.questions, backbone, expert.adapter, size, system.split, system.limit
        return (
            VllmAnswers(*common, system=system.name, vllm=vllm)
            if config.engine == "vllm"
            else Answers(*common)
        )

    def by_expert(system: System) -> ByExpert:
        if system.name == LOOKUP:
            return {LOOKUP: LookupAnswers(system.samples, scorer)}
        if not system.experts:
            return {system.name: MajorityAnswers(system.samples, scorer is None)}
        return {expert_id: answer(system, expert) for expert_id, expert in system.experts.items()}

    return [SystemAnswers(system, by_expert(system)) for system in systems]


def load_answers(answers: ByExpert, workspace: Workspace) -> dict[str, dict[str, Any]]:
    """A system's expert and answer for each question. Where two steps answer one, the later counts."""
    return {
        row["sample_id"]: {"expert": expert, **row}
        for expert, step in answers.items()
        for row in read_table(step.artifact(workspace), step.table)
    }


def _write(out: Path, samples: Sequence[StudySample], answers: Sequence[Answered | str]) -> None:
    rows = (
        {"sample_id": sample.sample_id, **({"answer": own} if isinstance(own, str) else own._asdict())}
        for sample, own in zip(samples, answers, strict=True)
    )
    write_table(out, "generated", rows)
