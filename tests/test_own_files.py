"""Nothing deletes or overwrites a file that funnel-router did not make, or that a run still needs."""

import json
import shutil
from pathlib import Path

import pytest
from made_up_runs import CONFIG, made_up_run, sample

from router_core import InputError
from storage.artifacts import Artifact
from storage.runs import RunRecord
from storage.workspace import Workspace

KEY = "0123456789abcdef01234567"
OTHER_KEY = KEY[::-1]
USERS = [
    "checkpoints/epoch-3.pt",
    "checkpoints/run/model.bin",
    "scratch/notes.txt",
    "scratch/tmpab12cd34/download",
    "artifacts/plot.png",
    "artifacts/models/best/weights.bin",
    f"artifacts/adapter/{OTHER_KEY}/weights.bin",
    "runs/experiment/events.out.tfevents.1",
    "report.html",
]
BUNDLES = [f"{name}/bundle.json" for name in ("b", "b-refused", ".b.funnel-router-new", ".b.previous")]


def put(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"my {name}")


def assert_kept(folder, names):
    assert [(folder / name).read_text() for name in names] == [f"my {name}" for name in names]


def artifact(workspace, stage="adapter", key=KEY):
    made = Artifact(workspace, stage, key)
    with made.draft({"stage": stage}) as out:
        (out / "weights").write_bytes(b"ours")
    return made


@pytest.fixture
def workspace(tmp_path):
    return Workspace.create(str(tmp_path / "w"))


@pytest.fixture
def folder(workspace):
    return Path(workspace.root)


@pytest.mark.parametrize("command", ["train", "synthesize"])
def test_a_folder_with_other_files_is_not_taken_as_a_workspace(cli, tmp_path, command):
    put(folder := tmp_path / "project", USERS)
    (data := tmp_path / "faq.csv").write_text("question,answer\nWhy?,Because.\n")
    before = sorted(folder.rglob("*"))
    arguments = {
        "train": [data, f"--model={tmp_path}/model", "--out", tmp_path / "bundle"],
        "synthesize": ["calls", "--model=m", "--url=http://127.0.0.1:1", "--out", tmp_path / "out.jsonl"],
    }
    with pytest.raises(InputError, match="not a workspace, and holds other files, such as artifacts, check"):
        cli(command, *arguments[command], "--workspace", folder)
    with pytest.raises(InputError, match="There is no workspace"):
        cli("gc", "--delete", "--workspace", folder)
    assert sorted(folder.rglob("*")) == before


def test_nor_is_a_prefix_with_other_objects(tmp_path):
    place = Workspace.at(location := f"memory:/{tmp_path}")
    place.fs.pipe_file(place.path("scratch/notes.txt"), b"mine")
    with pytest.raises(InputError, match="holds other files, such as scratch"):
        Workspace.create(location)


def test_a_folder_with_only_bundles_and_hidden_files_becomes_a_workspace_and_stays_one(tmp_path):
    put(tmp_path, [*BUNDLES, ".b.lock", ".gitignore", "lost+found/1"])
    before = set(tmp_path.iterdir())
    Workspace.create(str(tmp_path))
    assert set(tmp_path.iterdir()) - before == {tmp_path / "workspace.json"}
    put(tmp_path, USERS)
    assert Workspace.create(str(tmp_path)) == Workspace.open(str(tmp_path))


def test_in_a_mixed_workspace_gc_lists_and_deletes_only_what_is_ours(cli, workspace, folder):
    whole, annotated = artifact(workspace), artifact(workspace, "head")
    shutil.copytree(folder / whole.name, folder / "artifacts/adapter/best")
    shutil.copytree(folder / whole.name, folder / f"artifacts/keep/{KEY}")
    put(folder, mine := [*USERS, *BUNDLES, ".b.lock", f"{annotated.name}/notes.md"])
    workspace.write_bytes(checkpoint := f"checkpoints/{KEY}-{OTHER_KEY}", b"ours")
    with workspace.scratch() as draft:
        pass
    put(draft, ["half-written"])  # as a kill leaves it
    ours = [whole.name, f"{annotated.name}/manifest.json", f"{annotated.name}/weights", checkpoint]
    ours = [*(folder / name for name in ours), draft]

    listed = [
        line.split(" MB  ")[1] for line in cli("gc", "--workspace", folder).splitlines() if " MB  " in line
    ]
    assert listed == [*map(str, ours)] and all(path.exists() for path in ours)
    cli("gc", "--delete", "--states", "--workspace", folder)
    assert not any(path.exists() for path in ours)
    assert_kept(folder, mine)
    assert all((folder / "artifacts" / copy / "weights").exists() for copy in ("adapter/best", f"keep/{KEY}"))


@pytest.mark.parametrize(
    "link", ["artifacts", "artifacts/adapter", f"artifacts/adapter/{KEY}", "checkpoints"]
)
def test_gc_follows_no_link_into_another_workspace(cli, folder, tmp_path, link):
    other = Workspace.create(str(tmp_path / "other"))
    theirs = artifact(other)
    other.write_bytes(checkpoint := f"checkpoints/{KEY}-{OTHER_KEY}", b"theirs")
    (folder / link).parent.mkdir(parents=True, exist_ok=True)
    (folder / link).symlink_to(other.path(link))
    cli("gc", "--delete", "--workspace", folder)
    assert theirs.is_intact() and other.exists(checkpoint) and (folder / link).is_symlink()


