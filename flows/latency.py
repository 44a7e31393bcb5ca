"""What routing costs (section 5.4), for each of a study's representations."""

from dataclasses import replace

from flows.auto import choose_settings
from flows.cells import build_cells, plan_cells
from flows.config import StudyConfig
from flows.planning.plan import plan_latency
from flows.runtime.flow import managed_flow
from flows.runtime.run import execute
from tasks.stages.latency import Latency


@managed_flow("latency", run_name="{config.name}")
def latency(config: StudyConfig, workspace: str = "workspace") -> str:
    """Time the first layer and K of a study; no expert is trained. Returns the execution's `run_id`."""
    plan = plan_latency(config)

    with execute("latency", config.name, plan.config, workspace, plan.config.compute) as run:
        plan = choose_settings(plan, run.decide)
        config, cells = plan.config, plan_cells(replace(plan, layers=plan.layers[:1], ks=plan.ks[:1]))
        pooled = [cell for cell in cells if cell.vectors.layer is not None]
        encoder = next((cell for cell in cells if cell.vectors.layer is None), None)
        run.expect(cells, config)
        run.stage([(plan.samples, {})])
        build_cells(run, cells)
        for cell in pooled:
            last = cell is pooled[-1]  # routing outside the prefill is timed once, beside this one
            step = Latency(
                head=cell,
                encoder_head=encoder if last else None,
                two_pass=last,
                backbone=config.backbone,
                encoder=config.encoder,
                lora=plan.lora,
                config=config.latency,
                run_id=run.record.run_id,
                vllm=config.vllm,
            )
            run.stage([(step, cell.partition.columns)])
    return run.record.run_id
