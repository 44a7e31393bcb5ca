"""Each release's files, unpacked in the working folder: the paths that they read are relative."""

import shutil

import pytest
from released import RELEASES, Release
from stub import Raw, endpoint


@pytest.fixture(params=RELEASES)
def commit(request):
    return request.param


@pytest.fixture
def release(commit, once, tmp_path, monkeypatch):
    release = Release(commit)
    shutil.copytree(once(commit, release.unpack), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return release


@pytest.fixture
def unasked_url():
    """An endpoint that fails the test if it is asked anything."""
    with endpoint(lambda _: Raw(400)) as (url, seen):
        yield url
    assert [request.body for request in seen] == []
