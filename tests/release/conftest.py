"""Each release's files, unpacked in the working folder: all their paths are relative."""

import pytest
from released import RELEASES, Release
from stub import Raw, endpoint


@pytest.fixture(params=[release.version for release in RELEASES])
def version(request):
    return request.param


@pytest.fixture
def release(version):
    return Release(version)


@pytest.fixture
def unpacked(release, tmp_path, monkeypatch):
    release.unpack(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def unasked_url():
    """An endpoint that fails the test if it is asked anything."""
    with endpoint(lambda _: Raw(400)) as (url, seen):
        yield url
    assert [request.body for request in seen] == []
