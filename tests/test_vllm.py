"""Against a real vLLM. Each start takes about a minute, so most of these are long tests.

`make test-vllm` also runs test_api.py and test_vllm_reloading.py, which cover each way of routing.
"""

import re
import shutil
import tempfile
from pathlib import Path

import httpx
import pytest
import torch
from handmade import SYSTEM, handmade_bundle, long_chats, replay
from serving import (
    VLLM,
    ask,
    base_of,
    chat,
    check_replies,
    metric,
    reference,
    reference_text,
    routed_questions,
    served,
    stock_vllm,
)
from studies import served_config, small_config, values
from tiny import SMOLLM, save_model

from flows.config import StudyConfig
from flows.study import study
from router_core.vllm.client import adapter_name

pytestmark = pytest.mark.vllm

LONG = 150
# Room for a few long replies only, so that a dozen at once must preempt each other.
SMALL_CACHE = ["--block-size=32", "--num-gpu-blocks-override=16"]


@pytest.fixture(scope="module")
def upstream(bundle, tmp_path_factory):
    with stock_vllm(
        base_of(bundle()), tmp_path_factory.mktemp("vllm") / "log", "--max-model-len=288", *SMALL_CACHE
    ) as http:
        yield http


@pytest.fixture
def private_tmp(monkeypatch):
    """Other test processes have their own vLLM folders. `tmp_path` would be too long for a socket."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield Path(folder)


def check_through_preemption(client, folder, questions, vllm):
    before = metric(vllm.get("/metrics").text, "vllm:num_preemptions_total")
    check_replies(client, folder, questions, LONG)
    assert metric(vllm.get("/metrics").text, "vllm:num_preemptions_total") > before


@pytest.mark.long
def test_the_embedded_engine_gives_the_same_long_replies(trained, bundle):
    with served(bundle()) as client:
        check_replies(client, bundle(), routed_questions(trained, each=3), LONG)


@pytest.mark.long
@pytest.mark.parametrize("representation", ["funnel", "average", "attention"])
def test_routing_inside_equals_peft_concurrently_and_through_preemption(trained, bundle, representation):
    folder, questions = bundle(representation), routed_questions(trained, representation, each=3)
    flags = ["--engine=vllm", f"--vllm-executable={VLLM}", "--max-reply-tokens=160"]
    with served(folder, *flags, *(f"--vllm-arg={flag}" for flag in SMALL_CACHE)) as client:
        private = Path(re.search(r"Its log is (\S+)", "".join(client.log))[1]).parent
        with httpx.Client(
            transport=httpx.HTTPTransport(uds=str(private / "vllm")), base_url="http://vllm"
        ) as vllm:
            with client.chat.completions.create(
                model="auto", messages=chat("hang up"), stream=True
            ) as chunks:
                next(chunks)
            check_replies(client, folder, questions)
            check_through_preemption(client, folder, questions, vllm)
        for expert in ("c1", "base"):
            assert ask(client, "hello", model=expert) == (reference_text(folder, expert, "hello"), expert)
    assert not private.exists()


@pytest.mark.long
def test_routing_inside_runs_the_trunk_and_starts_again_for_a_fallback_without_it(base_fallback):
    folder = base_fallback / "bundle"
    questions = routed_questions(base_fallback / "workspace", each=3, fallback="base")
    flags = ["--engine=vllm", f"--vllm-executable={VLLM}", "--max-reply-tokens=160"]
    with served(folder, *flags, *(f"--vllm-arg={flag}" for flag in SMALL_CACHE)) as client:
        check_replies(client, folder, questions)
        check_replies(client, folder, questions, LONG)
        assert ask(client, "hello", model="trunk") == (reference_text(folder, "trunk", "hello"), "trunk")


@pytest.mark.long
def test_routing_inside_starts_again_if_a_prompt_was_split_before_it_had_a_route(trained, bundle):
    folder, questions = bundle("attention"), routed_questions(trained, "attention", each=3)
    flags = ["--engine=vllm", f"--vllm-executable={VLLM}", "--vllm-arg=--long-prefill-token-threshold=8"]
    with served(folder, *flags) as client:
        check_replies(client, folder, questions)


@pytest.mark.long
def test_routing_inside_equals_peft_when_steps_of_single_tokens_are_replayed(shared, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    monkeypatch.setenv("RECORDED_BATCH_SIZES", str(tmp_path))
    # With chunks of one token, a step that routes has the shape of a decoding step too.
    arguments = ["--worker-extension-cls=recorded_graphs.Extension", "--long-prefill-token-threshold=1"]
    flags = ["--engine=vllm", f"--vllm-executable={VLLM}", *(f"--vllm-arg={flag}" for flag in arguments)]
    with served(shared / "bundle", *flags) as client:
        check_replies(client, shared / "bundle", routed_questions(shared / "workspace"))
    assert len(list(tmp_path.iterdir())) > 1


@pytest.mark.long
def test_an_upstream_serves_branches_as_ordinary_adapters(shared, upstream):
    with served(shared / "bundle", f"--upstream={upstream.base_url}") as client:
        check_replies(client, shared / "bundle", routed_questions(shared / "workspace"))


@pytest.mark.long
@pytest.mark.parametrize("regime", ["plugin", "all_layers"])
def test_an_upstream_equals_peft_concurrently_and_through_preemption(trained, bundle, upstream, regime):
    # The second bundle's experts have the first one's ids and other weights, as after retraining.
    folder, questions = bundle("funnel", regime), routed_questions(trained, each=3)
    with served(folder, f"--upstream={upstream.base_url}") as client:
        check_replies(client, folder, questions)
        check_through_preemption(client, folder, questions, upstream)

        forgotten = {"lora_name": adapter_name("c0", folder / "experts/c0")}
        upstream.post("/v1/unload_lora_adapter", json=forgotten).raise_for_status()
        assert ask(client, "hello", model="c0") == (reference_text(folder, "c0", "hello"), "c0")


@pytest.mark.long
def test_an_exported_adapter_has_pefts_log_probabilities_in_stock_vllm(bundle, upstream):
    adapter = {"lora_name": "plain", "lora_path": str(bundle() / "experts/c2")}
    upstream.post("/v1/load_lora_adapter", json=adapter).raise_for_status()
    ids = list(range(300, 330))
    request = {"model": "plain", "prompt": ids, "max_tokens": 1, "prompt_logprobs": 0}
    found = upstream.post("/v1/completions", json=request).json()["choices"][0]["prompt_logprobs"]
    found = [place[str(token)]["logprob"] for place, token in zip(found[1:], ids[1:], strict=True)]

    def expected(expert):
        logits = reference(bundle(), expert)[0](input_ids=torch.tensor([ids])).logits[0, :-1]
        return logits.log_softmax(dim=1)[range(len(ids) - 1), ids[1:]].tolist()

    assert found == pytest.approx(expected("c2"), abs=1e-3)
    assert found != pytest.approx(expected("base"), abs=0.1)


def test_a_study_gets_the_same_answers_from_vllm(trained, tiny, tmp_path):
    workspace = shutil.copytree(trained, tmp_path / "workspace")
    config = served_config(tiny) | {"name": "vllm", "representations": ["funnel"]}
    config["experts"] |= {"engine": "vllm", "regimes": ["plugin"]}
    config["vllm"] = {"executable": VLLM, "arguments": ["--enforce-eager"]}
    study(StudyConfig.parse(config), str(workspace))
    query = (
        "SELECT sample_id, expert, answer FROM answers WHERE representation = 'funnel' AND regime = 'plugin'"
    )
    answers = [values(workspace, f"{query} AND run = '{run}' ORDER BY ALL") for run in ("vllm", "served")]
    assert answers[0] == answers[1] != []


@pytest.mark.long
def test_a_study_launches_its_own_judge_and_tagger_and_leaves_none_running(tiny, tmp_path, private_tmp):
    config = small_config(tmp_path, tiny("llama"), representations=["average"])
    config["sources"] = [config["sources"][1] | {"limit": 30, "columns": {"topic": None}}]
    small = {"model": SMOLLM, "launch": True, "max_tokens": 128, "arguments": ["--dtype=float32"]}
    config |= {"judge": small, "tagger": small | {"categories": ["Mathematics", "Cooking"]}}
    config["vllm"] = {"executable": VLLM, "arguments": ["--enforce-eager"]}
    study(StudyConfig.parse(config), str(tmp_path / "w"))
    tags = values(tmp_path / "w", "SELECT topic, tagger FROM samples")
    assert len(tags) == 30 and set(tags) <= {(topic, f"llm:{SMOLLM}") for topic in ("Mathematics", "Cooking")}
    ((judged,),) = values(tmp_path / "w", "SELECT n FROM scores WHERE scorer = 'judge' AND source = 'quiz'")
    assert judged > 0
    assert not list(private_tmp.glob("funnel-router-*"))


@pytest.mark.long
@pytest.mark.parametrize("family", ["mistral", "qwen2_full", "qwen3", "gemma2", "gemma3"])
def test_routing_inside_equals_peft_on_other_families_with_cold_and_warm_caches(tmp_path, family):
    model = save_model(family, tmp_path / "model", head_dim=32)
    chats = long_chats(handmade_bundle(model, tmp_path, SYSTEM)[0])
    flags = [
        "--engine=vllm",
        f"--vllm-executable={VLLM}",
        "--vllm-routing=inside",
        "--vllm-arg=--block-size=32",
    ]
    with served(tmp_path / "out", *flags) as client:
        first, again = (replay(client, tmp_path / "out", chats, clients) for clients in (1, 6))
    assert first[0] == 0 and min(again) > 0.5


@pytest.mark.long
@pytest.mark.parametrize("way", ["inside", "outside"])
def test_replies_equal_peft_while_vllm_and_the_router_evict_their_caches(tiny, tmp_path, way):
    chats = long_chats(handmade_bundle(tiny("llama"), tmp_path, SYSTEM)[0])
    flags = ["--engine=vllm", f"--vllm-executable={VLLM}", f"--vllm-routing={way}", "--cache-mb=0.28"]
    with served(
        tmp_path / "out", *flags, *(f"--vllm-arg={f}" for f in [*SMALL_CACHE, "--enforce-eager"])
    ) as client:
        first, again = (replay(client, tmp_path / "out", chats, clients) for clients in (1, 6))
    assert max(first) > 0.5 > min(again)
