"""User-facing errors, and the message parts that many of them share."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec


class InputError(ValueError):
    """A config, file, model or workspace that cannot be used. The message names the cause and the remedy."""


class Unavailable(InputError):
    """A file or model that is missing or unreachable. It may be available later."""


class TasksFailed(RuntimeError):
    """Tasks that still failed after their retries. The message names them."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A hint for an unknown `word`: the closest known name, or else the list of all of them."""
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
    """Explain why a file system could not be opened."""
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
    """The engine failed or is unreachable."""


class EngineRefusal(EngineError):
    """The engine does not accept this request, as when an upstream vLLM lacks a feature of its schema."""
