"""`funnel-router convert`. `benchmarks.llama_cpp` runs the real converters and the real server."""

import json

import pytest
from tiny import DEMO_ROWS, TEMPLATE, backbone_of, save_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from router_core import InputError, Router
from router_core.conversion.base import copy_base

# It writes down its arguments, and what it finds in the model's folder.
CONVERTER = """
import json, pathlib, sys
base = pathlib.Path(sys.argv[-1] if "--base" in sys.argv else sys.argv[1])
seen = {"source": sys.argv[1], "flags": sys.argv[4:6], "files": [path.name for path in base.iterdir()]}
pathlib.Path(sys.argv[3]).write_text(json.dumps(seen))
"""


def test_a_merged_expert_gives_the_bundles_replies_in_plain_transformers(cli, shared, tmp_path):
    router, questions = Router.load(shared / "bundle"), [row["question"] for row in DEMO_ROWS[::200]]
    with pytest.raises(InputError, match=f"--expert: {router.experts[0]}, "):
        cli("convert", shared / "bundle", "--to=merged", "--out", tmp_path)
    cli("convert", shared / "bundle", "--to=merged", "--out", tmp_path, "--expert", router.experts[1])
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    assert not any("lora" in name for name in model.state_dict())
    assert tokenizer.eos_token == "<|end|>" and tokenizer.eos_token_id in model.generation_config.eos_token_id
    for question, reply in zip(questions, router.generate(questions, expert=router.experts[1]), strict=True):
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        found = model.generate(**prompt, output_scores=True, return_dict_in_generate=True)
        scores = model.compute_transition_scores(found.sequences, found.scores, normalize_logits=True)
        assert tokenizer.decode(found.sequences[0, -len(found.scores) :], True) == reply.text
        assert float(scores.sum()) == pytest.approx(reply.logprob, abs=1e-3)


def test_the_template_keeps_the_date_and_the_thinking_of_training(tmp_path):
    template = "{{ strftime_now('%Y') }}{{ 'quick' if enable_thinking is false }}" + TEMPLATE
    save_model("llama", tmp_path / "model", template)
    copy_base(backbone_of(str(tmp_path / "model")).prompter, tmp_path, with_weights=False)
    chat = [{"role": "user", "content": "?"}]
    assert (
        AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(chat, tokenize=False)[:9] == "2024quick"
    )


def test_gguf_calls_llama_cpps_converters_for_the_model_and_each_expert(cli, shared, tmp_path):
    command = "convert", shared / "bundle", "--to=gguf", "--out", tmp_path / "out", "--llama-cpp", tmp_path
    with pytest.raises(InputError, match="git clone"):
        cli(*command)
    (tmp_path / "convert_hf_to_gguf.py").write_text(CONVERTER)
    (tmp_path / "convert_lora_to_gguf.py").write_text("raise SystemExit('unknown tensor')")
    with pytest.raises(InputError, match="failed:\nunknown tensor"):
        cli(*command)
    assert len([*tmp_path.iterdir()]) == 2
    (tmp_path / "convert_lora_to_gguf.py").write_text(CONVERTER)
    cli(*command)
    seen = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("out/*.gguf")}
    assert {*seen} == {"base", *(path.name for path in shared.glob("bundle/experts/*"))}
    assert seen["c1"]["source"].endswith("experts/c1") and seen["c1"]["flags"] == ["--outtype", "f16"]
    assert {"model.safetensors", "config.json", "chat_template.jinja"} <= {*seen["base"]["files"]}
    modelfile = (tmp_path / "out/Modelfile.c1").read_text()
    assert modelfile.startswith("FROM ./base.gguf\nADAPTER ./c1.gguf\n") and 'stop "<|end|>"' in modelfile
    assert r'<|turn|>system\nBe brief.<|end|>\n<|turn|>user\n" }}' in modelfile


@pytest.mark.parametrize("name", ["mine", "."])
def test_it_replaces_nothing(cli, shared, tmp_path, name):
    (tmp_path / "mine").write_text("kept")
    with pytest.raises(InputError, match="exists already"):
        cli("convert", shared / "bundle", "--to=merged", "--expert=c0", "--out", tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]
