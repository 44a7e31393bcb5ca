"""What a workspace leaves out, and that nothing is lost by it."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from studies import shared_config, small_config

import tasks.engine.sinks
import tasks.stages.pooling.states
from flows.config import StudyConfig, TrainConfig
from flows.export import export
from flows.pipeline import pipeline
from flows.planning.disk import DiskEstimate
from flows.planning.plan import make_plan
from router_core import InputError
from router_core.backbone.tokens import TokenStates
from router_core.experts.files import ADAPTER_CONFIG, ADAPTER_FILES, ADAPTER_WEIGHTS, block_of
from router_core.pooling.finder import Question
from router_core.pooling.pooler import reads_attention
from router_core.pooling.poolers import find_pooler
from storage.adapters import adapter_folder, drop_lower_blocks
from storage.artifacts import Artifact
from storage.shards import Shards, write_shard
from storage.tables import write_table
from storage.workspace import Workspace
from tasks.engine.job import Job
from tasks.engine.step import with_inputs
from tasks.stages.experts.branches import Branch
from tasks.stages.pooling.states import States


def steps_of(config):
    plan = make_plan(config, None)
    return plan, [*with_inputs(pipeline(plan, lambda choice: None).goals).values()]


def size(step, workspace):
    parts = [step, *step.parts(workspace)]
    return sum(n for part in parts for n in part.artifact(workspace).manifest()["sizes"].values())


def test_a_repeated_state_is_stored_once_and_read_back_bit_for_bit(tmp_path):
    template = torch.randn(30, 512)
    texts = [TokenStates(torch.cat([template, torch.randn(10, 512)]), torch.rand(40)) for _ in range(100)]
    index, shard = (Artifact(Workspace.create(str(tmp_path)), stage, "k") for stage in ("states", "shards"))
    with index.draft({}) as out:
        write_table(out, "shard_index", [{"key": "k", "split": "train", "start": 0, "stop": 100}])
    with shard.draft({}) as out:
        write_shard(out, [*map(str, range(100))], [Question(own, "") for own in texts], None)
    assert shard.manifest()["sizes"]["states.parquet"] == pytest.approx((30 + 100 * 10) * 512 * 4, rel=0.02)
    ((_, read),) = Shards(index).questions()
    for own, other in zip(read, texts, strict=True):
        assert torch.equal(own.states, other.states) and torch.equal(own.received, other.received)


@pytest.mark.parametrize("remote", [False, True])
def test_an_adapter_that_names_its_base_comes_back_byte_for_byte(tmp_path, remote):
    workspace = Workspace.create(f"memory://{tmp_path}" if remote else str(tmp_path))
    trunk, branch = (Artifact(workspace, "adapter", key) for key in ("trunk", "branch"))

    def write(folder, lower, upper):
        weights = {
            f"model.layers.{n}.lora_A.weight": torch.full([4], w) for n, w in ((2, lower), (10, upper))
        }
        save_file(weights, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
        (folder / ADAPTER_CONFIG).write_text(str(upper))
        return [(folder / name).read_bytes() for name in ADAPTER_FILES]

    def read(adapter):
        with adapter_folder(adapter) as folder:
            return [(folder / name).read_bytes() for name in ADAPTER_FILES]

    with trunk.draft({}) as out:
        trunk_files = write(out, 1.0, 1.0)
    with branch.draft({}) as out:
        branch_files = write(out, 1.0, 2.0)
        drop_lower_blocks(out, trunk, 10)
    assert (read(branch), read(trunk)) == (branch_files, trunk_files)

    with trunk.draft({}) as out:
        write(out, 3.0, 1.0)
    with pytest.raises(InputError, match="adapter/trunk, which has been deleted or rebuilt"):
        read(branch)


def test_a_bundle_has_whole_copies_of_what_the_workspace_stores_once(shared, tmp_path):
    workspace, out = shutil.copytree(shared / "workspace", tmp_path / "w"), tmp_path / "out"
    stored = [load_file(path) for path in workspace.glob("artifacts/adapter/*/upper_blocks.safetensors")]
    assert sorted(min(map(block_of, weights)) for weights in stored) == [0, 2, 2, 2]  # one adapter has all

    export(out, str(workspace))
    files = sorted(out.glob(f"experts/*/{ADAPTER_WEIGHTS}"))
    assert [{*map(block_of, load_file(path))} for path in files] == [{0, 1, 2, 3}] * 4
    before = [path.read_bytes() for path in files]
    for path in files:
        path.write_bytes(b"overwritten in place")
    export(out, str(workspace))
    assert [path.read_bytes() for path in files] == before


def test_the_estimate_is_near_each_large_artifact(shared, tiny):
    plan, steps = steps_of(TrainConfig.parse(shared_config(tiny)))
    workspace, estimate = Workspace.open(str(shared / "workspace")), DiskEstimate(plan, resolved=True)
    large = [step for step in steps if step.stage in ("states", "adapter")]
    assert {States, Branch} <= {*map(type, large)}
    for step in large:  # a tiny adapter's file is about a tenth names
        kept = step.shares_checkpoint_with.checkpoint(workspace).read() or b""
        assert estimate.of(step) == pytest.approx(size(step, workspace) + len(kept), rel=0.2), step.label


@pytest.mark.parametrize("order", [("attention", "answer"), ("answer", "attention")])
def test_attention_and_answers_are_stored_once_they_are_read_and_then_stay(
    tiny, tmp_path, monkeypatch, order
):
    config, workspace = small_config(tmp_path, tiny("llama")), Workspace.create(str(tmp_path / "w"))
    config["backbone"]["shard_mb"], read, asked = 128, tasks.stages.pooling.states.read_states, set()
    config["encoder"] = {"model": tiny("xlm_roberta")}

    def spy(*arguments, attention=False):
        asked.add(attention)
        return read(*arguments, attention=attention)

    def columns_after(need):
        """The optional columns, by split."""
        asked.clear()
        pooler, recipe = "attention" if need == "attention" else "funnel", "distilled"
        own = {"representations": [pooler], "funnel": {"recipe": "paper" if need == "answer" else recipe}}
        states = next(s for s in steps_of(StudyConfig.parse(config | own))[1] if isinstance(s, States))
        Job(workspace, [[states.samples], [states]])._run(curves=False, member=None)
        Job(workspace, [[shard] for shard in states.parts(workspace)])._run(curves=False, member=None)
        tables = {s.split: s.artifact(workspace).table("states.parquet") for s in states.parts(workspace)}
        if need == "attention":
            assert all(t.received.sum() > 0 for _, texts in states.load(workspace).questions() for t in texts)
        always = ("sample_id", "text", "after_text", "question")
        return {split: [c for c in table.column_names if c not in always] for split, table in tables.items()}

    monkeypatch.setattr(tasks.stages.pooling.states, "read_states", spy)
    assert (columns_after(None), asked) == ({"train": [], "validation": [], "test": []}, {False})
    assert len(columns_after(order[0])["train"]) == 1 and asked == {order[0] == "attention"}
    both = ["question_attention", "answer"]
    assert columns_after(order[1]) == {"train": both, "validation": both, "test": both[:1]}
    assert (columns_after(order[0])["train"], asked) == (both, set())


@pytest.mark.parametrize("parameters", ["states, mask", "states, mask, attention"])
@pytest.mark.parametrize(
    "source",
    [
        "def pool({}): ...",
        "class pool:\n def __call__(self, {}): ...",
        "import torch\nclass pool(torch.nn.Module):\n def forward(self, {}): ...",
    ],
)
def test_whether_a_users_pooler_reads_attention_is_known_before_it_is_fitted(tmp_path, source, parameters):
    (tmp_path / "mine.py").write_text(source.format(parameters))
    assert reads_attention(find_pooler(f"{tmp_path}/mine.py:pool")) == ("attention" in parameters)


@pytest.mark.parametrize("recipe", ["shared", "independent"])
@pytest.mark.parametrize("family", ["gpt_oss", "llama"])
def test_only_a_model_with_attention_sinks_loses_what_earlier_releases_cached(
    tiny, tmp_path, monkeypatch, family, recipe
):
    config = small_config(tmp_path, tiny(family), experts={"recipe": recipe})

    def keys():
        steps = steps_of(StudyConfig.parse(config))[1]
        states = next(step for step in steps if isinstance(step, States))
        shard = states._shard({"split": "train", "start": 0, "stop": 1, "bytes": 1}, 0)
        return {step.key: step.label for step in [*steps, shard]}

    now = keys()
    monkeypatch.setattr(tasks.engine.sinks, "_has_sinks", lambda backbone: False)
    reused = {label for key, label in keys().items() if key in now}
    of_base_model = {"samples", "answers base", "scores base"}  # transformers' own attention gave these
    assert reused == (of_base_model if family == "gpt_oss" else set(now.values()))
