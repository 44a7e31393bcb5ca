"""Making bundles, and what they refuse."""

import io
import json
import re
import shutil

import pytest
import torch
from serving import base_of, routed_questions
from studies import rows, values
from tiny import DEMO_ROWS, reference_model, save_model, write_jsonl

from flows.export import export
from router_core import InputError, Router
from router_core.vllm.client import adapter_name


@pytest.fixture
def copy(bundle, tmp_path):
    return shutil.copytree(bundle(), tmp_path / "moved")


def manifest(folder):
    return json.loads((folder / "bundle.json").read_text())


def test_a_bundle_is_relocatable_json_and_safetensors_without_training_text(trained, bundle, copy):
    files = [path for path in copy.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".safetensors", ".md"}
    content = b"".join(path.read_bytes() for path in files)
    assert str(trained).encode() not in content
    assert not any(row["question"].encode() in content for row in DEMO_ROWS)
    assert manifest(copy)["format_version"] == 5
    assert [(e["id"], e["rank"], e["layers"]) for e in manifest(copy)["experts"]] == [
        (name, 16, [0, 1, 2, 3]) for name in ("c0", "c1", "c2", "trunk")
    ]
    assert Router.load(copy).generate("hello") == Router.load(bundle()).generate("hello")


def test_experts_are_named_after_their_topic_and_show_examples_on_request(cli, trained, tmp_path):
    cli(
        "export",
        "--out",
        tmp_path,
        "--workspace",
        trained,
        "--representation=funnel",
        "--regime=plugin",
        "--examples=2",
    )
    where = "WHERE representation = 'funnel' AND split = 'train'"
    purest, topic = values(trained, f"SELECT cluster, topic FROM purity {where} ORDER BY purity DESC")[0]
    members = values(
        trained, f"SELECT 'c' || cluster, question FROM assignments JOIN samples USING (sample_id) {where}"
    )
    *experts, _trunk = manifest(tmp_path)["experts"]
    assert experts[purest]["name"].startswith(topic)
    for expert in experts:
        assert len(expert["examples"]) == 2
        assert {(expert["id"], example) for example in expert["examples"]} <= set(members)


def test_an_ambiguous_export_lists_the_choices(trained, tmp_path):
    with pytest.raises(InputError, match="2 sets of experts") as caught:
        export(tmp_path, str(trained), representation="encoder")
    assert "--representation encoder --layer 1 --k 3 --regime plugin" in str(caught.value)


def test_export_replaces_a_bundle_but_never_a_users_file(trained, copy):
    export(copy, str(trained), representation="average", regime="plugin", force=True)
    assert not (copy / "funnel.safetensors").exists()
    (copy / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"more than a bundle \(notes.txt\)"):
        export(copy, str(trained), representation="funnel", regime="plugin")
    assert manifest(copy)["routing"]["representation"] == "average"


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (
            "experts/c1/adapter_model.safetensors",
            lambda data: data[:-1] + b"x",
            "c1/adapter_model.* does not match",
        ),
        ("head.safetensors", None, "head.safetensors is missing"),
        ("bundle.json", None, "no bundle at"),
        ("bundle.json", lambda data: data[:50], "bundle.json cannot be read"),
        ("bundle.json", lambda data: data.replace(b'"id": "c1"', b'"id": "../c1"'), "experts.1.id"),
        (
            "bundle.json",
            lambda data: data.replace(b'"fallback": "trunk"', b'"fallback": "x"'),
            "the expert 'x'",
        ),
        ("bundle.json", lambda data: data.replace(b'"layer": 1', b'"layer": -1'), "routing.layer"),
        ("bundle.json", lambda data: data.replace(b'"layer": 1', b'"layer": 9'), "block 9"),
        ("bundle.json", lambda data: data.replace(b'"id": "c1"', b'"id": "c0"'), "'c0' .* used twice"),
        ("bundle.json", lambda data: re.sub(rb'"name": ".*"', b'"name": "auto"', data), "'auto' is reserved"),
        ("bundle.json", lambda data: re.sub(rb'"layers": [^]]*', b'"layers": [', data), "experts.0.layers"),
        ("bundle.json", lambda data: data.replace(b'"clusters": [', b'"clusters": ["c0",'), "3 clusters"),
        ("bundle.json", lambda _: b'{"format_version": 9, "new": 1}', "format version 9.*Upgrade"),
    ],
)
def test_a_damaged_or_newer_bundle_is_refused_with_the_reason(copy, name, change, message):
    if change:
        (copy / name).write_bytes(change((copy / name).read_bytes()))
    else:
        (copy / name).unlink()
    with pytest.raises(InputError, match=message):
        Router.load(copy)


def test_a_loaded_router_never_takes_the_experts_of_a_newer_export(trained, copy):
    router = Router.load(copy)
    export(copy, str(trained), representation="average", regime="plugin", force=True)
    with pytest.raises(InputError, match="replaced while in use"):
        router.generate("hello")


def test_a_copy_of_the_base_model_is_accepted_and_a_fine_tune_is_not(bundle, tmp_path):
    save_model("llama", tmp_path, template="{{ 'another template' }}")
    routes = Router.load(bundle()).route([row["question"] for row in DEMO_ROWS[:9]])
    assert (
        Router.load(bundle(), model=str(tmp_path)).route([row["question"] for row in DEMO_ROWS[:9]]) == routes
    )

    model = reference_model(base_of(bundle()))
    with torch.no_grad():
        model.model.layers[2].mlp.up_proj.weight.mul_(1.02)
    model.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"was trained on .* other weights"):
        Router.load(bundle(), model=str(tmp_path))


