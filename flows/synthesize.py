"""Have a model write one of the paper's two synthetic data sets (its appendix A.3)."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

from flows.planning.plan import pin_endpoint
from flows.runtime.flow import managed_flow
from flows.runtime.run import start_run
from router_core.errors import InputError
from router_core.experts.files import file_digest
from router_core.output_files import writing_to
from router_core.synthesis.config import SynthesisConfig
from storage.workspace import Workspace
from tasks.engine.config import ComputeConfig
from tasks.stages.data.synthetic import ROWS, Synthetic

__all__ = ["SynthesisConfig", "synthesize"]


@managed_flow("synthesize")
def synthesize(config: SynthesisConfig, out: str, workspace: str = "workspace") -> dict[str, int]:
    """Write `out`. Returns the number of rows `kept`, and of rejects by reason.

    Args:
        config: What to write, and the model that writes it.
        out: The .jsonl file to write.
        workspace: The folder or s3:// URL for results and cached work.
    """
    step = plan_synthesis(config, out, workspace)
    with start_run(
        "synthesize", Path(out).stem, step.config.model_dump(mode="json"), workspace, ComputeConfig()
    ) as run:
        run.record_plan([step])
        run.build([step])
        with step.artifact(run.workspace).open(ROWS) as file:
            content = file.read()
        with writing_to(Path(out)), TemporaryDirectory(prefix=".draft-", dir=Path(out).parent) as folder:
            (draft := Path(folder) / "rows").write_bytes(content)
            _check_replaceable(out, run.workspace)  # the requests may have taken hours
            run.workspace.write_json(_receipt(draft), {"run_id": run.id})
            draft.replace(out)
        kept, failures = content.count(b"\n"), step.failures(run.workspace)
        rejects = ", ".join(f"{count} {reason}" for reason, count in failures.items()) or "none"
        run.note("written", f"Wrote {kept} rows to `{Path(out).resolve()}`. Rejected: {rejects}.")
        return {"kept": kept, **failures}


def plan_synthesis(config: SynthesisConfig, out: str, workspace: str) -> Synthetic:
    """Raises `InputError` before any request is paid for."""
    path = Path(out)
    if path.suffix != ".jsonl" or path.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"--out {out} must name a .jsonl file, in a folder that can be written to.")
    _check_replaceable(out, Workspace.at(workspace))
    return Synthetic.of(config.model_copy(update={"endpoint": pin_endpoint(config.endpoint)}))


def _check_replaceable(out: str, workspace: Workspace) -> None:
    if Path(out).exists() and not workspace.exists(_receipt(Path(out))):
        raise InputError(
            f"{out} was not written by this workspace, or has been edited since. "
            "Remove it, or choose another --out."
        )


def _receipt(file: Path) -> str:
    """Only a file that we wrote, and that nobody has edited since, may be replaced."""
    return f"written/{file_digest(file)}.json"
