"""A domain's test questions to answers."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from router_core.backbone.config import BackboneConfig
from router_core.backbone.model import load_backbone
from router_core.evaluation.scoring import majority_answer
from router_core.experts.adapters import saved_adapter
from router_core.experts.generation import generate
from storage.tables import write_table
from storage.workspace import Workspace
from tasks.adapters import Adapter
from tasks.domain import Domain
from tasks.samples import Samples
from tasks.step import Step


@dataclass(frozen=True)
class Answers(Step):
    stage = "answers"
    version = 1
    ignores = frozenset({"span"})

    domain: Domain
    backbone: BackboneConfig
    adapter: Adapter | None
    batch_size: int = field(compare=False)

    @property
    def label(self) -> str:
        return f"answers {self.adapter.name if self.adapter else 'base'}"

    def build(self, workspace: Workspace, out: Path) -> None:
        samples = [sample for sample in self.domain.load(workspace) if sample.split == "test"]
        backbone = load_backbone(self.backbone)
        with ExitStack() as stack:
            if self.adapter:
                folder = stack.enter_context(self.adapter.artifact(workspace).on_disk())
                stack.enter_context(saved_adapter(backbone, folder))
            answers = generate(backbone, samples, self.batch_size, self.label)
        rows = (
            {"sample_id": s.sample_id, "answer": answer} for s, answer in zip(samples, answers, strict=True)
        )
        write_table(out, "generated", rows)


@dataclass(frozen=True)
class MajorityAnswers(Step):
    """The floor under every score: each source's commonest training answer, whatever the question."""

    stage = "answers"
    version = 1
    label = "answers majority"
    adapter = None

    samples: Samples

    def build(self, workspace: Workspace, out: Path) -> None:
        samples = self.samples.load(workspace)
        train, test = ([s for s in samples if s.split == split] for split in ("train", "test"))
        guesses = {
            kind: majority_answer([s for s in train if (s.source, s.format) == kind])
            for kind in {(s.source, s.format) for s in test}
        }
        write_table(
            out,
            "generated",
            ({"sample_id": s.sample_id, "answer": guesses[s.source, s.format]} for s in test),
        )
