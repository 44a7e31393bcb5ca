"""A release's files are never made again: new ones would only show that the code agrees with itself."""

import hashlib

from released import HERE

FROZEN = {
    "0.1.0/bundles.json": "209310af24e0215bee2d4a45d2d8f7eb87d3e7c5fc0d991e610797f5113c8d8a",
    "0.1.0/files.tar.xz": "37b09fa9e1c7c5a30a2f6ea6990c385573e9808f159c5d61af68ecfd23ddfc6d",
    "0.1.0/runs.json": "db777ec249e6bd416a4dd17a6b8387eea4acfae43c8568f97ee53afab8cbde4d",
    "0.1.0/surface.json": "4f12e7079d522ae1e66eb579c6d5642cbdd4817bd3ef0a772f78b3db9eea23d9",
    "0.1.0/views.json": "5e74d0b1de71036306bf3411e952b692d0b1ad056fdbb3e7835abad0b4f06357",
}


def test_the_frozen_files_are_unchanged():
    found = {
        path.relative_to(HERE).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in HERE.glob("[0-9]*/[!.]*")
    }
    assert found == FROZEN
