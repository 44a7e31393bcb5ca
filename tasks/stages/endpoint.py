"""The base of the steps that send requests to another model: the judge, the tagger and synthesis."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from router_core.endpoint.config import EndpointConfig
from router_core.endpoint.requests import FAILURES, MISSING
from router_core.vllm.config import VllmConfig
from storage.replies import Replies
from storage.tables import read_table, write_table
from storage.workspace import Workspace
from tasks.engine.step import Step, Weight

if TYPE_CHECKING:
    from router_core.endpoint.client import Endpoint


@dataclass(frozen=True, kw_only=True)
class EndpointStep(Step):
    """Its artifact counts the failed requests. While a reply is missing, every run asks for it again."""

    role: ClassVar[str]

    endpoint: EndpointConfig
    vllm: VllmConfig = field(compare=False)

    @property
    def needs(self) -> Weight:
        return "all_gpus" if self.endpoint.launched else "light"

    def connect(self, workspace: Workspace) -> "Endpoint":
        from router_core.endpoint.client import Endpoint  # `openai` is slow to import and seldom needed

        return Endpoint(self.role, self.endpoint, self.vllm, Replies(workspace))

    def failures(self, workspace: Workspace) -> dict[str, int]:
        return {row["failure"]: row["count"] for row in read_table(self.artifact(workspace), "failures")}

    def is_final(self, workspace: Workspace) -> bool:
        return self.failures(workspace).keys().isdisjoint(FAILURES if self.endpoint.retry_failed else MISSING)


def write_failures(out: Path, counts: Mapping[str, int]) -> None:
    write_table(out, "failures", ({"failure": kind, "count": n} for kind, n in sorted(counts.items()) if n))