@pytest.mark.parametrize("remote", [False, True])
def test_gc_works_in_an_object_store_and_in_a_workspace_that_is_a_link(cli, folder, tmp_path, remote):
    (tmp_path / "link").symlink_to(folder)
    workspace = Workspace.create(location := f"memory:/{tmp_path}" if remote else str(tmp_path / "link"))
    unneeded = artifact(workspace)
    workspace.write_bytes("artifacts/plot.png", b"mine")
    cli("gc", "--delete", "--workspace", location)
    assert not workspace.exists(unneeded.name) and workspace.exists("artifacts/plot.png")


def test_rebuilding_an_artifact_replaces_only_its_own_files(workspace, folder):
    rebuilt = artifact(workspace)
    put(folder / rebuilt.name, ["notes.md"])
    with rebuilt.draft({}) as out:
        (out / "new").touch()
    assert workspace.names_in(rebuilt.name) == ["manifest.json", "new", "notes.md"]


def recorded(workspace, number, kind):
    """A run that needs one artifact, which is returned."""
    stage, _, ending = kind.partition(" ")
    needed = artifact(workspace, {"full": "scores", "partial": "partition"}[stage], f"{number:024}")
    record = RunRecord.new(workspace)
    record.start("study", "same", CONFIG, None)
    record.expect([f"{needed.stage}/{needed.key}"], None)
    if ending == "refused":
        record.add_note("refused", "It is worse.")
    if ending != "killed":
        record.end("failed" if ending == "failed" else "completed")
    return needed


@pytest.mark.parametrize(
    ("runs", "kept"),
    [
        (["full", "full", "partial", "partial"], [1, 3]),
        (["full", "full failed", "full killed"], [0, 2]),
        (["full", "full refused"], [0, 1]),
        (["full killed", "partial", "partial failed"], [0, 1, 2]),
        (["partial", "full failed", "full refused", "full"], [3]),
    ],
)
def test_a_run_that_did_less_hides_no_earlier_one_from_gc(cli, workspace, runs, kept):
    needed = [recorded(workspace, number, kind) for number, kind in enumerate(runs)]
    cli("gc", "--delete", "--workspace", workspace.root)
    assert [number for number, own in enumerate(needed) if own.exists()] == kept


@pytest.mark.parametrize("name", ["0000.json", "0001.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_text("")])
def test_gc_does_not_guess_what_a_damaged_record_needs(cli, workspace, folder, name, damage):
    needed = recorded(workspace, 0, "full")
    damage(next(folder.glob(f"runs/*/{name}")))
    with pytest.raises(InputError, match="what it needs is unknown"):
        cli("gc", "--delete", "--workspace", folder)
    assert needed.exists()


@pytest.fixture
def reported(tmp_path, monkeypatch):
    """A workspace whose report has one figure."""
    monkeypatch.setattr("storage.report.page._vega", lambda workspace: "")
    epochs = [{"epoch": epoch, "split": "train", "loss": 1.0, "cosine": 0.5} for epoch in (1, 2)]
    made_up_run(tmp_path / "w", [sample(0)], [("funnel_curves", {"layer": 1}, epochs)], None)
    return tmp_path / "w"


@pytest.mark.parametrize("is_link", [False, True])
def test_the_report_replaces_our_page_but_not_the_users(cli, reported, is_link):
    for _ in range(2):
        assert cli("report", "--workspace", reported).strip() == str(reported / "report.html")
    (reported / "report.html").rename(reported / "saved.html")
    (reported / "report.html").symlink_to("saved.html") if is_link else put(reported, ["report.html"])
    before = (reported / "report.html").read_text()
    written = Path(cli("report", "--workspace", reported).strip())
    assert (written.name, "Funnel training" in written.read_text()) == ("funnel-router-report.html", True)
    assert ((reported / "report.html").read_text(), (reported / "report.html").is_symlink()) == (
        before,
        is_link,
    )


def test_svg_files_are_replaced_only_as_we_wrote_them(cli, reported, tmp_path):
    command, figure = ["report", "--workspace", reported, "--svg", tmp_path], tmp_path / "funnel-training.svg"
    cli(*command)
    cli(*command)
    for content in (figure.read_text().replace("epoch", "pass"), "<svg/>"):
        figure.write_text(content)
        with pytest.raises(InputError, match=r"would replace files .*: funnel-training\.svg"):
            cli(*command)
        assert figure.read_text() == content


@pytest.mark.parametrize("content", ["notes", "[1]", json.dumps({"question": "Why?", "answer": "Because."})])
def test_evaluate_does_not_write_its_rows_over_another_file(cli, tmp_path, content):
    (data := tmp_path / "faq.csv").write_text("question,answer\nWhy?,Because.\n")
    (out := tmp_path / "train.jsonl").write_text(content)
    with pytest.raises(InputError, match="a file that `evaluate` did not write"):
        cli("evaluate", tmp_path / "bundle", data, "--rows", out)
    assert out.read_text() == content
