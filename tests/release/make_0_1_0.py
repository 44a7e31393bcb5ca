"""How the folder 0.1.0 was made. This ran once, at commit b3899e9, and stays only as a record.

    PYTHONPATH=.:tests python tests/release/make_0_1_0.py

It reads that commit's internals, so it need not run on a later one. The rows below are model-written.
"""

import json
import os
import platform
import re
import shutil
import sys
import tarfile
import tempfile
from contextlib import chdir
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path
from typing import Literal, get_args, get_origin
from unittest.mock import patch

OUT = Path(__file__).resolve().parent / "0.1.0"
if OUT.exists():
    sys.exit(f"{OUT.name} exists, and a release's files are never made again.")

HOME = tempfile.TemporaryDirectory()
for variable in [name for name in os.environ if name.startswith("PREFECT_")]:
    del os.environ[variable]
os.environ.update(
    PREFECT_HOME=HOME.name,
    OMP_NUM_THREADS="1",
    DO_NOT_TRACK="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    VLLM_NO_USAGE_STATS="1",
    RAY_USAGE_STATS_ENABLED="0",
    AWS_EC2_METADATA_DISABLED="true",
)

# ruff: noqa: E402 (the environment comes first)
import released
import torch
import yaml
from flows.server import prefect_server
from router_core.serving.extending import Addition
from safetensors.torch import load_file, save_file
from serving import chat, reference, served
from stub import completion, endpoint
from tiny import DEMO_ROWS, save_model, write_jsonl

import router_core
from flows.cli import app
from flows.config import StudyConfig
from flows.export import export
from flows.synthesize import SynthesisConfig
from router_core import Router
from router_core.data.columns import FIELDS
from router_core.data.source import SourceConfig
from router_core.settings import Settings

URL = "http://127.0.0.1:8001/v1"  # a placeholder: `execute` puts a stub's address in its place
ASKED = {"url": URL, "model": "stub", "retries": 0}
PROSE = "Hold the button for three seconds to pair the charger, and wait until its light turns green."
FOODS = ["rice", "beans", "pasta", "lentils", "eggs", "leeks", "oats", "millet", "peas", "barley"]
COMPUTED = ["ari", "purity", "partition_purity", "stability", "sensitivity"]


# Models and data


def write_inputs():
    for family in ("llama", "xlm_roberta"):
        file = Path(save_model(family, Path("models", family)), "model.safetensors")
        # Still float32, but with low bits of zero it packs to half the size.
        rounded = {name: tensor.bfloat16().float() for name, tensor in load_file(file).items()}
        save_file(rounded, file, {"format": "pt"})

    def sums(i):
        split = "test" if i < 8 else "validation" if i < 26 else "train"  # `auto` needs 20 validation rows
        row = {"question": f"What is {i} + 1?", "answer": f"{i + 1}", "split": split}
        return row | ({"choices": [f"{i + 1}", "nothing"], "answer": "A"} if i % 2 else {})

    def recipe(i):
        question = f"Boil {100 + 10 * i} g of {FOODS[i % 10]}: how long?"
        return {"question": question, "answer": f"{5 + i} minutes", "topic": "cooking", "language": "en"}

    Path("data").mkdir()
    write_jsonl(Path("data/calls.jsonl"), DEMO_ROWS[::13])
    write_jsonl(Path("data/quiz.jsonl"), [*map(sums, range(50)), {"question": "Unanswered?", "answer": ""}])
    write_jsonl(Path("data/cooking.jsonl"), map(recipe, range(30)))
    shouts = ({"question": f"SPELL ZQX-{i}-KJW", "answer": f"Z Q X {i}", "topic": "codes"} for i in range(30))
    write_jsonl(Path("data/codes.jsonl"), shouts)  # no run reads it: a test adds an expert from it
    Path("data/charger.md").write_text(f"# Pairing\n\n{PROSE}\n\n# Resetting\n\nUnplug it. {PROSE}\n")


def write_feedback():
    """Random models get every real answer wrong, so for `adopt` the gold answers are the adapters' own."""
    router, rows = Router.load("bundles/attention", device="cpu"), []
    for row in DEMO_ROWS[::13]:
        expert = "c0" if row["language"] in ("en", "de") else "c1"
        rows.append(row | {"answer": router.generate(row["question"], expert=expert)[0].text})
    write_jsonl(Path("data/feedback.jsonl"), rows)


