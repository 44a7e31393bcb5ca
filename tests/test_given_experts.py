"""Adapters from elsewhere, and experts added to a finished bundle."""

import json
import random
import re
import shutil

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from studies import values
from tiny import REQUESTS, backbone_of, reference_model, write_jsonl

from router_core import InputError, Router, Sample
from router_core.experts.config import LoraSettings
from router_core.experts.imported import ImportedLora
from router_core.experts.training import AdapterSpec, train_adapter
from router_core.partition.gates import Gates
from router_core.partition.head import Decisions

WORDS = {
    "x": ["rain", "snow", "wind", "storm", "cloud", "frost"],
    "q": ["101", "202", "303", "404", "505", "606"],
    "z": ["猫", "狗", "鱼", "鸟", "马", "牛"],
}


def questions(skill, count, seed=0):
    draw = random.Random(f"{skill} {seed}")
    return [" ".join(draw.choices(WORDS[skill], k=6)) for _ in range(count)]


def settings(*overrides):
    return [word for override in overrides for word in ("--set", override)]


def save_peft(model, config, folder):
    torch.manual_seed(0)
    get_peft_model(reference_model(model), config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def skilled(tiny, tmp_path_factory):
    """Adapters of different ranks and depths. Each gives its one answer to everything."""
    folder = tmp_path_factory.mktemp("adapters")
    for number, skill in enumerate(WORDS):
        samples = [Sample(question, skill) for kind in WORDS for question in questions(kind, 16, seed=1)]
        lora = LoraSettings(rank=4 + 2 * number, learning_rate=0.02, dropout=0)
        spec = AdapterSpec(samples, [], lora, first_block=2 - number % 2, steps=40, seed=0)
        train_adapter(backbone_of(tiny("llama")), spec, folder / skill)
    return folder


def test_feedback_routing_closes_the_gap_to_the_oracle_and_is_served_as_scored(
    skilled, tiny, tmp_path, cli, caplog
):
    rows = [{"question": q, "answer": s} for n, s in enumerate(WORDS) for q in questions(s, 100 + 20 * n)]
    workspace, out = tmp_path / "workspace", tmp_path / "bundle"
    said = cli(
        *("adopt", write_jsonl(tmp_path / "data.jsonl", rows), "--model", tiny("llama"), "--out", out),
        *("--adapter", skilled / "x", "--adapter", f"अंक={skilled / 'q'}", "--adapter", skilled / "z"),
        *settings(
            "backbone.max_answer_tokens=1",
            "backbone.max_cut_rows=1",
            "funnel={recipe: encoder_free, width: 8, epochs: 2}",
        ),
        *("--workspace", workspace, "--set", "partition.k=4"),
    )
    assert "so it ignores partition.k." in caplog.text
    assert values(workspace, "SELECT value FROM choices ORDER BY ALL") == [("average",), ("funnel",)]
    scores = dict(values(workspace, "SELECT system, score FROM scores WHERE source = 'overall'"))
    assert scores["best_single"] == scores["adapter z"] < 0.6 and scores["oracle"] > 0.95
    assert scores["nearest_centroid"] > scores["best_single"]
    closed = (scores["routed"] - scores["best_single"]) / (scores["oracle"] - scores["best_single"])
    assert closed >= 0.5 and f"closes {closed:.0%} of the gap" in said
    assert "Experts (3) beats the best single adapter" in said and "nearest-centroid" in said

    router = Router.load(out)
    assert router.experts == ["x", "अंक", "z"]
    described = [score for e in json.loads(cli("describe", out, "--format=json")) for score in e["scores"]]
    for field, system in (("score", "routed"), ("one_adapter", "best_single")):
        total = sum(score[field] * score["n"] for score in described)
        assert total / sum(score["n"] for score in described) == pytest.approx(scores[system])
    asked = values(
        workspace,
        "SELECT question, expert, a.answer FROM answers a JOIN samples USING (sample_id) "
        "WHERE system = 'routed'",
    )
    replies = router.generate([question for question, _, _ in asked])
    assert [(r.route.expert_id, r.text) for r in replies] == [(expert, text) for _, expert, text in asked]


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "v_proj"], "lora_alpha": 5},
        {
            "target_modules": "all-linear",
            "use_rslora": True,
            "rank_pattern": {"k_proj": 2},
            "alpha_pattern": {"up_proj": 1},
        },
        {"target_modules": r".*(1\.self_attn\.q_proj|3\.mlp\.down_proj)"},
    ],
)
def test_a_given_adapter_computes_what_it_did(tiny, tmp_path, options):
    model, ids = tiny("llama"), torch.arange(5, 20)[None]
    given = save_peft(model, LoraConfig(r=4, init_lora_weights=False, **options), tmp_path / "given")
    (out := tmp_path / "out").mkdir()
    ImportedLora.read(str(given), backbone_of(model).architecture).save(out, model)
    before, after = (PeftModel.from_pretrained(reference_model(model), f)(ids).logits for f in (given, out))
    torch.testing.assert_close(after, before, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(after, reference_model(model)(ids).logits, atol=0.01)


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("llama", LoraConfig(target_modules=["q_proj"], use_dora=True), "it sets use_dora"),
        ("llama", LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa"), "init_lora_weights"),
        ("llama", LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]), "has .*lm_head"),
        ("llama", IA3Config(target_modules=["k_proj"], feedforward_modules=[]), "of the kind IA3"),
        ("qwen3", LoraConfig(target_modules=["q_proj"]), "made for another model"),
    ],
)
def test_what_cannot_be_served_exactly_is_refused(tiny, tmp_path, family, config, message):
    with pytest.raises(InputError, match=message):
        ImportedLora.read(
            str(save_peft(tiny(family), config, tmp_path)), backbone_of(tiny("llama")).architecture
        )


