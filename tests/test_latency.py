import asyncio
import gc
import shutil
import subprocess
import sys
from unittest.mock import MagicMock, Mock

import pytest
import yaml
from studies import served_config, values, written
from transformers import LlamaForCausalLM

from flows.config_file import PRESETS
from router_core.backbone.model import release_backbone
from router_core.engines import start_service
from router_core.latency.timing import interleaved_timings, prefills


@pytest.mark.operations  # it needs UMAP, which compiles for over a minute after an install
@pytest.mark.real_run
def test_every_method_and_stage_is_timed_and_the_study_stays_visible(
    cli, trained, tiny, tmp_path, monkeypatch
):
    whole_models = []

    def counting(*arguments):
        gc.collect()
        models = (found for found in gc.get_objects() if type(found) is LlamaForCausalLM)
        whole_models.append(sum(not model.lm_head.weight.is_meta for model in models))
        return start_service(*arguments)

    monkeypatch.setattr("tasks.stages.latency.start_service", counting)
    release_backbone()
    counting(None, None)
    workspace = shutil.copytree(trained, tmp_path / "workspace")
    config = served_config(tiny) | {"latency": {"prompt_tokens": [17, 300], "repeats": 2}}
    config["partition"] |= {"reducer": "umap", "dimensions": 2}
    (tmp_path / "served.yaml").write_text(yaml.safe_dump(config))
    scores, before = values(workspace, "FROM scores ORDER BY ALL"), written(workspace)
    printed = cli("latency", tmp_path / "served.yaml", "--workspace", workspace)

    methods = ["average", "attention", "funnel", "encoder"]
    expected = {
        (method, stage) for method in methods for stage in ("prefill", "pooling", "umap_centroid", "head")
    }
    expected |= {("none", "prefill"), ("two_pass", "prefill")}
    found = values(
        workspace, "SELECT run, engine, prompt_tokens, method, stage FROM latency WHERE milliseconds > 0"
    )
    assert set(found) == {
        ("served", "transformers", tokens, *pair) for tokens in (17, 300) for pair in expected
    }
    assert "two_pass" in printed
    assert max(whole_models[1:]) <= whole_models[0]  # so the engine has the GPU to itself
    assert values(workspace, "FROM scores ORDER BY ALL") == scores != []
    assert {name.split("/")[0] for name, _ in written(workspace) - before} == {
        "reduced",
        "partition",
        "head",
        "latency",
    }


def test_no_timed_prefill_can_use_the_cache_of_another(monkeypatch):
    salts = []

    async def stream(request):
        salts.append(request.cache_salt)
        yield

    async def time_all():
        return [timing async for timing in interleaved_timings(prefills(service, None, {}), 2)]

    monkeypatch.setattr("router_core.latency.timing.forced_route", Mock())
    service = MagicMock(engine=Mock(stream=stream))
    assert len(asyncio.run(time_all())) == 4
    assert len(set(salts)) == len(salts) == 6


def test_the_head_benchmark_imports_only_torch():
    absent = ["pydantic", "transformers", "peft", "sklearn", "prefect", "safetensors"]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import benchmarks.routing_head"
    assert subprocess.run([sys.executable, "-c", code], cwd=PRESETS.parents[1]).returncode == 0
