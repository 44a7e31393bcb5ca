"""The default recipe, from a file to a served bundle: a trunk, its branches, and the one adapter to beat."""

import json
import re
import shutil
from collections import Counter

import pytest
import yaml
from serving import ask, reference_text, routed_questions, served
from studies import rows, shared_config, stages_built, values, written
from test_given_experts import questions, settings
from tiny import DEMO_ROWS, write_jsonl

from flows.config import StudyConfig, TrainConfig
from flows.export import export
from flows.latency import latency
from flows.study import study
from flows.train import train
from router_core import InputError, Router
from router_core.bundle.folder import Bundle
from storage.artifacts import Artifact
from storage.report.verdict import verdict
from storage.shards import has_answers
from storage.warehouse import run_results
from storage.workspace import Workspace


@pytest.fixture
def copy(shared, tmp_path):
    return shutil.copytree(shared / "workspace", tmp_path / "workspace")


def scored(workspace, system):
    return rows(
        workspace,
        f"""SELECT question, expert, a.answer FROM answers a JOIN samples USING (run, sample_id)
            WHERE system = '{system}' ORDER BY sample_id""",
    )


def assert_served_as_scored(bundle, answers):
    replies = Router.load(bundle).generate([row["question"] for row in answers])
    assert [r.text.strip() for r in replies] == [row["answer"] for row in answers] != []
    assert [r.route.expert_id for r in replies] == [row["expert"] for row in answers]


def passes_through_block_0(router, prompts):
    calls = Counter()
    with router._core.backbone.blocks[0].register_forward_hook(lambda *_: calls.update("x")):
        router.generate(prompts, max_new_tokens=1)
    return calls["x"]


def test_each_expert_is_a_peft_adapter_and_one_prefill_serves_them_all(shared):
    folder, asked = shared / "bundle", routed_questions(shared / "workspace")
    router = Router.load(folder)
    expected = [reference_text(folder, expert, question) for question, expert in asked.items()]
    assert [reply.text for reply in router.generate(list(asked))] == expected
    assert expected != [reference_text(folder, "trunk", question) for question in asked]
    assert [route.expert_id for route in router.route(list(asked))] == list(asked.values())
    assert passes_through_block_0(router, list(asked)) == 1
    assert_served_as_scored(folder, scored(shared / "workspace", "routed"))

    manifest = Bundle.open(folder).manifest
    assert (manifest.format_version, manifest.trunk.shared_by) == (5, ["c0", "c1", "c2", "trunk"])
    assert {path.suffix for path in folder.rglob("*.*")} == {".json", ".safetensors", ".md"}
    assert not list(folder.rglob("optimizer*"))


def test_the_server_gives_the_same_replies(shared):
    folder, asked = shared / "bundle", routed_questions(shared / "workspace")
    with served(folder) as client:
        assert [ask(client, q) for q in asked] == [
            (reference_text(folder, e, q), e) for q, e in asked.items()
        ]
        assert ask(client, "hello", model="base") == (reference_text(folder, "base", "hello"), "base")


def test_one_adapter_gets_all_blocks_the_same_trunk_and_as_many_steps(shared):
    workspace = shared / "workspace"
    steps = {(s, p): n for s, p, n in values(workspace, "SELECT system, part, steps FROM compute")}
    assert steps == {
        ("routed", "trunk"): 16,
        ("routed", "adapters"): 8,
        ("routed", "router"): None,
        ("single_adapter", "trunk"): 16,
        ("single_adapter", "adapters"): 8,
    }
    assert values(workspace, "SELECT bool_and(seconds > 0), count(seconds) FROM compute") == [(True, 5)]
    blocks = values(workspace, "SELECT DISTINCT first_block FROM adapters WHERE system = 'single_adapter'")
    assert blocks == [(0,)]
    assert len(values(workspace, "SELECT DISTINCT path FROM adapters WHERE expert = 'trunk'")) == 1


