"""Refuse small files that would unpack to gigabytes, before they are read."""

import bz2
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import partial
from zipfile import ZIP_BZIP2, ZIP_LZMA, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from fsspec.archive import AbstractArchiveFileSystem
from fsspec.implementations.zip import ZipFileSystem

from router_core.data.locations import DataFile, read_errors
from router_core.errors import InputError, error_context

MAX_UNPACKED_MB = 1000
_MAX_RATIO = 100  # large files may unpack to this many times their size
_ITEM_BYTES = 100  # the least memory that a line, a cell or an XML element takes, however short it is


class Allowance:
    """How much more one source's files may unpack to."""

    def __init__(self, limit_mb: int, stored_bytes: int) -> None:
        self._limit = self._left = max(limit_mb * 10**6, _MAX_RATIO * stored_bytes)

    def spend(self, size: int = 0, items: int = 0) -> None:
        self._left -= size + _ITEM_BYTES * items
        if self._left < 0:
            raise InputError(
                f"it unpacks to more than the limit of {self._limit // 10**6:,} MB. "
                "If you trust it, raise the setting `max_unpacked_mb`."
            )


def check_archives(files: Sequence[DataFile], limit_mb: int) -> Allowance:
    """Measure those of the files that are in archives. Returns what they leave of the limit."""
    archives: dict[ZipFileSystem, list[ZipInfo]] = {}
    stored = packed = 0
    with read_errors():
        for file in files:
            if isinstance(file.filesystem, ZipFileSystem):
                archives.setdefault(file.filesystem, []).append(file.filesystem.zip.getinfo(file.location))
            elif isinstance(file.filesystem, AbstractArchiveFileSystem):  # such as tar://
                packed += file.filesystem.size(file.location)
            else:
                stored += file.filesystem.size(file.location) or 0
        allowance = Allowance(limit_mb, stored + sum(archive.fo.seek(0, 2) for archive in archives))
        allowance.spend(packed)
        for archive, parts in archives.items():
            measure_parts(archive.zip, parts, _lines, allowance)
    return allowance


def measure_parts(
    archive: ZipFile, parts: Sequence[ZipInfo], items: Callable[[str, bytes], int], allowance: Allowance
) -> None:
    """Spend the parts' sizes, and the `items` in each piece of their content."""
    allowance.spend(sum(part.file_size for part in parts))
    for part in parts:
        size = 0
        with error_context(part.filename), read_errors():
            for piece in _pieces(archive, part):
                if (size := size + len(piece)) > part.file_size:
                    raise BadZipFile("the file is larger than it says")
                allowance.spend(items=items(part.filename, piece))


def _lines(name: str, piece: bytes) -> int:
    """The rows of a JSON array need no line breaks."""
    return max(map(piece.count, [b"\n", b"\r", *([b","] if name.lower().endswith(".json") else [])]))


def _pieces(archive: ZipFile, part: ZipInfo) -> Iterator[bytes]:
    """A part's content, even beyond its stated size. zipfile unpacks all that it reads at once."""
    part, is_bzip2 = copy(part), part.compress_type == ZIP_BZIP2
    part.file_size += 1
    if is_bzip2:  # 4 KB, the least that zipfile reads, may hold gigabytes. So take the bytes as they are
        part.compress_type, part.file_size = ZIP_STORED, part.compress_size
        del part.CRC
    step = 2**12 if part.compress_type == ZIP_LZMA else 2**20
    try:
        opened = archive.open(part)
    except RuntimeError:
        raise InputError("it needs a password, or has an unknown compression. Unpack it.") from None
    with opened, bz2.open(opened) if is_bzip2 else opened as content:
        yield from iter(partial(content.read, step), b"")
