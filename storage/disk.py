"""Explain a disk that is too small, before a stage starts or when it fills up."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from router_core.errors import InputError
from storage.workspace import Workspace

_REMEDY = "Free some space (see `funnel-router gc`) and run again; finished work is kept."
_SIGNS = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))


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
        if isinstance(error, InputError) or not any(sign in str(error) for sign in _SIGNS):
            raise
        disk = workspace.root if workspace.is_local else "the temporary folder"
        raise InputError(f"The disk of {disk} is full. {_REMEDY}") from None