def stub_model(request):
    """Judge, tagger and writer. Its reply on one question is malformed."""
    if "arguments" in request.fields:
        wanted = request.fields["arguments"]["properties"]
        values = {n: s.get("enum", ["2026-05-01" if n == "day" else "09:30"])[0] for n, s in wanted.items()}
        return {"request": f"Please {request.body['seed']}", "arguments": values}
    if "pairs" in request.fields:
        return {"pairs": [{"question": f"About {request.data['heading']}?", "answer": request.data["text"]}]}
    judging = "correct" in request.fields
    number = int(re.search(r"\d+", request.data["input" if judging else "question"])[0])
    if number == 7:
        return completion("{")
    if judging:
        return {"reason": "so", "correct": number % 3 == 0}
    return {"category": "Pets" if number % 2 else "Science"}


# Runs


def study_config(name, files=("calls", "quiz"), **changes):
    """With every default written out, so that a later default cannot change it."""
    config = {
        "name": name,
        "backbone": {
            "model": "models/llama",
            "device": "cpu",
            "dtype": "float32",
            "max_tokens": 128,
            "max_answer_tokens": 6,
        },
        "sources": [{"name": file, "path": f"data/{file}.jsonl", "max_bad_rows": 0} for file in files],
        "seeds": [0],
        "representations": ["funnel"],
        "layers": [1],
        "funnel": {"width": 8, "epochs": 2, "learning_rate": 0.001},
        "encoder": {"model": "models/xlm_roberta", "device": "cpu", "dtype": "float32"},
        "partition": {"k": [2], "reducer": ["none"]},
        "experts": {"steps": 2, "rank": 1, "alpha": 4, "learning_rate": 0.03, "baselines": []},
        "routing": {"method": "head", "false_alarms": 0.2},
        "tagger": {"categories": ["Pets", "Science", "Travel"]},
        "latency": {"prompt_tokens": [48], "repeats": 2},
        "compute": {"retries": 0, "workers": 1},
    }
    for key, value in changes.items():
        config[key] = config.get(key, {}) | value if isinstance(value, dict) else value
    return StudyConfig.parse(config).model_dump(mode="json")


def plan_runs():
    def run(flow, config, **arguments):
        return {"flow": flow, "arguments": arguments, "config": config}

    def writing(**values):
        return SynthesisConfig.parse({**values, "endpoint": ASKED}).model_dump(mode="json")

    grid = study_config(
        "grid",
        seeds=[0, 1],
        representations=["average", "attention", "funnel", "encoder"],
        layers=[1, 2],
        experts={
            "representations": ["attention", "funnel", "encoder"],
            "regimes": ["plugin", "all_layers"],
            "baseline_regimes": ["plugin"],
            "baselines": ["base", "by_source", "multi_task", "multi_task_equal_compute", "majority"],
        },
    )
    auto = study_config(
        "auto",
        layers="auto",
        funnel={"recipe": "encoder_free"},
        partition={"k": "auto", "min_rows": 10, "reducer": ["umap", "none"], "dimensions": 4, "neighbors": 8},
        experts={"baselines": ["multi_task"], "multi_task_draws": "sources"},
        routing={"method": "centroid"},
        tagger={"enabled": False},
    )
    judged = study_config(
        "judged",
        files=["quiz"],
        funnel={"recipe": "paper"},
        experts={"baselines": ["base"]},
        routing={"method": "centroid"},
        judge=ASKED,
        tagger=ASKED,
    )
    trained = study_config("trained", experts={"baselines": ["base", "multi_task_equal_compute"]})
    given = ["first=bundles/attention/experts/c0", "second=bundles/attention/experts/c1"]
    adopted = study_config("adopted", files=["feedback"], representations=["funnel", "average"])
    return {
        "grid": run("study", grid),
        "auto": run("study", auto),
        "trained": run("train", trained, out="bundles/trained"),
        "adopted": run("adopt", adopted, adapters=given, out="bundles/adopted"),
        "extended": run(
            "add_expert",
            study_config("extended", files=["cooking"]),
            bundle="bundles/trained",
            out="bundles/extended",
            name="cooking",
        ),
        "judged": run("study", judged),
        "timed": run("latency", study_config("timed")),
        "written_calls": run("synthesize", writing(kind="calls", rows=4), out="data/written_calls.jsonl"),
        "written_pairs": run(
            "synthesize", writing(kind="manual", files=["data/charger.md"]), out="data/written_pairs.jsonl"
        ),
    }


