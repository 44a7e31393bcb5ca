"""No command loses a bundle: not to another bundle, a second command, a kill or a full disk."""

import errno
import multiprocessing
import os
import random
import shutil
import signal
import sys
from pathlib import Path

import pytest
from tiny import DEMO_ROWS, write_jsonl

from flows.export import export
from router_core.bundle.draft import Draft
from router_core.bundle.editing import edited_draft
from router_core.bundle.edits import Edits
from router_core.bundle.folder import Bundle
from router_core.bundle.publishing import publish
from router_core.errors import InputError


@pytest.fixture
def out(shared, tmp_path):
    return shutil.copytree(shared / "bundle", tmp_path / "bundles" / "out")


def renamed(folder, name):
    bundle = Bundle.open(folder)
    return edited_draft(bundle, Edits.parse(bundle.manifest, [f"c0={name}"], [], []))


def name_at(folder):
    return Bundle.open(folder).names["c0"]


def beside(out):
    return {path.name for path in out.parent.iterdir()} - {".out.lock"}


@pytest.mark.parametrize("command", ["edit", "export", "adopt", "add-expert"])
def test_another_bundle_is_replaced_only_with_force(cli, shared, tiny, out, tmp_path, command):
    publish(renamed(out, "mine"), out)
    data, source = write_jsonl(tmp_path / "data.jsonl", DEMO_ROWS), shared / "bundle"
    arguments = {
        "edit": [source, "--rename=c1=other"],
        "export": ["--workspace", shared / "workspace"],
        "adopt": [
            data,
            "--model",
            tiny("llama"),
            *(f"--adapter={source}/experts/{i}" for i in ("c0", "trunk")),
        ],
        "add-expert": [source, data],
    }[command]
    trains = command in ("adopt", "add-expert")
    with pytest.raises(InputError, match=r"holds another bundle.* --force"):
        cli(command, *arguments, "--out", out, *(["--workspace", tmp_path / "w"] if trains else []))
    assert name_at(out) == "mine" and not (tmp_path / "w").exists()
    if not trains:
        cli(command, *arguments, "--out", out, "--force")
        assert (name_at(out), name_at(out.with_name(".out.previous"))) == (name_at(source), "mine")


def test_the_replaced_bundle_is_kept_and_an_equal_one_does_not_push_it_out(out, caplog):
    caplog.set_level("INFO", "router_core")
    for name in ("first", "second"):
        publish(renamed(out, name), out)
    assert f"is kept at {out.with_name('.out.previous')}" in caplog.text
    publish(Draft.derived_from(Bundle.open(out)), out)
    assert name_at(out.with_name(".out.previous")) == "first" and beside(out) == {"out", ".out.previous"}


def test_an_equal_bundle_needs_no_force_and_repairs_a_damaged_one(shared, out):
    (out / "head.safetensors").write_bytes(b"")
    export(out, str(shared / "workspace"))
    assert Bundle.open(out).fingerprint == Bundle.open(shared / "bundle").fingerprint


def test_a_bundle_that_changed_since_it_was_opened_or_compared_is_kept(shared, out):
    late, compared = renamed(out, "late"), Bundle.open(out)
    publish(renamed(out, "early"), out)
    for draft, seen in ((late, None), (renamed(shared / "bundle", "other"), compared)):
        with pytest.raises(InputError, match="Another command changed the bundle"):
            publish(draft, out, compared=seen)
    assert name_at(out) == "early"


def test_file_modes_are_kept(out):
    for path in [out, *out.rglob("*")]:
        path.chmod(0o700 if path.is_dir() else 0o600)
    publish(renamed(out, "private"), out)
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in [out, *out.rglob("*")]}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_a_users_file_in_the_kept_bundle_is_not_deleted(out):
    publish(renamed(out, "first"), out)
    (notes := out.with_name(".out.previous") / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"more than a bundle \(notes.txt\)"):
        publish(renamed(out, "second"), out, force=True)
    assert notes.read_text() == "mine"


@pytest.mark.parametrize(("renames", "kept"), [(1, False), (2, True), (3, True)])
def test_ctrl_c_after_any_rename_leaves_a_whole_bundle(out, monkeypatch, renames, kept):
    rename, done = Path.rename, []

    def interrupted(path, target):
        done.append(rename(path, target))
        if len(done) == renames:
            raise KeyboardInterrupt
        return done[-1]

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        publish(renamed(out, "new"), out)
    assert (name_at(out) == "new") == kept and beside(out) <= {"out", ".out.previous"}


def test_a_full_disk_during_a_merge_gives_one_message_and_keeps_the_bundle(cli, out, monkeypatch):
    before, write = Bundle.open(out).fingerprint, Path.write_bytes

    def full(path, content):
        if path.parent.name == "c0" and path.suffix == ".safetensors" and path.exists():  # the merged one
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(InputError, match=f"Cannot write '{out}': No space left"):
        cli("edit", out, "--out", out, "--merge=c0,c1")
    assert Bundle.open(out).fingerprint == before and beside(out) == {"out"}


def run_until_killed(command, last_operation):
    """The process kills itself just before its nth rename, or its nth other change to a folder."""
    kinds, left = last_operation

    def count(event, _):
        nonlocal left
        if event in kinds and (left := left - 1) == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    try:
        command()
    except InputError:
        sys.exit(3)


@pytest.mark.parametrize("rounds", [25, pytest.param(300, marks=pytest.mark.long)])
def test_a_whole_bundle_survives_commands_that_race_and_are_killed(shared, out, rounds):
    draw, fork, endings = random.Random(0), multiprocessing.get_context("fork"), set()
    torn = 0
    for number in range(rounds):
        names = [f"name-{number}-{side}" for side in "ab"]
        commands = [lambda name=name: publish(renamed(out, name), out) for name in names]
        forced = draw.random() < 0.3
        if forced:
            commands[1] = lambda name=names[1]: publish(renamed(shared / "bundle", name), out, force=True)
        processes = []
        for command in commands:
            renames = {"os.rename"}, draw.randint(1, 6)
            others = {"os.mkdir", "os.remove", "os.rmdir", "os.chmod"}, draw.randint(1, 80)
            processes.append(
                fork.Process(target=run_until_killed, args=(command, draw.choice([renames, others])))
            )
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        endings.update(process.exitcode for process in processes)
        torn += not out.exists()
        if number % 2:
            out.mkdir(exist_ok=True)  # as a script's `mkdir -p` does

        labels = Bundle.open(out).manifest.labels  # it checks every file's hash
        for name, process in zip(names, processes, strict=True):
            assert name in labels or process.exitcode or forced  # no finished edit is lost
        if (previous := out.with_name(".out.previous")).exists():
            Bundle.open(previous)
    assert {0, -signal.SIGKILL} <= endings <= {0, 3, -signal.SIGKILL} and torn
    publish(renamed(out, "last"), out)
    assert beside(out) == {"out", ".out.previous"}
