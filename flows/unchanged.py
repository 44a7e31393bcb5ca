"""Find out whether `train` has anything to do. This needs no Prefect server, which takes seconds to start."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from flows.pipeline import pipeline
from flows.planning.plan import Plan
from flows.shipping import confidence_of, ships_experts
from router_core.bundle.folder import Bundle
from router_core.data.omissions import announce
from router_core.errors import InputError
from storage.runs import RecordedRun, all_runs, installed_packages
from storage.workspace import Workspace
from tasks.engine.step import Step
from tasks.stages.partition.choices import Choice

logger = logging.getLogger(__name__)


class _Changed(Exception):
    pass


def written_bundle(bundle: Bundle, examples: int) -> dict[str, Any]:
    """What a run records about its bundle."""
    return {"fingerprint": bundle.fingerprint, "examples": examples, "experts": bundle.names}


def unchanged_run(plan: Plan, out: str, location: str, examples: int) -> str | None:
    """The id of the latest run with this name, if running again would only repeat it."""
    try:
        workspace = Workspace.open(location)
        earlier = [found for found in all_runs(workspace) if found.run["run"] == plan.config.name][-1:]
        if not earlier or not _wrote(earlier[0], out, examples):
            return None
        cached = _cached_steps(plan, workspace, earlier[0])
    except (InputError, _Changed):  # the flow then reports or repairs it
        return None
    run_id: str = earlier[0].run["run_id"]
    if not workspace.exists(f"reports/{run_id}.html"):
        return None
    announce(plan.omissions(plan.learns_answers).load(workspace))
    logger.info("Nothing has changed since the run %s, so the bundle %s is up to date.", run_id, out)
    logger.info("Done: 0 built, %d cached. To record a new run anyway, add --rerun.", cached)
    return run_id


def _wrote(earlier: RecordedRun, out: str, examples: int) -> bool:
    run = earlier.run
    return (
        (run["state"], run.get("bundle")) == ("completed", str(Path(out).resolve()))
        and run["packages"] == installed_packages()
        and earlier.written == [written_bundle(Bundle.open(Path(out)), examples)]
    )


def _cached_steps(plan: Plan, workspace: Workspace, earlier: RecordedRun) -> int:
    """Raises `_Changed` unless the earlier run used each step, and the builder would reuse it."""
    used, checked = {f"{entry['stage']}/{entry['key']}" for entry in earlier.artifacts}, set()
    used.update(earlier.needs)

    def check(steps: Iterable[Step]) -> None:
        for step in steps:
            if step.key not in checked:
                check(needed for needed in step.inputs if not needed.evictable)
                if f"{step.stage}/{step.key}" not in used or not step.is_current(workspace):
                    raise _Changed
                checked.add(step.key)

    def decide(choice: Choice) -> str:
        check([choice])
        return choice.load(workspace)["value"]

    check([plan.samples, plan.omissions(plan.learns_answers)])
    steps = pipeline(plan, decide)
    if plan.recorded_config(steps.training) != earlier.run["config"]:
        raise _Changed
    check([*steps.goals, *(adapter for adapter, _ in steps.adapters)])
    check([confidence_of(plan, steps, ships_experts(decide, plan, steps))])
    return len(checked)