EXPORTS = {
    "trained": {"run": "trained"},
    "attention": {"run": "grid", "representation": "attention", "layer": 2, "k": 2, "regime": "all_layers"},
    "encoder": {"run": "grid", "representation": "encoder", "layer": 1, "k": 2, "regime": "plugin"},
}


def make_workspace(runs):
    with prefect_server(), endpoint(stub_model) as (url, _), patch.object(platform, "node", lambda: "host"):
        for name, run in runs.items():
            if name == "judged":
                # Hidden states are large, so only those of this small run stay.
                app(["gc", "--states", "--delete"], standalone_mode=False)
                # An earlier execution, for the history schema and for gc.
                earlier = released.with_setting(run["config"], "partition.k", [3])
                released.execute(run | {"config": earlier}, url, until="partition")
            result = released.execute(run, url)
            if not isinstance(result, str):
                run["returns"] = asdict(result) if is_dataclass(result) else result
            if name == "grid":
                for bundle in ("attention", "encoder"):
                    export(f"bundles/{bundle}", **EXPORTS[bundle])
                write_feedback()
    for derived in ("prefect", "locks", "vega", "scratch"):
        shutil.rmtree(Path("workspace", derived), ignore_errors=True)
    Path("workspace/report.html").unlink()


def record_views():
    views = {}
    listed = "SELECT table_schema || '.' || table_name FROM information_schema.tables"
    for (view,) in released.select(f"{listed} WHERE table_schema IN ('main', 'history') ORDER BY 1"):
        rows = released.rows_of(view, released.columns_of(view))
        assert rows, view
        computed = view.partition(".")[2] in COMPUTED
        views[view] = {"rows": sorted(rows, key=json.dumps)} if computed else released.digest(rows)
    return views


# Bundles


def routes_clearly(router, prompt):
    """Whether vote, voters, fallback and gates are all far from a tie."""
    selector = router._core.selector
    with patch.object(selector, "_route", wraps=selector._route) as spy:
        router.route(prompt)
    vectors, general = spy.call_args.args
    head, gates = selector.head, selector._gates
    choice = head(vectors, general)
    point = (torch.nn.functional.normalize(vectors, dim=1) - head.centre) @ head.axes
    distances = (head.points - point).norm(dim=1).sort().values  # rounding moves them by about 1e-7
    clear = [
        choice.confidence > 0.55,
        distances[0] > 1e-3,
        distances[15] - distances[14] > 1e-4,
        (choice.distance / head.threshold - 1).abs() > 0.05,
    ]
    if gates:
        whitened = head.whiten(general)
        clear.append(gates.claims(whitened)[1].abs().min() > 0.05)
        clear.append((torch.cdist(whitened, gates.centres) / gates.radii - 1).abs().min() > 0.02)
    return all(clear)


def clear_reply(bundle, expert, prompt):
    """By stock transformers and PEFT; None if any token is near a tie."""
    model, tokenizer = reference(bundle, expert)
    ids = torch.tensor([tokenizer.apply_chat_template(chat(prompt), add_generation_prompt=True)["input_ids"]])
    output = model.generate(
        input_ids=ids,
        max_new_tokens=6,
        do_sample=False,
        eos_token_id=tokenizer.convert_tokens_to_ids(["<|end|>", "</s>"]),
        output_logits=True,
        return_dict_in_generate=True,
    )
    best = torch.cat(output.logits).topk(2).values
    text = tokenizer.decode(output.sequences[0, ids.shape[1] :], skip_special_tokens=True)
    return text if (best[:, 0] - best[:, 1]).min() > 0.05 else None


def record_bundle(name):
    bundle = Path("bundles", name)
    router = Router.load(bundle, device="cpu", dtype="float32")
    prompts = [row["question"] for row in DEMO_ROWS[1::4]]
    prompts += [f"What is {i} + 1?" for i in range(50, 80)]
    prompts += [f"Boil {105 + 10 * i} g of {FOODS[i % 10]}: how long?" for i in range(30)]
    prompts += [mark * count for mark in ("z", "#", "7 ", "ю", "?!") for count in (5, 12, 20)]
    kept = {}
    for prompt in prompts:
        (reply,) = router.generate(prompt, max_new_tokens=6)
        route = reply.route
        own = kept.setdefault("fallback" if route.fallback else route.expert_id, [])
        if len(own) == 3 or not routes_clearly(router, prompt):
            continue
        (plain,) = router.generate(prompt, max_new_tokens=6, expert="base")
        text = clear_reply(bundle, route.expert_id, prompt)
        if text and (route.expert_id == "base" or text != plain.text):  # the adapter must show
            assert text == reply.text
            own.append({"prompt": prompt, **asdict(reply)})
    print(name, {route: len(own) for route, own in kept.items()})
    assert all(kept.values()) and len(kept) == len(router.experts) + 1
    replies = [reply for own in kept.values() for reply in own]
    return {"experts": router.experts, "export": EXPORTS.get(name), "max_new_tokens": 6, "replies": replies}


