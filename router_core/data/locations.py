"""The data files behind a path: one file, a folder, a zip archive, or a data set on the Hugging Face Hub."""

import io
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from zipfile import BadZipFile

import fsspec

from router_core.errors import InputError, Unavailable


@dataclass(frozen=True)
class DataFile:
    filesystem: fsspec.AbstractFileSystem
    location: str
    within: str
    """Its name inside the folder or archive; empty for a file on its own."""

    @property
    def path(self) -> PurePosixPath:
        return PurePosixPath(self.location)

    def read(self) -> bytes:
        try:
            return self.filesystem.cat_file(self.location)
        except OSError as error:
            raise Unavailable(f"cannot be read ({error.strerror or 'not found'}).") from None
        except (BadZipFile, zlib.error) as error:
            raise InputError(f"the archive is damaged ({error}).") from None


def find_files(path: str, suffixes: Sequence[str]) -> list[DataFile]:
    """The file at a local path or fsspec URL, or a folder's files of these kinds. No name is a pattern."""
    try:
        filesystem, root = fsspec.url_to_fs(path)
    except (ImportError, ValueError) as error:
        raise InputError(f"cannot be read ({error}).") from None
    if root.lower().endswith(".zip") and not filesystem.isdir(root):
        filesystem, root = _archive(DataFile(filesystem, root, "")), ""
    elif not filesystem.isdir(root):
        return [DataFile(filesystem, root, "")]
    files = [
        DataFile(filesystem, location, location.removeprefix(root).lstrip("/"))
        for location in sorted(filesystem.find(root))
    ]
    wanted = [f for f in files if f.path.suffix.lower() in suffixes and not fnmatch(f"/{f.within}", "*/.*")]
    if not wanted:
        raise InputError(f"it holds no {', '.join(suffixes)} file.")
    return wanted


def _archive(file: DataFile) -> fsspec.AbstractFileSystem:
    try:
        return fsspec.filesystem("zip", fo=io.BytesIO(file.read()), skip_instance_cache=True)
    except BadZipFile:
        raise InputError("not a zip archive.") from None


def download(repository: str, pattern: str, revision: str | None) -> list[str]:
    """The local paths of what `pattern` matches in a Hub data set. Once fetched, this works offline."""
    from huggingface_hub import snapshot_download

    remedy = "or download its files yourself and name them with `path`."
    try:
        folder = snapshot_download(repository, repo_type="dataset", revision=revision, allow_patterns=pattern)
    except (OSError, ValueError) as error:
        raise Unavailable(
            f"the Hugging Face Hub did not serve it ({type(error).__name__}). Check the network, {remedy}"
        ) from None
    found = [str(path) for path in sorted(Path(folder).rglob(pattern)) if path.is_file()]
    if not found:
        raise Unavailable(f"it has no file {pattern}. Name another `revision`, {remedy}")
    return found
