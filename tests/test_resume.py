"""Inside long tasks: checkpoints, too little memory, and locks."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import count

import pytest
import torch
from safetensors.torch import load_file
from tiny import DEMO_ROWS, backbone_of

import router_core.experts.optimizer as gradients
import router_core.experts.training as lora
import router_core.pooling.funnel as funnel
from router_core import Sample
from router_core.backbone.tokens import SampleStates, TokenStates
from router_core.experts.config import LoraSettings
from router_core.memory import AdaptiveBatchSize
from router_core.pooling.config import FunnelConfig
from router_core.pooling.funnel_training import train_funnel
from storage.artifacts import Artifact, CheckpointFile
from storage.locks import lock
from storage.workspace import Workspace
from tasks.engine.config import ComputeConfig
from tasks.engine.devices import share_out
from tasks.engine.workers import ray_options

SAMPLES = [Sample(row["question"], row["answer"][: 5 + index]) for index, row in enumerate(DEMO_ROWS[:20])]


@dataclass
class CheckpointStore:
    """Kills its loop at the given write."""

    kill_at: int = 0
    content: bytes | None = None
    writes: int = 0

    def read(self):
        return self.content

    def write(self, content):
        self.content, self.writes = content, self.writes + 1
        if self.writes == self.kill_at:
            raise KeyboardInterrupt


class Pairs:
    width = 6

    def __init__(self):
        torch.manual_seed(1)
        texts = (TokenStates(torch.randn(n % 4 + 1, 6), torch.ones(n % 4 + 1)) for n in count())
        self.held = {
            split: [SampleStates(str(row), next(texts), next(texts)) for row in range(n)]
            for split, n in [("train", 21), ("validation", 9)]
        }

    def count(self, split):
        return len(self.held[split])

    def pairs(self, split, shuffle=None):
        yield from shuffle.sample(self.held[split], self.count(split)) if shuffle else self.held[split]


@pytest.fixture
def adapter(tiny, tmp_path):
    def train(store=None, **changes):
        settings = LoraSettings(**{"learning_rate": 0.01, "dropout": 0.3, "checkpoint_seconds": 0} | changes)
        spec = lora.AdapterSpec(SAMPLES, SAMPLES, settings, first_block=2, steps=6, seed=0)
        losses = lora.train_adapter(backbone_of(tiny("llama")), spec, tmp_path, store=store)
        return {k: v.clone() for k, v in load_file(tmp_path / "adapter_model.safetensors").items()}, vars(
            losses
        )

    return train


@pytest.fixture
def distilled(student):
    return partial(student, targets={str(row): torch.eye(5)[row % 5] for row in range(21)})


@pytest.fixture
def student():
    def train(store=None, targets=None):
        config = FunnelConfig(width=8, epochs=3, batch_size=8, learning_rate=0.01, checkpoint_seconds=0)
        trained, curves = train_funnel(Pairs(), targets, config, 0, torch.device("cpu"), store)
        return trained.state_dict(), [(epoch.loss, epoch.cosine) for epoch in curves]

    return train


@pytest.mark.parametrize(
    ("loop", "kill_at", "steps"),
    [
        ("adapter", 3, 6),
        ("adapter", 6, 6),
        ("student", 3, 15),
        ("student", 4, 15),
        ("student", 7, 15),
        ("student", 15, 15),
        ("distilled", 2, 15),
        ("distilled", 9, 15),
    ],
)
def test_a_killed_loop_goes_on_to_the_very_same_end(request, loop, kill_at, steps):
    train, store = request.getfixturevalue(loop), CheckpointStore(kill_at)
    with pytest.raises(KeyboardInterrupt):
        train(store)
    torch.testing.assert_close(train(store), train(), rtol=0, atol=0)
    assert store.writes == steps


def test_a_damaged_checkpoint_or_one_of_other_inputs_is_not_used(tmp_path):
    artifact = Artifact(Workspace.create(str(tmp_path)), "adapter", "key")
    CheckpointFile(artifact, "inputs").write(b"state")
    assert [CheckpointFile(artifact, inputs).read() for inputs in ("inputs", "others")] == [b"state", None]
    (path,) = tmp_path.glob("checkpoints/*")
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    assert CheckpointFile(artifact, "inputs").read() is None


def test_out_of_memory_halves_a_lora_micro_batch_and_keeps_the_step(adapter, monkeypatch):
    expected, losses, sizes = adapter(dropout=0), gradients.reply_losses, []

    def small(backbone, batch, lower=None):
        sizes.append(len(batch))
        if len(batch) > 4 or sizes == [8, 4, 4]:  # the second time, after half of a gradient
            raise torch.OutOfMemoryError
        return losses(backbone, batch, lower)

    monkeypatch.setattr(gradients, "reply_losses", small)
    torch.testing.assert_close(adapter(dropout=0), expected, rtol=0, atol=2e-3)
    assert sizes[: 3 + 6 * 4] == [8, 4, 4] + [2] * 24


def test_out_of_memory_keeps_all_of_a_funnel_batchs_negatives(student, monkeypatch):
    expected, forward = student()[1], funnel.Funnel.forward

    def small(self, states, real):
        if len(states) > 3:
            raise RuntimeError("MPS backend out of memory")
        return forward(self, states, real)

    monkeypatch.setattr(funnel.Funnel, "forward", small)
    torch.testing.assert_close(student()[1], expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("error", "sizes"), [(torch.OutOfMemoryError(), [5, 3, 2, 1]), (RuntimeError("other"), [5])]
)
def test_shrinking_gives_up_at_one_and_on_other_errors(error, sizes):
    tried = []

    def work(size):
        tried.append(size)
        raise error

    with pytest.raises(type(error)):
        AdaptiveBatchSize(5, "rows").run(work)
    assert tried == sizes


@pytest.mark.parametrize("remote", [False, True])
def test_a_lock_has_one_holder_even_for_longer_than_its_lease(tmp_path, monkeypatch, remote):
    monkeypatch.setattr("storage.locks.LEASE_SECONDS", 1.0)
    workspace, events = Workspace.create(f"memory:/{tmp_path}" if remote else str(tmp_path)), []
    held = threading.Event()

    def hold(seconds):
        with lock(workspace, "key"):
            events.append("in")
            held.set()
            time.sleep(seconds)
            events.append("out")

    with ThreadPoolExecutor(3) as pool:
        holders = [pool.submit(hold, 2)]
        held.wait(30)
        holders += [pool.submit(hold, 0.05) for _ in range(2)]
        with pytest.raises(TimeoutError), lock(workspace, "key", wait=False):
            pass
    assert ([holder.exception() for holder in holders], events) == ([None] * 3, ["in", "out"] * 3)


def test_a_dead_holders_lease_runs_out(tmp_path, monkeypatch):
    monkeypatch.setattr("storage.locks.LEASE_SECONDS", 0.2)
    workspace = Workspace.create(f"memory:/{tmp_path}")
    workspace.write_bytes("locks/key/9", b"3")
    with lock(workspace, "key", wait=False):
        assert workspace.names_in("locks/key") == ["10", "9"]


def test_workers_get_a_visible_device_each_and_ray_is_asked_for_one_where_there_is_one(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    devices = share_out(3)
    assert [devices.get() for _ in range(3)] == ["3", "5", "3"]
    cases = [("gpu", None, {"GPU": 8}), ("cpu", None, {"GPU": 8}), ("gpu", None, {}), ("gpu", 0.5, {})]
    asked = [
        ray_options(needs, ComputeConfig(ray_gpus=gpus), cluster)["num_gpus"]
        for needs, gpus, cluster in cases
    ]
    assert asked == [1, 0, 0, 0.5]
