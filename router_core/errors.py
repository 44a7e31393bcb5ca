"""The one error that users are meant to see."""

import difflib
from collections.abc import Iterable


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