def test_adopt_names_bad_adapters_before_any_work(skilled, tiny, tmp_path, cli):
    def adopt(*adapters):
        flags = [word for adapter in adapters for word in ("--adapter", adapter)]
        place = ("--out", tmp_path / "bundle", "--workspace", tmp_path / "workspace")
        cli(
            "adopt",
            REQUESTS,
            "--model",
            tiny("llama"),
            *flags,
            *place,
            *settings("representations=average"),
        )

    for adapters, message in [
        ([skilled / "x"], "at least 2"),
        ([skilled / "x", f"y={skilled / 'x'}"], "are the same"),
        ([skilled / "x", f"x={skilled / 'z'}"], "Two adapters are named 'x'"),
        ([skilled / "x", tmp_path], "not a PEFT adapter"),
    ]:
        with pytest.raises(InputError, match=message):
            adopt(*adapters)
    assert list(tmp_path.iterdir()) == []


def test_experts_are_added_one_after_another_and_the_old_ones_stay(bundle, trained, skilled, tmp_path, cli):
    old = [q for (q,) in values(trained, "SELECT question FROM samples WHERE split = 'test'")]
    current, before = shutil.copytree(bundle(), tmp_path / "bundle"), Router.load(bundle()).route(old)
    for skill, options in [
        ("q", settings("experts.steps=40", "experts.learning_rate=0.02")),
        ("x", ["--adapter", skilled / "x"]),
    ]:
        data = write_jsonl(
            tmp_path / f"{skill}.jsonl", [{"question": q, "answer": skill} for q in questions(skill, 150)]
        )
        said = cli(
            "add-expert", current, data, "--out", current, "--workspace", tmp_path / "workspace", *options
        )
        after = Router.load(current).route(old)
        moved = [new for was, new in zip(before, after, strict=True) if was != new]
        assert {route.expert for route in moved} <= {skill} and len(moved) < len(old) / 5
        counted = re.search(r"Of (\d+) old test prompts, (\d+) change expert", said).groups()
        assert int(counted[1]) == len(moved) and (skill == "x" or int(counted[0]) == len(old))
        before = after

    router = Router.load(current)
    for skill in "qx":
        replies = router.generate(questions(skill, 20, seed=2), max_new_tokens=1)
        assert sum((reply.route.expert, reply.text) == (skill, skill) for reply in replies) >= 17
    files = [json.loads((folder / "bundle.json").read_text())["files"] for folder in (bundle(), current)]
    assert {name for name, digest in files[0].items() if files[1][name] != digest} == {
        "reference.safetensors",
        "profile.json",
        "ledger.json",
    }
    *_, last = json.loads(cli("describe", current, "--workspace", tmp_path / "workspace", "--format=json"))
    assert last["added"] and last["scores"][0]["score"] > 0.8
    assert last["typical"] and set(last["typical"]) <= set(questions("x", 150))


def test_a_gate_takes_only_what_is_on_its_side_and_within_its_radius():
    gates = Gates(torch.eye(2), torch.tensor([-1.0, -1.0]), torch.zeros(2, 2), torch.tensor([5.0, 5.0]))
    whitened = torch.tensor([[0.0, 0.0], [2.0, 0.0], [2.0, 2.0], [9.0, 0.0]])
    routed = gates(
        Decisions(torch.ones(4).long(), torch.ones(4), torch.ones(4), torch.ones(4).bool()), whitened, 3
    )
    assert (routed.cluster.tolist(), routed.far.tolist()) == ([1, 3, 4, 1], [True, False, False, True])
