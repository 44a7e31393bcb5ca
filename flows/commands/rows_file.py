"""The file that `evaluate --rows` writes."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from flows.commands.output import json_text
from router_core.errors import InputError

logger = logging.getLogger(__name__)


def check_rows_file(out: str, inputs: Iterable[str]) -> None:
    """Fail now if `write_rows` would fail later, or would write into one of these files or folders."""
    if not out or "://" in out:
        raise InputError(f"--rows takes the path of a local file, not {out!r}.")
    with _draft_for(out, inputs):
        pass


def write_rows(out: str, records: Iterable[dict[str, Any]]) -> None:
    """An earlier file is replaced only by a complete one."""
    with _draft_for(out, ()) as draft:
        # Half of a surrogate pair has no UTF-8 form, and its backslash form is a JSON escape.
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.writelines(f"{json_text(record)}\n" for record in records)
        draft.replace(Path(out).resolve())
    logger.info("Wrote the rows to %s", out)


@contextmanager
def _draft_for(out: str, inputs: Iterable[str]) -> Iterator[Path]:
    try:
        path = Path(out).resolve()
        if path.exists() and not path.is_file():
            raise InputError(f"--rows {out} is not a regular file. Name one, such as rows.jsonl.")
        places = [place for place in (path, *path.parents) if place.exists()]
        for given in (Path(name).expanduser() for name in inputs):
            if given.exists() and any(map(given.samefile, places)):
                raise InputError(f"--rows {out} would change the input {given}. Choose another place.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".rows-", dir=path.parent) as folder:
            yield Path(folder) / path.name
    except OSError as error:
        raise InputError(f"Cannot write --rows {out}: {error.strerror or error}.") from None
