"""Errors while writing the file or folder that the user named with --out."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from router_core.errors import InputError


@contextmanager
def writing_to(out: Path, kept: str | None = "the workspace") -> Iterator[None]:
    """Turn a full disk, a missing permission and the like into one message. Work so far is `kept` there."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write {str(out)!r}: {error.strerror or error}. Fix that or choose another --out, and "
            f"run the command again.{f' Finished work is kept in {kept}.' if kept else ''}"
        ) from None
