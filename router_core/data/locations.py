"""Find the data files at a path: a file, a folder, a glob pattern, a zip archive or a Hub data set."""

import io
import logging
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from glob import has_magic
from itertools import takewhile
from lzma import LZMAError
from pathlib import Path, PurePosixPath
from typing import IO
from zipfile import BadZipFile

import fsspec

from router_core.errors import InputError, Unavailable, unreachable

logger = logging.getLogger(__name__)

_UNSUPPORTED_SUFFIXES = (".xls", ".xlsm", ".ods", ".gz", ".bz2", ".zst", ".arrow")
# Hidden files, Excel's lock files, and the metadata files of a Hub data set.
_NOT_DATA = re.compile(r"(^|/)(\.|~\$|dataset_(infos?|dict)\.json$)")


@dataclass(frozen=True)
class DataFile:
    filesystem: fsspec.AbstractFileSystem
    location: str
    within: str
    """The file's path inside the folder or archive. Empty if the source is a single file."""

    @property
    def path(self) -> PurePosixPath:
        return PurePosixPath(self.location)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with read_errors(), self.filesystem.open(self.location) as file:
            yield file

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()


@contextmanager
def read_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unavailable(f"cannot be read ({error.strerror or 'not found'}).") from None
    except (BadZipFile, zlib.error, LZMAError, EOFError) as error:
        raise InputError(f"the archive is damaged ({error}).") from None


def find_files(path: str, suffixes: Sequence[str]) -> list[DataFile]:
    """List the files at a local path or fsspec URL. A path is a glob pattern only if it does not exist."""
    try:
        filesystem, root = fsspec.url_to_fs(path)
    except (ImportError, ValueError) as error:
        raise InputError(f"cannot be read: {unreachable(error)}") from None
    if has_magic(root) and not filesystem.exists(root):
        found, root = filter(filesystem.isfile, filesystem.glob(root)), str(_before_pattern(root))
    elif filesystem.isdir(root):
        found = filesystem.find(root)
    elif root.lower().endswith(".zip"):
        filesystem, root = _archive(DataFile(filesystem, root, "")), ""
        found = filesystem.find(root)
    else:
        return [DataFile(filesystem, root, "")]
    files = [
        DataFile(filesystem, location, location.removeprefix(root).lstrip("/")) for location in sorted(found)
    ]
    wanted = [
        file for file in files if file.path.suffix.lower() in suffixes and not _NOT_DATA.search(file.within)
    ]
    if others := [
        f.within
        for f in files
        if f.path.suffix.lower() in _UNSUPPORTED_SUFFIXES and not _NOT_DATA.search(f.within)
    ]:
        logger.warning(
            "%s: skipping %d files of an unsupported type, such as %s", path, len(others), others[0]
        )
    if not wanted:
        raise Unavailable(f"found no file that ends in one of {', '.join(suffixes)}.")
    return wanted


def name_of(path: str) -> str:
    """A source's default name: the file's stem or, for a glob pattern, the last folder before it."""
    whole = re.search(r"[*?]", path) is None
    return (PurePosixPath(path) if whole else _before_pattern(path)).stem.replace(":", "-") or "data"


def _before_pattern(path: str) -> PurePosixPath:
    return PurePosixPath(*takewhile(lambda part: not has_magic(part), PurePosixPath(path).parts))


def on_hub(path: str, folder: Path = Path()) -> tuple[str, str] | None:
    """Return the Hub data set and file pattern that `path` refers to, or None if it is not a Hub path.

    Accepts `hf://datasets/OWNER/NAME/PATTERN`, and `OWNER/NAME` if there is no local folder OWNER.
    """
    if url := re.fullmatch(r"hf://datasets/([^/]+/[^/]+)/?(.*)", path):
        return url[1], url[2] or "*"
    bare = re.fullmatch(
        r"(\w[\w.-]*)/[\w.-]+(?<!\.csv|\.tsv|\.zip)(?<!json|xlsx)(?<!jsonl)(?<!parquet)", path
    )
    return (path, "*") if bare and not (folder / bare[1]).exists() else None


def _archive(file: DataFile) -> fsspec.AbstractFileSystem:
    try:
        return fsspec.filesystem("zip", fo=io.BytesIO(file.read()), skip_instance_cache=True)
    except BadZipFile:
        raise InputError("not a zip archive.") from None


def download(repository: str, pattern: str, revision: str | None, suffixes: Sequence[str]) -> list[DataFile]:
    """Download the files of a Hub data set that match `pattern`. Once they are cached, this works offline."""
    from huggingface_hub import snapshot_download

    remedy = "or download the files yourself and set `path` to them."
    patterns = [f"*{suffix}" for suffix in suffixes] if pattern == "*" else [pattern, f"{pattern}/*"]
    try:
        folder = snapshot_download(
            repository, repo_type="dataset", revision=revision, allow_patterns=patterns
        )
    except (OSError, ValueError) as error:
        raise Unavailable(
            "it is not a local path, and the download from the Hugging Face Hub failed "
            f"({type(error).__name__}). Check the name, the network and HF_TOKEN, {remedy}"
        ) from None
    # The cache may contain more files than were requested, and its files are symlinks.
    names = sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file())
    files = [
        replace(file, within=f"{name}/{file.within}".rstrip("/"))
        for name in names
        if name.lower().endswith((*suffixes, ".zip")) and not _NOT_DATA.search(name)
        if any(fnmatch(name, wanted) for wanted in patterns)
        for file in find_files(f"{folder}/{name}", suffixes)
    ]
    if not files:
        raise Unavailable(f"the data set has no file {pattern}. Set another `revision`, {remedy}")
    return files