def test_no_branch_chooses_its_checkpoint_on_the_rows_that_judge_the_experts(tiny, tmp_path):
    """Training only harms the validation answers, so an adapter that looks at them keeps its trunk."""
    asked = [row["question"] for row in DEMO_ROWS[:200]]
    data = [{"question": q, "answer": "a", "split": "train"} for q in asked[:80]]
    data += [{"question": q, "answer": "zqxjvkzqxjvk", "split": "validation"} for q in asked[80:195]]
    data += [{"question": q, "answer": "a", "split": "test"} for q in asked[195:]]
    config = shared_config(tiny) | {"sources": [{"path": str(write_jsonl(tmp_path / "q.jsonl", data))}]}
    study(StudyConfig.parse(config), str(tmp_path / "workspace"))
    kept = "SELECT DISTINCT system, kept_step / steps FROM adapters WHERE expert != 'trunk' ORDER BY 1"
    assert values(tmp_path / "workspace", kept) == [("routed", 1), ("single_adapter", 0)]


@pytest.mark.parametrize(("favoured", "content"), [("experts", "the experts"), ("single", "one adapter")])
def test_train_ships_whichever_is_better_on_the_validation_split(
    cli, copy, tiny, tmp_path, favoured, content
):
    """The scorer gives a point for an answer that the experts give, or for any other."""
    ours = Router.load(_exported(copy, tmp_path))
    asked = [q for (q,) in values(copy, "SELECT question FROM samples WHERE split = 'validation'")]
    said = {question: reply.text.strip() for question, reply in zip(asked, ours.generate(asked), strict=True)}
    rule = f"(answer == {said!r}.get(sample.question)) == {favoured == 'experts'}"
    (tmp_path / "mine.py").write_text(f"def score(sample, answer): return {rule}")
    config = shared_config(tiny) | {"scorer": f"{tmp_path}/mine.py:score"}
    config["experts"] |= {"ship": "best"}
    out, before = tmp_path / "out", written(copy)
    run = train(TrainConfig.parse(config), str(out), str(copy))

    assert "adapter" not in stages_built(copy, before)
    with run_results(Workspace.open(str(copy)), run) as results:
        assert re.match(f"The bundle has {content}, because on .* validation", list(verdict(results))[-1])
    assert_served_as_scored(out, scored(copy, "routed" if favoured == "experts" else "single_adapter"))
    if favoured == "single":
        assert Router.load(out).experts == ["general"]
        (only,) = json.loads(cli("describe", out, "--workspace", copy, "--format=json"))
        assert (len(only["typical"]), only["scores"][0]["n"]) == (5, len(scored(copy, "single_adapter")))
        check_add_expert(cli, out, tmp_path)


def _exported(workspace, folder):
    export(folder / "experts", str(workspace))
    return folder / "experts"


def check_add_expert(cli, bundle, folder):
    data = write_jsonl(folder / "q.jsonl", [{"question": q, "answer": "q"} for q in questions("q", 150)])
    places = "--out", folder / "more", "--workspace", folder / "added"
    cli("add-expert", bundle, data, *places, *settings("experts.steps=40", "experts.learning_rate=0.02"))
    router, asked = Router.load(folder / "more"), questions("q", 20, seed=2)
    replies = router.generate(asked, max_new_tokens=1)
    assert sum((reply.route.expert, reply.text) == ("q", "q") for reply in replies) >= 17
    assert passes_through_block_0(router, asked) == 1


def test_an_added_expert_branches_from_the_bundles_trunk(cli, shared, tmp_path):
    check_add_expert(cli, shared / "bundle", tmp_path)


def test_the_base_model_as_fallback_gets_a_prefill_of_its_own(base_fallback):
    folder, asked = base_fallback / "bundle", routed_questions(base_fallback / "workspace", fallback="base")
    router = Router.load(folder)
    replies = router.generate(list(asked))
    assert [reply.text for reply in replies] == [reference_text(folder, e, q) for q, e in asked.items()]
    assert passes_through_block_0(router, list(asked)) == 2


