"""Write the model card, and keep what a user has written into an earlier one.

A comment has hashes of the front matter and of the generated section. Each is renewed while it matches.
"""

import logging
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from router_core.data.units import short_hash

logger = logging.getLogger(__name__)

# Neither is hashed in the manifest, so changing them never damages a bundle.
CARD, GIT_ATTRIBUTES = UNCHECKED_FILES = ("README.md", ".gitattributes")

_START = "<!-- funnel-router renews this section ({} {}). Write your own text above or below it. -->\n"
_END = "<!-- End of the section that funnel-router renews. -->\n"
_SECTION = re.compile(
    r"(\w+)".join(map(re.escape, _START.split("{}"))) + rf"(.*?){re.escape(_END.strip())}\n?", re.DOTALL
)
_FRONT = re.compile(r"\A---\n(.*?\n)---\n", re.DOTALL)


def write_card(draft: Path, front: str, body: str, earlier: Sequence[Path]) -> None:
    """`earlier` has the folder that is replaced, then any that the bundle is derived from."""
    cards = {_read(folder / CARD): folder / CARD for folder in earlier if (folder / CARD).is_file()}
    edited = [text for text in cards if text.strip() and not _is_generated(text)]
    text = _renewed(edited[0], front, body, cards[edited[0]]) if edited else _card(front, f"\n{body}\n")
    for other in edited[1:]:
        logger.warning("%s is edited too. Its text stays there, and is not copied.", cards[other])
    (draft / CARD).write_text(text, encoding="utf-8", errors="surrogateescape", newline="\n")
    for folder in reversed(earlier):
        if (folder / GIT_ATTRIBUTES).is_file():
            shutil.copyfile(folder / GIT_ATTRIBUTES, draft / GIT_ATTRIBUTES)


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="surrogateescape")


def _section(front_hash: str, body: str) -> str:
    return _START.format(front_hash, short_hash(body)) + body + _END


def _card(front: str, body: str) -> str:
    return f"---\n{front}---\n\n{_section(short_hash(front), body)}"


def _is_generated(text: str) -> bool:
    front, section = _FRONT.match(text), _SECTION.search(text)
    return bool(front and section and text == _card(front[1], section[3]))


def _renewed(text: str, front: str, body: str, path: Path) -> str:
    section = _SECTION.search(text)
    if not section or section[2] != short_hash(section[3]):
        logger.warning(
            "%s has no unedited generated section, so the card is kept as it is and may be out of date. "
            "Without that file, the next bundle gets a new card.",
            path,
        )
        return text
    before, front_hash = text[: section.start()], section[1]
    if (old := _FRONT.match(before)) and short_hash(old[1]) == front_hash:
        before, front_hash = f"---\n{front}---\n{before[old.end() :]}", short_hash(front)
        logger.info("Kept your own text from %s.", path)
    else:
        logger.info("Kept your own text and front matter from %s.", path)
    return before + _section(front_hash, f"\n{body}\n") + text[section.end() :]
