"""Replace a folder so that an interruption at any point leaves the old content or the new."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp

PREVIOUS = "old"


def staging_prefix(folder: Path) -> str:
    return f".{folder.resolve().name}.staging-"


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yield an empty folder. If the block succeeds, that folder takes the place of `folder`.

    The swap takes two renames. If the process is killed between them, the old content is in the staging
    folder, and `read_manifest` says where.
    """
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Not a TemporaryDirectory: its cleanup would also run after an interrupted restore, and delete both.
    staging = Path(mkdtemp(dir=folder.parent, prefix=staging_prefix(folder)))
    new, previous = staging / "new", staging / PREVIOUS
    try:
        new.mkdir()
        yield new
        if folder.exists():
            folder.rename(previous)
        new.rename(folder)
    finally:
        if previous.exists() and not folder.exists():
            previous.rename(folder)
        shutil.rmtree(staging, ignore_errors=True)
