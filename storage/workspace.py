"""The workspace: a folder or fsspec URL that holds everything a study produces."""

import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import fsspec
from fsspec.implementations.local import LocalFileSystem

from router_core.bundle.manifest import MANIFEST as BUNDLE_MANIFEST
from router_core.errors import InputError, unreachable
from router_core.urls import check_location

FORMAT_VERSION = 1
SCRATCH_PREFIX = "funnel-router-draft-"
_MARKER = "workspace.json"
_REMEDY = "Free some space (see `funnel-router gc`) and run again; finished work is kept."
_FULL_DISK = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))


@dataclass(frozen=True)
class Workspace:
    fs: fsspec.AbstractFileSystem
    root: str

    @classmethod
    def at(cls, location: str) -> Self:
        """The workspace at `location`, or the place for a new one. A folder with other files is neither."""
        workspace = cls._located(location)
        if workspace.exists(_MARKER):
            return workspace
        try:
            others = list(islice(workspace._other_files(), 3))
        except OSError as error:
            raise InputError(f"Cannot open the workspace {location!r}: {unreachable(error)}") from None
        if others and not workspace.exists(_MARKER):  # another run may have just made it
            raise InputError(
                f"{location!r} is not a workspace, and holds other files, such as {', '.join(others)}. "
                f"Name a new or empty folder with --workspace, such as {location.rstrip('/')}/workspace."
            )
        return workspace

    @classmethod
    def _located(cls, location: str) -> Self:
        """A workspace from a newer release is rejected."""
        check_location(location)
        try:
            # Other processes write here too.
            filesystem, root = fsspec.url_to_fs(location, use_listings_cache=False)
            workspace = cls(filesystem, root.rstrip("/"))
            has_marker = workspace.exists(_MARKER)
        except Exception as error:  # each file system has its own exceptions, such as for missing credentials
            raise InputError(f"Cannot open the workspace {location!r}: {unreachable(error)}") from None
        if workspace.fs.isfile(workspace.root):
            raise InputError(f"The workspace {location!r} is a file. It must be a folder.")
        if has_marker:
            try:
                version = int(workspace.read_json(_MARKER)["format_version"])
            except (ValueError, KeyError, TypeError):
                raise InputError(
                    f"{workspace.path(_MARKER)} is damaged, or another program's: it has no valid "
                    "format_version."
                ) from None
            if version > FORMAT_VERSION:
                raise InputError(
                    f"The workspace {location!r} has format version {version}, but this release "
                    f"reads only up to {FORMAT_VERSION}. Upgrade funnel-router, or use another workspace."
                )
        return workspace

    @classmethod
    def create(cls, location: str) -> Self:
        """Open the workspace at `location`, making it if there is none."""
        workspace = cls.at(location)
        if not workspace.exists(_MARKER):
            try:
                workspace._write_marker()
            except OSError as error:
                raise InputError(f"Cannot write to the workspace {location!r}: {error}") from None
        return workspace

    @classmethod
    def open(cls, location: str) -> Self:
        """Open a workspace that must exist."""
        workspace = cls._located(location)
        if not workspace.exists(_MARKER):
            raise InputError(
                f"There is no workspace at {location!r}. Run a study first, or pass --workspace."
            )
        return workspace

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    def path(self, name: str) -> str:
        return f"{self.root}/{name}"

    def location(self, name: str) -> str:
        """The path or URL to show to a user."""
        return self.path(name) if self.is_local else self.fs.unstrip_protocol(self.path(name))

    def exists(self, name: str) -> bool:
        return self.fs.exists(self.path(name))

    def names_in(self, folder: str) -> list[str]:
        """The sorted names in a folder, without hidden ones. Empty if the folder does not exist."""
        try:
            paths = self.fs.ls(self.path(folder), detail=False)
        except FileNotFoundError:
            return []
        # A file lists itself, and so can a folder in an object store.
        inside = (path.rstrip("/") for path in paths if path.strip("/") != self.path(folder).strip("/"))
        return sorted(name for path in inside if not (name := path.rpartition("/")[2]).startswith("."))

    def is_linked(self, name: str) -> bool:
        """Whether a symbolic link leads to it. What lies behind one may belong to anybody."""
        real = os.path.realpath  # unlike `Path.resolve`, it accepts a loop
        return self.is_local and Path(real(self.path(name))) != Path(real(self.path("")), name)

    def read_json(self, name: str) -> Any:
        return json.loads(self.fs.cat_file(self.path(name)))

    def write_json(self, name: str, value: Any) -> None:
        self.write_bytes(name, (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode())

    def write_bytes(self, name: str, content: bytes) -> None:
        with self.scratch() as folder:
            (folder / "draft").write_bytes(content)
            self.install(folder / "draft", name)

    def install(self, file: Path, name: str) -> None:
        """Move a finished scratch file into place atomically: readers see either the old or the new file."""
        if self.is_local:
            self.fs.makedirs(self.path(name).rpartition("/")[0], exist_ok=True)
            file.replace(self.path(name))
        else:
            self.fs.put_file(str(file), self.path(name))

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A temporary local folder. It is inside a local workspace, so that `install` is just a rename."""
        parent = self.path("scratch") if self.is_local else None
        if parent:
            self.fs.makedirs(parent, exist_ok=True)
        with TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=parent) as folder:
            yield Path(folder)

    def _other_files(self) -> Iterator[str]:
        """Bundles may come before their workspace. A new volume has `lost+found`."""
        for name in self.names_in(""):
            if name != "lost+found" and not self.exists(f"{name}/{BUNDLE_MANIFEST}"):
                yield name

    def _write_marker(self) -> None:
        """It is the first visible file, so neither a kill nor a second run finds a half-made workspace."""
        if self.is_local:
            self.fs.makedirs(self.path(""), exist_ok=True)
        with TemporaryDirectory(prefix=".", dir=self.path("") if self.is_local else None) as folder:
            (draft := Path(folder) / _MARKER).write_text(json.dumps({"format_version": FORMAT_VERSION}))
            self.install(draft, _MARKER)


def require_space(workspace: Workspace, size: float) -> None:
    """Object stores report no free space, so the check is skipped for them."""
    if workspace.is_local and size > (free := shutil.disk_usage(workspace.root).free):
        raise InputError(
            f"The hidden states need {size / 1e9:.3g} GB more, but {workspace.root} has {free / 1e9:.3g} GB "
            f"free. {_REMEDY}"
        )


@contextmanager
def explain_full_disk(workspace: Workspace) -> Iterator[None]:
    """Parquet, safetensors and DuckDB raise different errors, but all quote the system's message."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or not any(sign in str(error) for sign in _FULL_DISK):
            raise
        disk = workspace.root if workspace.is_local else "the temporary folder"
        raise InputError(f"The disk of {disk} is full. {_REMEDY}") from None
