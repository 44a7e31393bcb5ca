"""A release's frozen files, and ways to look at the product that use only its public names."""

import hashlib
import inspect
import json
import re
import tarfile
from dataclasses import dataclass
from functools import reduce
from importlib import import_module
from pathlib import Path

import duckdb
import httpx
from safetensors.numpy import load_file
from typer.main import get_command

from flows.adopt import adopt
from flows.cli import app
from flows.config import StudyConfig
from flows.extend import add_expert
from flows.latency import latency
from flows.study import study
from flows.synthesize import SynthesisConfig, synthesize
from flows.train import train

HERE = Path(__file__).parent
FLOWS = {
    "study": study,
    "train": train,
    "adopt": adopt,
    "add_expert": add_expert,
    "latency": latency,
    "synthesize": synthesize,
}


@dataclass(frozen=True)
class Release:
    version: str

    def read(self, name):
        return json.loads((HERE / self.version / f"{name}.json").read_text(encoding="utf-8"))

    def unpack(self, folder):
        with tarfile.open(HERE / self.version / "files.tar.xz") as archive:
            archive.extractall(folder, filter="data")


RELEASES = [Release(path.parent.name) for path in sorted(HERE.glob("*/files.tar.xz"))]


def each(name):
    """For `parametrize`: every release with every key of one of its files."""
    return [(release.version, key) for release in RELEASES for key in release.read(name)]


def with_url(config, url):
    """The config, with each endpoint that it uses at `url`."""
    return {
        name: section | {"url": url} if isinstance(section, dict) and section.get("url") else section
        for name, section in config.items()
    }


def as_released(config):
    """A study's config, with the old value of each setting that was added later with another default."""
    if "backbone" not in config:  # a synthesis
        return config
    old = {
        "experts": {"recipe": "independent"},
        "encoder": {"distilled": False},
        "backbone": {"chat_format": "plain", "max_cut_rows": 1},
    }
    sections = {section: values | config.get(section, {}) for section, values in old.items()}
    return {"split_rule": "questions", "scorer": "by_format", **config, **sections}


def execute(run, url, **changes):
    """Call the flow of an entry of runs.json, in the working folder."""
    kind = SynthesisConfig if run["flow"] == "synthesize" else StudyConfig
    config = kind.parse(with_url(as_released(run["config"]), url))
    return FLOWS[run["flow"]](config=config, workspace="workspace", **run["arguments"] | changes)


def select(sql):
    with duckdb.connect("workspace/results.duckdb", read_only=True) as database:
        return database.sql(sql).fetchall()


def columns_of(view):
    return {name: kind for name, kind, *_ in select(f"DESCRIBE {view}")}


def rows_of(view, columns):
    """As JSON values. `columns` has names and types."""
    names = ", ".join(f'"{name}"' for name in columns)

    def plain(value, kind):
        if value is not None and kind in ("JSON", "TIMESTAMP"):
            return json.loads(value) if kind == "JSON" else value.isoformat()
        return value

    return [list(map(plain, row, columns.values())) for row in select(f"SELECT {names} FROM {view}")]


def digest(rows):
    lines = sorted(json.dumps(row, sort_keys=True) for row in rows)
    return {"count": len(rows), "sha256": hashlib.sha256("\n".join(lines).encode()).hexdigest()}


def manifests():
    """Each finished artifact, as `stage/key`, with the time of its writing."""
    found = Path("workspace").glob("artifacts/*/*/manifest.json")
    return {(f"{path.parent.parent.name}/{path.parent.name}", path.stat().st_mtime_ns) for path in found}


def stages(artifacts):
    return {name.partition("/")[0] for name, _ in artifacts}


def weights(bundle):
    """A hash of each tensor, by file and name."""
    return {
        (path.relative_to(bundle).as_posix(), name): hashlib.sha256(tensor.tobytes()).hexdigest()
        for path in Path(bundle).rglob("*.safetensors")
        for name, tensor in load_file(path).items()
    }


def resolve(name):
    """`module:attribute.attribute`"""
    module, _, path = name.partition(":")
    return reduce(getattr, path.split("."), import_module(module))


def signature_of(function):
    return inspect.signature(getattr(function, "fn", function))  # a Prefect flow wraps its function


def commands():
    group = get_command(app)
    context = group.context_class(group)
    return {name: group.get_command(context, name) for name in group.list_commands(context)}


def shape_of(parameter):
    """Of a command's argument or flag."""
    return {
        "required": parameter.required,
        "takes_value": not getattr(parameter, "is_flag", False),
        "repeatable": parameter.multiple or parameter.nargs == -1,
        "env": [parameter.envvar] if isinstance(parameter.envvar, str) else list(parameter.envvar or []),
    }


def with_setting(base, key, value):
    """A copy of a config with one dotted key set. `N` is a list's first item."""
    config = json.loads(json.dumps(base))
    *parents, last = key.split(".")
    section = config
    for part in parents:
        section = section[0] if part == "N" else section.setdefault(part, {})
    section[last] = value
    return config


def ask_server(client, request):
    """Send an entry of the surface's `http`. Gives the status, and the reply's fields or metrics."""
    reply = httpx.request(
        request["method"],
        str(client.base_url).removesuffix("/v1/") + request["path"],
        json=request.get("body"),
        headers={"Authorization": f"Bearer {client.api_key}"} if request.get("key", True) else {},
        timeout=120,
        trust_env=False,
    )
    if request["path"] == "/metrics":
        series = re.findall(r"^(funnel_router_\w+)(\S*)", reply.text, re.MULTILINE)
        found = {name for name, _ in series if not name.endswith("_created")}
        found |= {
            f"{name}{{{label}}}"
            for name, labels in series
            if name in found
            for label in re.findall(r'(\w+)="', labels)
        }
    elif reply.headers["content-type"].startswith("text/event-stream"):
        found = _fields(
            [json.loads(line) for line in re.findall(r"^data: (\{.*)$", reply.text, re.MULTILINE)]
        )
    else:
        found = _fields(reply.json())
    return reply.status_code, found


def _fields(value, prefix=""):
    if isinstance(value, list):
        return {field for item in value for field in _fields(item, prefix)}
    if isinstance(value, dict):
        inner = {field for name, item in value.items() for field in _fields(item, f"{prefix}{name}.")}
        return inner | {f"{prefix}{name}" for name in value}
    return set()