def test_vllm_knows_an_adapter_by_its_content(bundle, copy):
    names = [adapter_name("c0", folder / "experts/c0") for folder in (bundle(), copy, bundle("average"))]
    assert names[0] == names[1] != names[2]


def test_route_takes_arguments_or_lines(cli, trained, bundle, monkeypatch):
    questions = routed_questions(trained)
    printed = cli("route", bundle(), *questions)
    lines = [json.loads(line) for line in printed.splitlines()]
    assert {line["prompt"]: line["expert_id"] for line in lines} == questions
    assert all(line["fallback"] == (line["expert"] == "general") for line in lines)
    monkeypatch.setattr("sys.stdin", io.StringIO("\r\n\n".join(questions)))
    assert cli("route", bundle()) == printed


def test_evaluate_scores_with_our_scorers_or_a_users_function(cli, bundle, tmp_path):
    questions = [row["question"] for row in DEMO_ROWS[::40]]
    said = [reply.text.strip() for reply in Router.load(bundle()).generate(questions)]
    gold = [text if index % 3 else "✓✓" for index, text in enumerate(said)]
    data = write_jsonl(
        tmp_path / "new.jsonl", [{"q": q, "answer": a} for q, a in zip(questions, gold, strict=True)]
    )
    (tmp_path / "mine.py").write_text(
        "def wrong(sample, answer): return answer != sample.answer\ndef lost(s, a): pass"
    )

    def scores(*flags):
        return json.loads(cli("evaluate", bundle(), data, "--column=question=q", "--format=json", *flags))

    for flags, scorer, score in [
        ([], "chrf", 2 / 3),
        ([f"--scorer={tmp_path}/mine.py:wrong"], "wrong", 1 / 3),
    ]:
        overall, *by_expert = scores(*flags)
        assert (overall["scorer"], overall["n"], overall["score"]) == (scorer, 24, pytest.approx(score))
        assert sum(row["n"] for row in by_expert) == 24
    with pytest.raises(InputError, match="must return a number"):
        scores(f"--scorer={tmp_path}/mine.py:lost")


def test_train_goes_from_files_to_a_bundle_and_a_verdict(cli, tiny, tmp_path):
    (tmp_path / "more").mkdir()
    texts = [{"question": row["question"], "answer": row["answer"][1:]} for row in DEMO_ROWS[::2]]
    files = (
        write_jsonl(tmp_path / "a.jsonl", texts[:240]),
        write_jsonl(tmp_path / "more/a.jsonl", texts[240:]),
    )
    settings = ["partition.k=2", "partition.reducer=none", "funnel.width=8", "backbone.max_answer_tokens=6"]
    settings += ["backbone.max_cut_rows=1"]
    settings += ["experts.steps=2", "experts.learning_rate=0.02", "routing.fallback=multi_task_equal_compute"]
    settings += [
        "experts.recipe=independent",
        f"encoder.model={tiny('xlm_roberta')}",
        "tagger.categories=[one, two]",
    ]
    workspace, out = tmp_path / "workspace", tmp_path / "out"
    printed = cli(
        "train",
        *files,
        "--model",
        tiny("llama"),
        "--out",
        out,
        "--workspace",
        workspace,
        *(f"--set={s}" for s in settings),
    )

    means = dict(values(workspace, "SELECT system, score FROM scores WHERE source = 'overall'"))
    for system, words in [
        ("base", "the base model"),
        ("multi_task_equal_compute", "the multi-task adapter at equal compute"),
    ]:
        line = next(line for line in printed.splitlines() if line.startswith("Experts (") and words in line)
        routed, rival, gain, low, high = map(float, re.findall(r"[+-]?\d\.\d{3}", line))
        assert (routed, rival, gain) == pytest.approx(
            (means["routed"], means[system], means["routed"] - means[system]), abs=6e-4
        )
        assert low <= gain <= high
    assert {row["source"] for row in rows(workspace, "FROM samples")} == {"a-1", "a-2"}
    assert not any(name.startswith(("one", "two")) for name in Router.load(out).experts)
    (route,) = Router.load(out).route("\x07" * 40)
    assert (route.fallback, route.expert, route.expert_id) == (True, "general", "multi_task_equal_compute")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--set=partition.k=[2,3]", "one value in partition.k"),
        ("--out={}", "more than a bundle"),
        ("--out=.", "the working folder"),
        ("--out={}/a.jsonl/b", "not a folder that can be written"),
        ("--out={}/w", "would hold the workspace"),
    ],
)
def test_train_refuses_before_any_work(cli, tiny, tmp_path, flag, message):
    data = write_jsonl(tmp_path / "a.jsonl", DEMO_ROWS)
    with pytest.raises(InputError, match=message):
        cli(
            "train",
            data,
            "--model",
            tiny("llama"),
            "--workspace",
            tmp_path / "w",
            "--out",
            tmp_path / "b",
            flag.format(tmp_path),
        )
    assert not (tmp_path / "w").exists()
