"""Read a chat that is written as one text, with a marker before each turn."""

import re
from itertools import groupby
from typing import Any

from router_core.data.cells import as_boolean
from router_core.data.chats import Turn
from router_core.errors import InputError

# The text's first marker decides the style, so the markers of other styles stay text.
_STYLES = [
    re.compile(r"(?:^|\r?\n\r?\n)(Human|Assistant|System):"),  # hh-rlhf
    re.compile(r"(?:^|(?<=\s))(USER|ASSISTANT|SYSTEM|FUNCTION RESPONSE):"),  # Glaive
    re.compile(r"### (Human|Assistant|System):"),  # Guanaco
    re.compile(r"<\|im_start\|>(\w+)"),  # ChatML
]
_ENDS = re.compile(r"^\s*<s>|(?:(?:<\|endoftext\|>|<\|im_end\|>|</s>)\s*)+$")
_INSTRUCTION_TAGS = re.compile(r"</?s>|\[/?INST\]")
_TEMPLATE_TOKEN = re.compile(r"<\|\w+\|>|<start_of_turn>")


def transcript(value: Any) -> list[Turn]:
    """The turns of a text such as "Human: ... Assistant: ...". Empty for any other value."""
    text = value.strip().removeprefix("<s>").lstrip() if isinstance(value, str) else ""
    if not (style := next((style for style in _STYLES if style.match(text)), None)):
        return []
    pieces = style.split(text)[1:]
    turns = [
        {"role": speaker.lower().replace(" ", "_"), "content": _ENDS.sub("", content).strip()}
        for speaker, content in zip(pieces[::2], pieces[1::2], strict=True)
    ]
    return turns if len(turns) > 1 else []


def is_segments(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(item, dict) and {"label", "text"} <= item.keys() for item in value)
    )


def segment_turns(segments: list[dict[str, Any]]) -> list[Turn]:
    """Axolotl's template-free format. Text with `label: true` is the assistant's, and the rest is prompt."""
    if any(as_boolean(item["label"]) is None or not isinstance(item["text"], str) for item in segments):
        raise InputError("each segment needs a `text`, and a `label` that is true or false.")
    runs = [
        (label, "".join(item["text"] for item in items))
        for label, items in groupby(segments, lambda item: as_boolean(item["label"]))
    ]
    if turns := transcript("".join(text for _, text in runs)):
        return _labelled(turns, runs)
    turns = [
        {
            "role": "assistant" if label else "user",
            "content": _INSTRUCTION_TAGS.sub("", _ENDS.sub("", text)).strip(),
        }
        for label, text in runs
    ]
    if token := _TEMPLATE_TOKEN.search("".join(turn["content"] for turn in turns)):
        raise InputError(
            f"the segments hold {token[0]} from another model's chat template. Save the chat as `messages`."
        )
    return [turn for turn in turns if turn["content"]]


def _labelled(turns: list[Turn], runs: list[tuple[bool | None, str]]) -> list[Turn]:
    """Label each turn true only if all of its text is."""
    whole, position = "".join(text for _, text in runs), 0
    labels = [label for label, text in runs for _ in text]
    for turn in turns:
        marker = re.compile(turn["role"].replace("_", "."), re.IGNORECASE).search(whole, position)
        start = whole.index(turn["content"], marker.end() if marker else position)
        position = start + len(turn["content"])
        turn["label"] = all(labels[start:position])
    return turns
