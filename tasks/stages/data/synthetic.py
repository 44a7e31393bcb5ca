"""Have a model write a data file."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from router_core.errors import InputError
from router_core.synthesis.calls import write_calls
from router_core.synthesis.config import SynthesisConfig
from router_core.synthesis.manuals import Manual, write_pairs
from router_core.synthesis.rows import GeneratedRows
from storage.workspace import Workspace
from tasks.stages.endpoint import EndpointStep, write_failures

ROWS = "samples.jsonl"


@dataclass(frozen=True)
class Synthetic(EndpointStep):
    stage = "synthetic"
    version = 1
    role = "endpoint"

    config: SynthesisConfig
    digests: list[tuple[str, str]]
    manuals: list[Manual] = field(compare=False)

    @classmethod
    def of(cls, config: SynthesisConfig) -> Self:
        manuals = [
            manual for path in config.files for manual in Manual.read_all(path, config.max_unpacked_mb)
        ]
        digests = [(manual.name, hashlib.sha256(manual.content).hexdigest()) for manual in manuals]
        return cls(config, digests, manuals, endpoint=config.endpoint, vllm=config.vllm)

    @property
    def label(self) -> str:
        return f"synthesize {self.config.kind}"

    def build(self, workspace: Workspace, out: Path) -> None:
        config, generated = self.config, GeneratedRows(self.endpoint.model)
        with self.connect(workspace) as endpoint:
            if config.kind == "calls":
                write_calls(endpoint.ask, generated, config.rows, config.seed)
            else:
                write_pairs(endpoint.ask, generated, self.manuals, config)
        if not generated.rows:
            raise InputError(f"No row could be written. Rejected: {dict(+generated.rejects)}.")
        lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in generated.rows.values())
        (out / ROWS).write_text("".join(lines), encoding="utf-8")
        write_failures(out, generated.rejects)