# The public surface

# For keys whose default is none or empty, or does not show all that they take.
EXAMPLES = {
    "seeds": [[0, 1], 0],
    "layers": [[1, 2], 1],
    "model": ["org/model"],
    "revision": ["main"],
    "device": ["cpu", "mps", "cuda", "cuda:1"],
    "path": ["data.jsonl"],
    "name": ["mine"],
    "limit": [10],
    "columns": [{field: "Column"} for field in FIELDS] + [{"question": ["A", "B"]}, {"topic": None}],
    "language": ["en"],
    "topic": ["weather"],
    "encoding": ["cp1252"],
    "delimiter": [";"],
    "quoted": [True, False],
    "sheet": ["Sheet1"],
    "max_bad_rows": [0.1],
    "epochs": [2],
    "learning_rate": [0.001],
    "seed": [1],
    "k": [[2, 4], 2],
    "steps": [2],
    "url": [URL],
    "arguments": [["--gpu-memory-utilization=0.8"]],
    "categories": [["Pets", "Science"]],
    "taxonomy": ["taxonomy.tsv"],
    "prompt_tokens": [17],
    "ray_address": ["127.0.0.1:6379", "ray://127.0.0.1:10001"],
    "ray_gpus": [0.5],
    "workers": [2],
    "files": [["manual.md"]],
}


# For flags that a later release may check while it parses them.
WORDS = {
    "device": "cpu",
    "overrides": "seed=1",
    "column": "question=Prompt",
    "encoding": "cp1252",
    "delimiter": ";",
    "scorer": "mine.py:score",
    "host": "127.0.0.1",
    "url": URL,
    "upstream": "http://127.0.0.1:8001",
}


