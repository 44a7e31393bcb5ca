"""Replace a bundle's folder so that a kill at any point leaves the old bundle or the new one, whole.

Beside the folder NAME there are `.NAME.lock` and `.NAME.previous`, the bundle that was last replaced.
During a swap there are two more folders, under names that no user would choose.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from filelock import FileLock

from router_core.bundle.manifest import MANIFEST, read_manifest
from router_core.errors import InputError

_NEW, _REPLACED = "funnel-router-new", "funnel-router-replaced"


def previous_folder(folder: Path) -> Path:
    return _beside(folder, "previous")


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Lock `folder`, and yield an empty one. If the block succeeds, it takes the place and the modes."""
    folder, new = folder.resolve(), _beside(folder, _NEW)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(_beside(folder, "lock")):
        _settle(folder)
        try:
            new.mkdir(0o700 if folder.exists() else 0o777)  # the old one may be private
            yield new
            if folder.exists():
                _copy_modes(folder, new)
                folder.rename(_beside(folder, _REPLACED))
            new.rename(folder)
        finally:
            _settle(folder)


@contextmanager
def held_still(folder: Path) -> Iterator[None]:
    """No command swaps the folder during the block. One that never held a bundle gets no lock beside it."""
    lock = _beside(folder, "lock")
    with FileLock(lock) if lock.exists() or (folder / MANIFEST).exists() else nullcontext():
        yield


def recover(folder: Path) -> None:
    """Finish or undo a swap that was killed. If one is under way, wait for it."""
    with suppress(OSError):  # a reader may have no right to write there
        if _beside(folder, _REPLACED).exists():
            with FileLock(_beside(folder, "lock")):
                _settle(folder.resolve())


def _settle(folder: Path) -> None:
    """Only the folder `_NEW` is ever deleted, so a kill in here leaves no half bundle under another name."""
    scrap, replaced, previous = (_beside(folder, part) for part in (_NEW, _REPLACED, "previous"))
    if replaced.exists() and not any(folder.glob("*")):  # a script may have made an empty folder again
        replaced.rename(folder)
    _delete(scrap)
    if replaced.exists():
        if _is_worth_keeping(replaced, folder):
            if previous.exists():
                previous.rename(scrap)
            replaced.rename(previous)
        else:
            replaced.rename(scrap)
        _delete(scrap)


def _is_worth_keeping(replaced: Path, folder: Path) -> bool:
    """A run that changes nothing must not push out the bundle from before the last change."""
    if not (replaced / MANIFEST).exists():
        return False
    try:
        return read_manifest(replaced) != read_manifest(folder)
    except InputError:
        return True


def _copy_modes(old: Path, new: Path) -> None:
    """A file or folder that the old bundle lacks gets the mode of its manifest or of its own folder."""
    for path in [*new.rglob("*"), new]:
        for model in (old / path.relative_to(new), old if path.is_dir() else old / MANIFEST):
            if model.exists():
                shutil.copymode(model, path)
                break


def _delete(folder: Path) -> None:
    if folder.exists():
        for path in [folder, *folder.rglob("*")]:
            if path.is_dir() and not path.is_symlink():
                path.chmod(0o700)  # it may have been made read-only
        shutil.rmtree(folder)


def _beside(folder: Path, part: str) -> Path:
    place = folder.resolve()
    return place.parent / f".{place.name}.{part}"
