"""What a run or a server asks of its GPUs, and of vLLM. The GPUs are only numbers here."""

import asyncio
import weakref
from types import SimpleNamespace

import pytest
import torch
from studies import small_config
from tiny import backbone_of
from transformers import LlamaConfig

from flows.config import StudyConfig
from flows.latency import plan_latency
from flows.planning.plan import plan_study
from flows.study import study
from router_core import InputError
from router_core.backbone import model as models
from router_core.backbone.config import BackboneConfig
from router_core.backbone.gpus import placement
from router_core.errors import TasksFailed
from router_core.experts.adapters import new_adapter, save_adapter, saved_adapter
from router_core.experts.config import LoraSettings
from router_core.vllm.config import VllmConfig
from router_core.vllm.gpus import leaving_room, on_enough_gpus, router_gpu
from router_core.vllm.process import vllm_server
from tasks.engine.devices import share_out
from tasks.engine.monitoring import measured

SHAPES = {8: (4096, 14336, 32), 70: (8192, 28672, 80)}


@pytest.fixture
def llama(tmp_path):
    """The config of a Llama with so many billions of weights."""

    def of(billions, **more):
        width, inner, depth = SHAPES[billions]
        sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": depth}
        heads = {"num_attention_heads": width // 128, "num_key_value_heads": 8}
        LlamaConfig(vocab_size=128256, **sizes, **heads, **more).save_pretrained(tmp_path / str(billions))
        return BackboneConfig(model=str(tmp_path / str(billions)), dtype="bfloat16")

    return of


@pytest.fixture
def gpus(monkeypatch):
    def install(count, gb, free=None):
        for name, value in {
            "device_count": lambda: count,
            "get_device_properties": lambda _: SimpleNamespace(total_memory=gb * 10**9),
            "mem_get_info": lambda _: ((free or gb) * 10**9, gb * 10**9),
            "is_bf16_supported": lambda **_: True,
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)

    return install


def test_a_model_is_split_only_if_it_must_be(llama, gpus):
    gpus(8, 80)
    assert placement(llama(8)) == {"device_map": torch.device("cuda")}
    assert placement(llama(70)) == {"device_map": "balanced", "max_memory": dict.fromkeys(range(3), 80e9)}
    assert len(placement(llama(70), part=0.5)["max_memory"]) == 2
    gpus(2, 24)
    with pytest.raises(InputError, match=r"141 GB of weights, and 2 GPUs with 48 GB.* needs 9 such GPUs"):
        placement(llama(70))


def test_each_worker_gets_the_gpus_that_the_model_needs(tiny, gpus, tmp_path, monkeypatch):
    gpus(8, 80)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("router_core.backbone.gpus.weight_bytes", lambda _: 141e9)
    config = small_config(tmp_path, tiny("llama"))
    del config["backbone"]["device"]
    assert plan_study(StudyConfig.parse(config), None).config.compute.workers == 2
    devices = share_out(2)
    assert [devices.get(), devices.get()] == ["0,1,2,3", "4,5,6,7"]


def test_vllm_gets_as_many_gpus_as_it_needs_unless_the_user_has_said(llama, gpus):
    gpus(6, 80)
    assert on_enough_gpus(VllmConfig(), llama(8)).arguments == []
    assert on_enough_gpus(VllmConfig(), llama(70)).arguments == ["--tensor-parallel-size=4"]
    assert on_enough_gpus(VllmConfig(arguments=["-tp", "2"]), llama(70)).arguments == ["-tp", "2"]
    with pytest.raises(InputError, match="cannot load the bitsandbytes weights"):
        on_enough_gpus(VllmConfig(), llama(8, quantization_config={"quant_method": "bitsandbytes"}))


def test_a_judge_that_is_too_large_stops_the_run_before_training(tiny, llama, gpus, tmp_path):
    config = small_config(tmp_path, tiny("llama"), vllm={"executable": "true"})
    config["judge"] = {"launch": True, "model": llama(70).model}
    (tmp_path / "70/model.safetensors").touch()
    gpus(1, 80)
    with pytest.raises(InputError, match=r"The judge: .* needs 3 such GPUs"):
        plan_study(StudyConfig.parse(config), None)


@pytest.mark.parametrize(
    ("machine", "own", "expected", "has_share"),
    [
        ((1, 24), VllmConfig(), None, False),  # half the model again would leave vLLM 14 GB for 16
        ((1, 80), VllmConfig(), "cuda:0", True),
        ((2, 24), VllmConfig(), "cuda:1", False),
        ((1, 80, 6), None, None, False),  # an upstream has taken 92%
        ((1, 80, 30), None, "cuda:0", True),
    ],
)
def test_the_router_goes_only_where_there_is_room(llama, gpus, machine, own, expected, has_share):
    gpus(*machine)
    bundle = SimpleNamespace(manifest=SimpleNamespace(routing=SimpleNamespace(layer=15)))
    found = router_gpu(bundle, llama(8), 1024, own)
    assert (found and str(found)) == expected
    assert bool(leaving_room(VllmConfig(), found or torch.device("cpu"), 1024).arguments) == has_share


@pytest.mark.parametrize(
    ("count", "flags", "dtype"),
    [(1, ["--enable-lora"], "auto"), (1, [], "float32"), (0, ["--enable-lora"], "float32")],
)
def test_vllm_starts_with_what_its_gpu_build_needs(gpus, tmp_path, count, flags, dtype):
    gpus(count, 80)
    script = f'#!/bin/sh\necho "$* $VLLM_USE_FLASHINFER_SAMPLER $PATH" > {tmp_path}/seen\n'
    (vllm := tmp_path / "vllm").write_text(script)
    vllm.chmod(0o755)
    model = BackboneConfig(model=".", dtype="float32")
    with pytest.raises(InputError, match="did not start"):
        asyncio.run(vllm_server(VllmConfig(executable=str(vllm)), model, 8, flags, {}).__aenter__())
    seen = (tmp_path / "seen").read_text()
    assert f"--dtype {dtype} " in seen and f" 0 {tmp_path}:" in seen


def test_a_vllm_that_cannot_be_timed_stops_the_latency_run_at_once(tiny, tmp_path):
    (vllm := tmp_path / "vllm").write_text("#!/bin/sh\necho 0.36.0\n")
    vllm.chmod(0o755)
    timed = {"latency": {"engine": "vllm", "prompt_tokens": 17}, "vllm": {"executable": str(vllm)}}
    with pytest.raises(InputError, match=r"needs vLLM 0.33.0, and this one is 0.36.0.*latency.engine"):
        plan_latency(StudyConfig.parse(small_config(tmp_path, tiny("llama"), **timed)))


def test_a_model_is_freed_before_the_next_one_loads(tiny, monkeypatch):
    first, load, alive = (
        weakref.ref(backbone_of(tiny("llama"), max_tokens=77).model),
        models.load_backbone,
        [],
    )
    monkeypatch.setattr(models, "load_backbone", lambda config: alive.append(first()) or load(config))
    backbone_of(tiny("llama"), max_tokens=78)
    assert alive == [None]


def test_a_run_keeps_neither_its_model_nor_the_tensors_of_a_failed_task(tiny, tmp_path, monkeypatch):
    held = []

    def fail(backbone, *_, **__):
        activations = torch.ones(3)
        held.extend(map(weakref.ref, (activations, backbone.model)))
        raise ZeroDivisionError

    monkeypatch.setattr("tasks.stages.adapter_step.train_adapter", fail)
    with pytest.raises(TasksFailed) as caught:
        study(StudyConfig.parse(small_config(tmp_path, tiny("llama"))), str(tmp_path / "w"))
    assert caught.value.__cause__ and held and not any(own() is not None for own in held)


def test_an_adapter_is_not_read_onto_gpu_0(tiny, tmp_path, monkeypatch):
    backbone = backbone_of(tiny("llama"))
    with new_adapter(backbone, LoraSettings(), 0) as adapter:
        save_adapter(adapter, tmp_path)
    monkeypatch.setattr("peft.peft_model.infer_device", lambda: "cuda")
    with saved_adapter(backbone, tmp_path) as adapter:
        assert adapter.device.type == "cpu"


def test_the_peak_is_that_of_the_gpu_in_use(gpus, monkeypatch):
    gpus(2, 80)
    peaks, reset = [0, 5e9], []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", reset.append)
    for name in ("max_memory_reserved", "max_memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, peaks.__getitem__)
    with measured() as cost:
        pass
    assert (cost["peak_gpu_mb"], reset) == (5000, [1])