def literals(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [value for inner in get_args(annotation) for value in literals(inner)]


def leaves(section, prefix=""):
    for name, field in section.model_fields.items():
        if name == "sources":
            yield from leaves(SourceConfig, "sources.N.")
        elif isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
            yield from leaves(field.annotation, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", field


def record_config(kind, bases):
    """Each key with values that it takes, on one of the bases at least."""

    def parses(key, value):
        for base in bases:
            try:
                return kind.parse(released.with_setting(base, key, value))
            except router_core.InputError:
                continue
        return None

    keys = {}
    for key, field in leaves(kind):
        named = literals(field.annotation)
        default = [] if field.is_required() else [field.get_default(call_default_factory=True)]
        values = [*default, *named, *EXAMPLES.get(key.rpartition(".")[2], [])]
        assert all(parses(key, value) for value in named), key
        values += [named] if named else []  # as a list, where it takes several
        values += [not value for value in default if isinstance(value, bool)]
        keys[key] = [value for value in {json.dumps(v): v for v in values}.values() if parses(key, value)]
        assert any(value is not None for value in keys[key]), key
    return {"bases": bases, "keys": keys}


def record_commands():
    def describe(parameter):
        kind, shape = parameter.type_descriptor.annotation, released.shape_of(parameter)
        if choices := literals(kind):
            return shape | {"choices": choices}
        example = WORDS.get(parameter.name) or {int: "1", float: "0.5"}.get(kind, "text")
        return shape | ({"example": example} if shape["takes_value"] else {})

    return {
        name: {
            "arguments": [
                {"name": p.name, **describe(p)} for p in command.params if p.param_type_name == "argument"
            ],
            "flags": {
                flag: describe(p)
                for p in command.params
                if p.param_type_name == "option"
                for flag in (*p.opts, *p.secondary_opts)
            },
        }
        for name, command in released.commands().items()
    }


def record_python():
    functions = [f"flows.{name}:{name}" for name in ("study", "train", "adopt", "latency", "synthesize")]
    functions += ["flows.extend:add_expert", "flows.export:export"]
    functions += ["flows.config_file:load_config", "flows.config_file:train_config"]
    functions += ["flows.config:StudyConfig.parse", "flows.synthesize:SynthesisConfig.parse"]
    functions += [f"router_core:{name}" for name in ("read_samples", "Sample", "Route", "Reply")]
    functions += [f"router_core:Router.{name}" for name in ("load", "route", "generate")]
    return {
        "router_core": router_core.__all__,
        "signatures": {
            name: [
                {
                    "name": p.name,
                    "kind": p.kind.name,
                    "required": p.default is p.empty and "VAR" not in p.kind.name,
                }
                for p in released.signature_of(released.resolve(name)).parameters.values()
            ]
            for name in functions
        },
        "fields": {
            kind.__name__: [field.name for field in fields(kind)]
            for kind in (router_core.Sample, router_core.Route, router_core.Reply, Addition)
        },
        "attributes": ["router_core:Router.experts"],
    }


def record_http():
    def post(**body):
        body = {"model": "auto", "messages": chat("Play some jazz"), **body}
        return {"method": "POST", "path": "/v1/chat/completions", "body": body}

    tools = [{"type": "function", "function": {"name": "play"}}]
    requests = [
        post(max_tokens=4),
        post(max_completion_tokens=4, temperature=0.5, top_p=0.9, seed=1, stop=["END"], tools=tools),
        post(max_tokens=4, stream=True, stream_options={"include_usage": True}),
        post(max_tokens=4, model="base"),
        post(max_tokens=4, model="c0"),
        post(max_tokens=4, model="cooking"),
        post(model="nobody"),
        post(messages=[]),
        {"method": "GET", "path": "/v1/models"},
        {"method": "GET", "path": "/v1/models", "key": False},
        {"method": "GET", "path": "/v1/models/auto"},
        {"method": "GET", "path": "/health", "key": False},
        {"method": "GET", "path": "/metrics"},
    ]
    with served("bundles/extended", "--device", "cpu") as client:
        for request in requests:
            status, found = released.ask_server(client, request)
            request.update(status=status, reply=sorted(found))
    return {"bundle": "extended", "requests": requests}


def record_surface(views):
    deployments = yaml.safe_load((OUT.parents[2] / "prefect.yaml").read_text())["deployments"]
    study = {"backbone": {"model": "org/model"}, "sources": [{"path": "data.jsonl"}]}
    writers = [
        {"kind": "calls", "endpoint": {"url": URL}},
        {"kind": "manual", "files": ["manual.md"], "endpoint": {"launch": True}},
    ]
    return {
        "commands": record_commands(),
        "config": {
            "flows.config:StudyConfig": record_config(StudyConfig, [study]),
            "flows.synthesize:SynthesisConfig": record_config(SynthesisConfig, writers),
        },
        "config_aliases": {"layer": "layers"},
        "presets": ["demo", "paper"],
        "sql": {view: released.columns_of(view) for view in views},
        "http": record_http(),
        "python": record_python(),
        "deployments": [
            {"flow": released.resolve(d["entrypoint"]).name, "name": d["name"], "entrypoint": d["entrypoint"]}
            for d in deployments
        ],
        "modules": {"flows.pool": ["--port"]},
    }


# Writing


def as_json(value, depth=0):
    """What is short, or a plain list, stays on one line."""
    line = json.dumps(value, ensure_ascii=False)
    nested = isinstance(value, list) and any(isinstance(item, dict | list) for item in value)
    if len(line) < 200 or not (nested or isinstance(value, dict)):
        return line
    if nested:
        items = [as_json(item, depth + 1) for item in value]
    else:
        items = [f"{json.dumps(key)}: {as_json(item, depth + 1)}" for key, item in value.items()]
    body = ",\n".join("  " * (depth + 1) + item for item in items)
    return f"{line[0]}\n{body}\n{'  ' * depth}{line[-1]}"


def anonymous(member):
    mode = 0o755 if member.isdir() else 0o644
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, mode=mode, deep=False)


def main():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_inputs()
        runs = plan_runs()
        make_workspace(runs)
        views = record_views()
        bundles = {path.name: record_bundle(path.name) for path in sorted(Path("bundles").iterdir())}
        records = {"runs": runs, "views": views, "bundles": bundles, "surface": record_surface(views)}
        OUT.mkdir()
        for name, value in records.items():
            (OUT / f"{name}.json").write_text(as_json(value) + "\n", encoding="utf-8")
        with tarfile.open(OUT / "files.tar.xz", "w:xz", preset=9) as archive:
            for name in ("models", "data", "bundles", "workspace"):
                archive.add(name, filter=anonymous)


if __name__ == "__main__":
    main()
