"""Errors while writing the file or folder that the user named with --out."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from router_core.errors import InputError


@contextmanager
def writing_to(out: Path) -> Iterator[None]:
    """Turn a full disk, a missing permission and the like into one message."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write {str(out)!r}: {error.strerror or error}. Fix that or choose another --out, and "
            "run the command again. Finished work is kept in the workspace."
        ) from None
