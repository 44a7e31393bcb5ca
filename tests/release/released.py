"""A release's frozen files, and ways to look at what the product does with them."""

import hashlib
import json
import tarfile
from dataclasses import asdict, dataclass
from pathlib import Path

import duckdb
import pytest
from safetensors.numpy import load_file

from router_core import Router
from storage.warehouse import publish
from storage.workspace import Workspace

HERE = Path(__file__).parent
RELEASES = ["b3899e9", "c21e83a"]  # the oldest first


@dataclass(frozen=True)
class Release:
    commit: str

    def read(self, name):
        return json.loads((HERE / self.commit / f"{name}.json").read_text(encoding="utf-8"))

    def unpack(self, folder):
        with tarfile.open(HERE / self.commit / "files.tar.xz") as archive:
            archive.extractall(folder, filter="data")


def every(file):
    """Every entry of this file in every release, as `commit/name`."""
    return [f"{commit}/{name}" for commit in RELEASES for name in Release(commit).read(file)]


def cases(entries, quick=None):
    """Give a test the `commit` and `name` of each entry. If some are `quick`, the others are marked long."""
    assert set(quick or ()) <= set(entries)
    marks = {entry: [pytest.mark.long] if quick and entry not in quick else [] for entry in entries}
    parameters = [pytest.param(*entry.split("/"), marks=own) for entry, own in marks.items()]
    return pytest.mark.parametrize(("commit", "name"), parameters)


def connect():
    if not Path("workspace/results.duckdb").exists():  # a direct run leaves it to the next reader
        publish(Workspace.open("workspace"))
    return duckdb.connect("workspace/results.duckdb", read_only=True)


def select(sql):
    with connect() as database:
        return database.sql(sql).fetchall()


def weights(bundle):
    """A hash of each tensor, by file and name."""
    return {
        (path.relative_to(bundle).as_posix(), name): hashlib.sha256(tensor.tobytes()).hexdigest()
        for path in Path(bundle).rglob("*.safetensors")
        for name, tensor in load_file(path).items()
    }


def changed_files(old, new):
    return {file for (file, _), _ in weights(old).items() ^ weights(new).items()}


def load(bundle):
    return Router.load(bundle, device="cpu", dtype="float32")


def replies_of(router, then):
    """The router's replies to the prompts of an entry of bundles.json."""
    prompts = [old["prompt"] for old in then["replies"]]
    return [asdict(reply) for reply in router.generate(prompts, max_new_tokens=then["max_new_tokens"])]


def assert_route(now, then):
    assert {name: now[name] for name in then} == pytest.approx(then, abs=2e-3)