@pytest.mark.parametrize(("representation", "regime"), [("encoder", "plugin"), ("average", "all_layers")])
def test_a_bundle_that_routes_first_is_served_as_scored(copy, tiny, tmp_path, representation, regime):
    config = shared_config(tiny) | {"representations": [representation]}
    config["experts"] |= {"regimes": [regime], "baselines": []}
    train(TrainConfig.parse(config), str(tmp_path / "out"), str(copy))
    assert not Bundle.open(tmp_path / "out").single_prefill
    assert_served_as_scored(tmp_path / "out", scored(copy, "routed"))


def test_answer_states_are_stored_only_once_a_recipe_reads_them(copy, tiny):
    def with_answers():
        workspace = Workspace.open(str(copy))
        keys = (name.removeprefix("shards/") for name, _ in written(copy) if name.startswith("shards/"))
        return {has_answers(Artifact(workspace, "shards", key)) for key in keys}

    assert with_answers() == {False}
    config, before = shared_config(tiny), written(copy)
    paper = config | {"name": "paper", "funnel": config["funnel"] | {"recipe": "paper"}}
    study(StudyConfig.parse(paper), str(copy), until="partition")
    assert True in with_answers() and "adapter" not in stages_built(copy, before)
    before = written(copy)
    study(StudyConfig.parse(config), str(copy))
    assert stages_built(copy, before) == {}


def test_plan_knows_that_nothing_is_left_to_build(cli, copy, tiny, tmp_path):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(shared_config(tiny)))

    def to_build(*flags):
        plan = json.loads(cli("plan", tmp_path / "config.yaml", "--workspace", copy, "--format=json", *flags))
        return plan["adapters"][-1]["to build"]  # the row for all systems

    assert (to_build(), to_build("--set=experts.branch_rate=0.3"), to_build("--set=seed=1")) == (0, 3, 5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"experts": {"recipe": "independent", "branch_rate": 0.3}}, "branch_rate needs `recipe: shared`"),
        ({"experts": {"recipe": "independent"}, "routing": {"fallback": "trunk"}}, "only `experts.recipe"),
        ({"experts": {"steps": 2, "total_steps": 9}}, "Set only one"),
        ({"experts": {"recipe": "independent", "single_adapter_rates": [0.1]}}, "among the baselines"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(tiny, changes, message):
    with pytest.raises(InputError, match=message):
        StudyConfig.parse(shared_config(tiny) | changes)


def test_latency_is_timed_with_the_trunk_that_the_run_has_trained(copy, tiny):
    config, before = shared_config(tiny) | {"latency": {"prompt_tokens": [17], "repeats": 1}}, written(copy)
    latency(StudyConfig.parse(config), str(copy))
    methods = values(copy, "SELECT method FROM latency WHERE stage = 'prefill' ORDER BY ALL")
    assert methods == [("funnel",), ("none",), ("two_pass",)]
    assert stages_built(copy, before) == {"latency": 1}


@pytest.mark.parametrize(("largest", "warned"), [(0.8, True), (0.4, False)])
def test_a_catch_all_cluster_is_named(copy, tiny, tmp_path, caplog, largest, warned):
    (tmp_path / "mine.py").write_text(
        "import numpy as np\n"
        "def split(points, k, seed):\n"
        f"    return np.digitize(np.linspace(0, 1, len(points)), [{largest}, (1 + {largest}) / 2])"
    )
    config = shared_config(tiny)
    config["partition"]["method"] = f"{tmp_path}/mine.py:split"
    study(StudyConfig.parse(config), str(copy), until="partition")
    assert (
        ("cluster c0 has 80% of the training rows" in caplog.text)
        == warned
        == ("catch-all for" in caplog.text)
    )
