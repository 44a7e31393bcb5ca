"""What someone who has only a bundle's files can learn about its rows and its owner's machine."""

import json
import random
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.numpy import load_file
from studies import shared_config, values
from tiny import DEMO_ROWS, write_jsonl

from flows.config import TrainConfig
from flows.train import train
from router_core import InputError, Router, Sample
from router_core.bundle.folder import Bundle
from router_core.data.known_rows import row_hash
from router_core.pooling.ngrams import _count

_letters = random.Random(0)
ONCE, ONE_UNIT, TWICE, THRICE, LANGUAGE = (
    "".join(_letters.sample("აბგდევზთიკლმნოპჟრსტუ", 10)) for _ in range(5)
)


def secret(question, **fields):
    return {"question": question, "answer": "Noted.", "language": "en", "split": "train", **fields}


SECRETS = [
    secret(f"My password is {ONCE}", language=LANGUAGE, topic=LANGUAGE),
    *(secret(f"{verb} {ONE_UNIT} now", group="one") for verb in ("Save", "Keep", "Store", "Use")),
    *(secret(f"{verb} {TWICE} now") for verb in ("Save", "Keep")),
    *(secret(f"{verb} {THRICE} now") for verb in ("Save", "Keep", "Store")),
    secret("What is the code of the safe?", answer="4821", split="test"),
    secret("What is the code of the door?", answer="7305"),
]
ROWS = [*DEMO_ROWS[::7], *SECRETS]


@pytest.fixture(scope="module")
def owner(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("owner")
    config = shared_config(tiny) | {"sources": [{"path": str(write_jsonl(folder / "rows.jsonl", ROWS))}]}
    config["experts"] |= {"total_steps": 6, "baselines": []}
    config["funnel"]["epochs"], config["routing"]["false_alarms"] = 1, 0
    train(TrainConfig.parse(config), str(folder / "bundle"), str(folder / "workspace"), examples=200)
    return folder


@pytest.fixture
def here(owner, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(owner, tmp_path / "copy"))


def pieces(bundle, word):
    """How many of the word's sequences of four characters the router knows."""
    hashes = set(load_file(Path(bundle, "ngrams.safetensors"))["hashes"].tolist())
    shorter = {name for start in range(len(word)) for name in _count(word[start : start + 3])[0].tolist()}
    return len(hashes & {*_count(word)[0].tolist()} - shorter)


def texts(bundle):
    return {p: p.read_bytes().decode(errors="replace") for p in Path(bundle).rglob("*") if p.is_file()}


def retrain(cli, rows, *flags):
    return cli("train", write_jsonl(Path("new.jsonl"), rows), "--from=bundle", "--out=next", *flags)


def test_the_router_has_no_text_of_one_or_two_units(owner):
    assert [pieces(owner / "bundle", word) for word in (ONCE, ONE_UNIT, TWICE)] == [0, 0, 0]
    assert pieces(owner / "bundle", THRICE) == 7


def test_names_and_profiles_have_no_text_of_one_or_two_units(owner):
    shown = (owner / "bundle/profile.json").read_text() + (owner / "bundle/README.md").read_text()
    shown += " ".join(Bundle.open(owner / "bundle").names.values())
    assert "weather" in shown
    assert [word for word in (ONCE, ONE_UNIT, TWICE, LANGUAGE) if word in shown] == []


def test_the_ledger_confirms_no_answer(owner):
    ledger = (owner / "bundle/ledger.json").read_text()
    for row in SECRETS[-2:]:
        name = row_hash(Sample(row["question"], row["answer"]))
        assert name[:14] in ledger and name[:15] not in ledger


def test_removed_rows_leave_the_router(here, cli):
    gone = [SECRETS[0], SECRETS[7]]
    printed = retrain(cli, [row for row in ROWS if row not in gone])
    assert pieces("next", THRICE) == 0
    assert "2 removed questions have left the router" in printed and "adapters keep" in printed
    assert ONCE in texts("bundle")[Path("bundle/bundle.json")]  # among the examples
    assert not any(ONCE in text for text in texts("next").values())

    for file, name in (("head", "points"), ("reference", "whitened")):
        old, new = (
            torch.tensor(load_file(f"{b}/{file}.safetensors")[name]).float() for b in ("bundle", "next")
        )
        assert len(new) == len(old) - 2
        # Half of the training rows were read in another style, so their vectors differ.
        assert 0.3 * len(old) < (torch.cdist(old, new).amin(dim=1) < 0.02).sum() <= len(old) - 2

    answers = "SELECT question, expert, answers.answer FROM answers JOIN samples USING (run, sample_id)"
    scored = values("workspace", f"{answers} WHERE run = 'train-next' AND system = 'routed'")
    questions = [question for question, *_ in scored]
    served = Router.load("next").generate(questions)
    assert [(r.route.expert_id, r.text.strip()) for r in served] == [tuple(row[1:]) for row in scored]
    same = [
        a.expert_id == b.route.expert_id
        for a, b in zip(Router.load("bundle").route(questions), served, strict=True)
    ]
    assert sum(same) >= 0.9 * len(same)

    first = Bundle.open("next").fingerprint
    assert "left the router" not in cli("train", "new.jsonl", "--from=next", "--out=next")
    assert Bundle.open("next").fingerprint == first


def test_without_the_workspace_only_the_expert_with_a_correction_is_retrained(here, cli):
    shutil.rmtree("workspace")
    printed = retrain(cli, [*ROWS[:-1], ROWS[-1] | {"answer": "1111"}], "--force")
    assert "Retrained 1 of 4 experts" in printed and "perhaps corrected answers" in printed


def test_a_local_model_is_found_without_its_path(owner, tiny, tmp_path, monkeypatch):
    bundle, model = owner / "bundle", tiny("llama")
    for folder in (Path(model).parent, owner):
        assert [path for path, text in texts(bundle).items() if str(folder) in text] == []
    assert (
        json.loads((bundle / "experts/c0/adapter_config.json").read_text())["base_model_name_or_path"] is None
    )
    replies = Router.load(bundle).generate("Hello")

    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))  # another machine
    with pytest.raises(InputError, match=r"local folder named 'llama'.* --model FOLDER") as refusal:
        Router.load(bundle)
    assert Router.load(bundle, model=model).generate("Hello") == replies
    link = Path(re.search(r"ln -sfn \S+ (\S+)", str(refusal.value))[1])
    link.parent.mkdir(parents=True)
    link.symlink_to(model)
    assert Router.load(bundle).generate("Hello") == replies
