"""Find a pooler, scorer or clustering method: a built-in one by its name, or a user's by its reference.

A reference is `module:function` or `FILE.py:function`. The tables of built-in methods hold references too,
so a config can be checked without importing torch or scikit-learn.
"""

import hashlib
import importlib
import runpy
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from router_core.errors import InputError, suggest

REFERENCE_PATTERN = r"^.+:[A-Za-z_]\w*$"
_imported: dict[str, str] = {}  # the hash of each user's module when it was last imported


@dataclass(frozen=True)
class Extension:
    """One pooler, scorer or clustering method. It holds no code, so it can be sent to a worker."""

    kind: str
    name: str
    """Its name in logs, in SQL and in the report."""
    reference: str
    digest: str | None = None
    """The hash of the file that the user named. None for a built-in method."""

    @property
    def identity(self) -> str:
        """What a cache key holds. Moving the code does not change it, but editing a user's file does."""
        return f"{self.name}@{self.digest}" if self.digest else self.name

    def load(self) -> Any:
        """The function or class."""
        return _load(self)

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        """Turn an exception in a user's code into one message with its file and line, and no retry."""
        try:
            yield
        except Exception as error:
            if self.digest is None or isinstance(error, InputError):
                raise
            raise InputError(f"The {self.kind} {self.name} raised {_describe(error, self)}") from error


def find_extension(kind: str, choice: str, built_in: Mapping[str, str]) -> Extension:
    """`choice` is a name in `built_in`, or a reference. A user's code is imported, so faults show now."""
    if choice in built_in:
        return Extension(kind, choice, built_in[choice])
    place, _, name = choice.rpartition(":")
    if not (place and name):
        raise InputError(
            f"There is no {kind} {choice!r}. {suggest(choice, built_in)} "
            "Your own must look like my_file.py:function or module:function."
        )
    extension = Extension(kind, name, choice, _source_digest(kind, choice))
    extension.load()
    return extension


def short_name(choice: str) -> str:
    """A built-in name as it is, or the function's name in a reference."""
    return choice.rpartition(":")[2]


@cache
def _load(extension: Extension) -> Any:
    kind, reference = extension.kind, extension.reference
    place, _, name = reference.rpartition(":")
    if extension.digest is None:
        return getattr(importlib.import_module(place), name)
    if _source_digest(kind, reference) != extension.digest:
        raise InputError(f"The {kind} {reference} was edited during the run. Run it again.")
    with _loading(kind, reference):
        names = runpy.run_path(place) if place.endswith(".py") else vars(importlib.import_module(place))
    if not callable(names.get(name)):
        raise InputError(f"{place} has no function {name!r}.")
    return names[name]


def _source_digest(kind: str, reference: str) -> str:
    """The hash of the code that `_load` will run."""
    place = reference.rpartition(":")[0]
    with _loading(kind, reference):
        if place.endswith(".py"):
            return _file_digest(place)
        module = importlib.import_module(place)
        if (file := getattr(module, "__file__", None)) is None:
            raise ImportError("it must be defined in a file, so that the cache can notice edits")
        digest = _file_digest(file)
        # Python keeps the old code of an edited module, as in a notebook. A script cannot be reloaded.
        if _imported.setdefault(place, digest) != digest and place != "__main__":
            importlib.reload(module)
            _imported[place] = digest
        return _imported[place]


def _file_digest(file: str) -> str:
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()[:16]


@contextmanager
def _loading(kind: str, reference: str) -> Iterator[None]:
    """Make the user's folder importable. It goes last on the path, so it cannot hide a package."""
    place = reference.rpartition(":")[0]
    folder = str(Path(place).absolute().parent if place.endswith(".py") else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        yield
    except Exception as error:  # importing runs the user's code, which can raise anything
        raise InputError(f"Cannot load the {kind} {reference}: {type(error).__name__}: {error}") from error


def _describe(error: Exception, extension: Extension) -> str:
    """The error, and the deepest line of the user's own file that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    place = extension.reference.rpartition(":")[0]
    file = place if place.endswith(".py") else getattr(sys.modules.get(place), "__file__", None)
    lines = [f" ({frame.filename}, line {frame.lineno})" for frame in frames if frame.filename == file]
    return f"{type(error).__name__}: {error}{lines[-1] if lines else ''}"
