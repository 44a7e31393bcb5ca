"""A release's files are never made again: new ones would only show that the code agrees with itself."""

import hashlib

from released import HERE, RELEASES

FROZEN = {
    "b3899e9/bundles.json": "209310af24e0215bee2d4a45d2d8f7eb87d3e7c5fc0d991e610797f5113c8d8a",
    "b3899e9/files.tar.xz": "37b09fa9e1c7c5a30a2f6ea6990c385573e9808f159c5d61af68ecfd23ddfc6d",
    "b3899e9/runs.json": "db777ec249e6bd416a4dd17a6b8387eea4acfae43c8568f97ee53afab8cbde4d",
    "b3899e9/views.json": "5e74d0b1de71036306bf3411e952b692d0b1ad056fdbb3e7835abad0b4f06357",
    "c21e83a/bundles.json": "337ce0ee0f507e93b5417ec4a075f4c1974fc2955e6990978d3e59fd0f4bddea",
    "c21e83a/files.tar.xz": "226b3a0d0e17b55214e866dabba4ec50125e16728d5cac07a3738c4d40d245fd",
    "c21e83a/requests.json": "6d119db73d09239408cd58512b845cd719ae36c23564213572d7a86486c50355",
    "c21e83a/runs.json": "45c0b532dd23f805fe56a3c4ba78b70fd1268b7438847a31d725a06a88194c65",
    "c21e83a/views.json": "2fc0862e0d8df6cd11ebead67b33a4b651c0963f9d78236d5b163de75a7ebc41",
}


def test_the_frozen_files_are_unchanged():
    found = {
        path.relative_to(HERE).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for commit in RELEASES
        for path in (HERE / commit).glob("[!.]*")
    }
    assert found == FROZEN
