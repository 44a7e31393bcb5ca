"""Time a whole `train` against TRL, which trains one adapter for as many steps and answers the test rows.

python -m benchmarks.whole_run FILE FOLDER [other flags of train]     (needs `pip install trl`)

TRL gets its fastest set-up of `trunk_step`, twice our steady rate as its peak, and no dropout. Its time
leaves out loading the libraries, and reading and tokenising the data.
"""

import subprocess
import sys
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, PrinterCallback, set_seed
from trl import SFTConfig, SFTTrainer

from benchmarks.timing import describe, timed
from benchmarks.trunk_step import dataset
from flows.config import StudyConfig, recorded_config
from router_core.backbone.architecture import read_architecture
from router_core.backbone.batching import in_batches
from router_core.backbone.prompts import Prompter
from router_core.backbone.resolve import choose_device
from router_core.evaluation.scoring import SourceScorers
from router_core.experts.examples import Example, to_examples
from storage.artifacts import Artifact
from storage.runs import find_study
from storage.tables import read_samples
from storage.warehouse import query
from storage.workspace import Workspace

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PACKED_ROWS = 3


def with_trl(
    config: StudyConfig, prompter: Prompter, examples: list[Example], prompts: list[list[int]], folder: Path
) -> list[str]:
    """The answers to the prompts, which must be sorted by length."""
    experts, device, tokenizer = config.experts, choose_device(config.backbone.device), prompter.tokenizer
    assert experts.learning_rate and experts.total_steps and experts.batch_size
    lengths = [len(example.ids) for example in examples]
    tokens = experts.batch_size * fmean(lengths)  # per step
    width = max(*lengths, int(tokens / _PACKED_ROWS))
    settings = SFTConfig(
        str(folder),
        max_steps=experts.total_steps,
        learning_rate=2 * experts.learning_rate,
        packing=True,
        max_length=width,
        per_device_train_batch_size=max(1, round(tokens / width)),
        bf16=config.backbone.dtype == "bfloat16",
        activation_checkpointing=False,
        use_cpu=device.type == "cpu",
        save_strategy="no",
        report_to="none",
    )
    set_seed(config.seed)
    base = AutoModelForCausalLM.from_pretrained(
        config.backbone.model, dtype=config.backbone.dtype, attn_implementation="eager"
    )
    lora = LoraConfig(
        task_type="CAUSAL_LM", r=experts.rank, lora_alpha=experts.alpha, target_modules="all-linear"
    )
    adapter = get_peft_model(base, lora)
    trainer = SFTTrainer(adapter, settings, train_dataset=dataset(examples), processing_class=tokenizer)
    trainer.remove_callback(PrinterCallback)
    trainer.train()

    model: Any = cast(Any, adapter).merge_and_unload().eval()
    answers = []
    model.set_attn_implementation("sdpa")
    for batch in in_batches(prompts, experts.generation_batch_size):
        inputs = tokenizer.pad({"input_ids": batch}, padding_side="left", return_tensors="pt").to(device)
        with torch.no_grad():
            ids = model.generate(
                **inputs, max_new_tokens=prompter.max_answer_tokens, do_sample=False, use_cache=True
            )
        answers += tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return answers


def main(file: str, place: str, *flags: str) -> None:
    (folder := Path(place)).mkdir()
    places = "--out", str(folder / "bundle"), "--workspace", str(folder / "workspace")
    command = ["funnel-router", "train", file, "--model", _MODEL, *places, *flags]
    ours, _ = timed(lambda: subprocess.run(command, check=True))
    workspace = Workspace.open(str(folder / "workspace"))
    study = find_study(workspace, None)
    config = recorded_config(study.run["config"])
    print(f"funnel-router: {ours:.0f} s, {config.experts.total_steps} steps", flush=True)
    print(
        query(workspace, "SELECT system, scorer, n, score FROM scores WHERE source = 'overall'").to_pylist(),
        flush=True,
    )

    key = next(entry["key"] for entry in study.artifacts if entry["stage"] == "samples")
    rows = read_samples(Artifact(workspace, "samples", key))
    prompter = Prompter(config.backbone, read_architecture(config.backbone))
    examples = to_examples(prompter, [row for row in rows if row.split == "train"])
    test = sorted(
        (row for row in rows if row.split == "test"), key=lambda row: len(prompter.question(row).ids)
    )
    prompts = [prompter.question(row).ids for row in test]
    theirs, answers = timed(lambda: with_trl(config, prompter, examples, prompts, folder / "trl"))
    scorers = SourceScorers.of(rows)
    score = fmean(scorers.score(row, answer.strip())[1] for row, answer in zip(test, answers, strict=True))
    print(f"TRL: {theirs:.0f} s, score {score:.3f}")
    print(
        f"Ours takes {ours / theirs:.2f} times as long, on {describe(choose_device(config.backbone.device))}"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
