"""Compare column names as people write them."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

from router_core.errors import InputError


@lru_cache(maxsize=4096)
def plain_name(column: str) -> str:
    """Normalise a column name: ignore letter case, spaces and separators."""
    return re.sub(r"[\s_\-().:\u200b\ufeff]", "", unicodedata.normalize("NFKC", column)).casefold()


def named(names: Sequence[str], found: Sequence[str]) -> list[str]:
    columns = []
    for name in map(plain_name, names):
        matches = [column for column in found if plain_name(column) == name]
        if len(matches) > 1:
            raise InputError(f"the columns {matches} differ only in case or spaces. Keep one of them.")
        columns += matches
    return columns
