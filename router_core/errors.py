"""The errors that users are meant to see, and the sentences that many of them share."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec


class InputError(ValueError):
    """A config, file, model or workspace that cannot be used. The message names the cause and the remedy."""


class Unavailable(InputError):
    """A file or model that is not there, or not within reach. It may well be later."""


class TasksFailed(RuntimeError):
    """Tasks that still failed after their retries. The message names them."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The sentence that follows the rejection of `word`: its likely spelling, or all that is allowed."""
    names = list(known)
    close = difflib.get_close_matches(word, names, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(names)}."


def install(extra: str) -> str:
    return f"Install it with: pip install 'funnel-router[{extra}]'"


def require(extra: str, purpose: str, *modules: str) -> None:
    for module in modules:
        if not find_spec(module):
            raise InputError(f"{purpose} needs {module}. {install(extra)}")


def unreachable(error: Exception) -> str:
    """Why a file system did not open."""
    return (
        f"S3 needs s3fs. {install('s3')}"
        if isinstance(error, ImportError) and "s3fs" in str(error)
        else str(error)
    )


@contextmanager
def error_context(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(f"{place}: {error}" if place else str(error)) from None


class EngineError(RuntimeError):
    """The engine failed or is out of reach; the request was not at fault."""
