"""Recognise pictures, audio and video: in columns, and as placeholders in a prompt."""

import re
from collections.abc import Sequence
from typing import Any

from router_core.data.cells import as_boolean, folded_name, is_missing, structure
from router_core.data.markup import outside_code

NO_MEDIA = "and only text can be learned."

_PICTURE = "image|img|picture|photo|screenshot|figure"
_NAME = re.compile(
    rf"(input|question|query|decoded)?((?P<picture>{_PICTURE})|audio|video|speech)s?"
    r"(url|uri|link|path|file|filename|filepath|name|id|data|bytes|base64|b64)?s?\d*"
)
_FILE = re.compile(
    r"\.(jpe?g|png|gif|webp|bmp|tiff?|svg|heic|avif|dcm|wav|mp3|flac|ogg|opus|m4a|aac|mp4|mov|avi|mkv|webm)"
    r"([?#,;]|$)|^data:(image|audio|video)/|^[\w+/=]{200}",
    re.IGNORECASE,
)
_POINTER = re.compile(rf"\b(this|these|the) ({_PICTURE}|audio|video|clip|recording)s?\b", re.IGNORECASE)
_KIND = "(?:image|img|audio|video)"
# A bare tag counts only outside a sentence, because HTML and shell usage texts have the same tags.
_PLACEHOLDER = (
    rf"<\|(?:{_KIND}(?:_\w+)?|vision_start)\|>|<{_KIND}[ _]?\d+>|<start_of_image>|<img>[^<\n]+</img>"
    rf"|(?:^|(?<=[\n.?!:。？！：])|(?<=[.?!:] ))(?:<{_KIND}>)++"
    r"(?![,.?]| (?:tags?|elements?|and|or|vs)\b)"
)


def is_media_name(name: str) -> bool:
    return bool(_NAME.fullmatch(folded_name(name)))


def items(value: Any) -> list[Any]:
    """The values in a media cell, without those that stand for none."""
    found = structure(value)
    if isinstance(found, list | dict):
        return [item for one in (found.values() if isinstance(found, dict) else found) for item in items(one)]
    return [] if is_missing(found) or as_boolean(found) is False else [found]


def is_link(value: Any) -> bool:
    return isinstance(value, str) and "://" in value


def holds_media(name: str, value: Any, prompt: Sequence[Any] = ()) -> bool:
    """Whether a value is media, and not a name such as nginx:1.2 or a link to a text's source."""
    if not (kind := _NAME.fullmatch(folded_name(name))):
        return False
    found = items(value)
    if any(map(is_link, found)) and (kind["picture"] or points_at_media(prompt)):
        return True
    inline = not isinstance(structure(value), str | int | float) and not all(
        isinstance(i, str) for i in found
    )
    return inline or any(isinstance(item, bytes) or _FILE.search(str(item).strip()) for item in found)


def points_at_media(prompt: Sequence[Any]) -> bool:
    return any(_POINTER.search(str(text)) for text in prompt)


def placeholder(text: str) -> str | None:
    """The first tag, such as <image>, that stands for media in a user's turn."""
    found = next(outside_code(_PLACEHOLDER, text), None) if "<" in text else None
    return found[0] if found and not re.search("</(video|audio|image)>", text) else None
