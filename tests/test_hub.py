"""Bundles by their id, from a mock of the Hugging Face Hub on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest
from huggingface_hub import constants
from reloads import QUESTIONS, Operator, alone, put, two_bundles
from serving import served

from router_core import InputError, Router
from router_core.bundle.folder import Bundle
from router_core.bundle.hub import locate_source
from router_core.vllm.adapters import adapter_copies


class Hub(ThreadingHTTPServer):
    """It has one repository, acme/support."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.revisions, self.seen = {}, {}, []

    def upload(self, folder, *revisions):
        paths = filter(Path.is_file, Path(folder).rglob("*"))
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commit = digest(str(len(self.commits)).encode())
        self.commits[commit] = files | {".gitattributes": b"*.safetensors filter=lfs\n"}
        self.revisions |= dict.fromkeys([commit, "main", *revisions], commit)


def digest(data):
    return hashlib.sha1(data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        hub.seen.append(path)
        asked = re.fullmatch(r"(?:/api/models)?/acme/support(?:/(\w+)/([^/]+)/?(.*))?", path)
        if not asked:
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        if not (commit := hub.revisions.get(asked[2] or "main")):
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if asked[1] == "resolve":
            return self.reply(
                200, files[asked[3]], {"X-Repo-Commit": commit, "ETag": digest(files[asked[3]])}
            )
        tree = [
            {"type": "file", "path": n, "size": len(data), "oid": digest(data)} for n, data in files.items()
        ]
        info = {"id": "acme/support", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self.reply(200, json.dumps(tree if asked[1] == "tree" else info).encode(), {})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def bundles(tiny, tmp_path_factory):
    return two_bundles(tiny("llama"), tmp_path_factory.mktemp("bundles"))


@pytest.fixture
def hub(bundles, tmp_path, monkeypatch):
    """This process and its children know no other Hub, and have an empty cache."""
    monkeypatch.chdir(tmp_path)
    with Hub() as server:
        url, cache = f"http://127.0.0.1:{server.server_port}", str(tmp_path / "cache")
        variables = {"HF_ENDPOINT": url, "HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": "0"}
        for name, value in (variables | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}).items():
            monkeypatch.setenv(name, value)
        settings = {"ENDPOINT": url, "HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": False}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in (settings | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(constants, name, value)
        server.upload(bundles[0], "v1")
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


def fingerprint(path):
    return Bundle.open(path).fingerprint


def test_an_id_gives_its_newest_or_its_named_revision_and_works_offline(hub, bundles, cli, monkeypatch):
    assert Router.load("acme/support").generate(QUESTIONS) == Router.load(bundles[0]).generate(QUESTIONS)
    hub.upload(bundles[1])
    assert cli("route", "acme/support", "Hello") == cli("route", bundles[1], "Hello")
    assert fingerprint("acme/support@v1") == fingerprint("hf://acme/support@v1") == fingerprint(bundles[0])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.seen.clear()
    assert fingerprint("acme/support") == fingerprint(bundles[1]) and hub.seen == []


def test_a_snapshot_of_links_can_be_edited_and_given_to_vllm(hub, bundles, cli):
    bundle = Bundle.open("acme/support")
    assert (bundle.folder / "experts/c0/adapter_model.safetensors").is_symlink()
    assert (bundle.folder / "README.md").read_bytes() == (bundles[0] / "README.md").read_bytes()
    with adapter_copies() as adapters:
        copies = adapters.write(bundle)
        assert copies == adapters.write(Bundle.open(bundles[0]))
        assert not any(path.is_symlink() for path in copies["c0"].iterdir())
    cli("edit", "acme/support", "--out", "mine", "--rename", "c0=rain")
    assert Bundle.open("mine").names["c0"] == "rain"
    assert not any(path.is_symlink() for path in Path("mine").rglob("*"))


def test_a_local_path_wins_and_never_reaches_the_hub(hub, bundles):
    with pytest.raises(InputError, match="no bundle at"):
        Bundle.open(Path("acme/support"))
    with pytest.raises(InputError, match="no bundle at"):
        Bundle.open(locate_source("acme/support", out="acme/support"))
    put(bundles[1], Path("acme/support"))
    assert fingerprint("acme/support") == fingerprint(bundles[1])
    with pytest.raises(InputError, match=r"no bundle at.* local path.* Hub, write hf://acme/suport"):
        Router.load("acme/suport")
    for path in ("bundel", "./other/bundel", "/other/bundel", "other/more/bundel", "../bundel"):
        with pytest.raises(InputError, match=r"it has no bundle\.json\.$"):
            Bundle.open(path)
    assert hub.seen == []
    assert fingerprint("hf://acme/support") == fingerprint(bundles[0])


def test_a_wrong_id_names_both_readings_and_downloads_no_base_model(hub, tiny):
    for name, cause in (("workspace/bundel", "RepositoryNotFound"), ("acme/support@v9", "RevisionNotFound")):
        with pytest.raises(InputError, match=f"not a local folder, and .* Hugging Face Hub failed .{cause}"):
            Router.load(name)
    hub.upload(tiny("llama"))
    with pytest.raises(InputError, match="on the Hugging Face Hub is not a bundle"):
        Router.load("acme/support")
    assert [path for path in hub.seen if path.endswith(".safetensors")] == []


def test_sighup_fetches_the_newest_revision(hub, bundles):
    with served("acme/support") as client:
        server = Operator(client)
        assert server.ask(0) == alone(bundles[0])[0]
        hub.upload(bundles[1])
        Path("acme").mkdir()  # it stays an id
        assert "Reloaded" in server.reload()
        assert server.ask(0) == alone(bundles[1])[0]
