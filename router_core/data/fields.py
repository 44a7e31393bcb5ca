"""Convert a row's cells into samples: one for each assistant turn that is to be learned."""

import hashlib
from dataclasses import dataclass, replace
from typing import Literal

from router_core.data.calls import function_names, is_call
from router_core.data.cells import Cells, as_json, as_text, ignore_hint, nested, value_of
from router_core.data.chats import Turn
from router_core.data.choices import Marked, read_options
from router_core.data.flags import check_row
from router_core.data.json_files import decoded
from router_core.data.leftovers import Leftovers
from router_core.data.media import NO_MEDIA, placeholder
from router_core.data.omissions import reply_place
from router_core.data.row_chats import RowChat, read_chat
from router_core.data.rows import NoSample
from router_core.data.sample import SPLITS, Format, Sample, Split
from router_core.data.turns import Entry
from router_core.errors import InputError

Turns = Literal["all", "user", "last"]

NO_REPLY = "no user turn has an assistant's reply."
_SPLIT_NAMES: dict[str, Split] = {split: split for split in SPLITS}
_SPLIT_NAMES |= {"dev": "validation", "val": "validation", "valid": "validation"}


@dataclass(frozen=True)
class Exchange:
    history: list[Turn]
    question: str
    tool_turns: list[Turn]
    reply: Turn

    @property
    def answer(self) -> str:
        calls = [call["function"] for call in self.reply.get("tool_calls", ())]
        return as_json(calls if len(calls) > 1 else calls[0]) if calls else self.reply["content"]

    @property
    def end(self) -> int:
        """The number of turns from the start of the chat up to and including the reply."""
        return len(self.history) + len(self.tool_turns) + 2


def exchanges(entries: list[Entry], which: Turns) -> tuple[list[Exchange], dict[int, str]]:
    """Return the replies to learn, and the reason for each reply that is left out, by its number."""
    turns = [entry.turn for entry in entries]
    found, left_out = [], {}
    asked, number = None, 0
    for index, entry in enumerate(entries):
        asked = index if entry.role == "user" else asked
        number += entry.role == "assistant"
        if entry.role != "assistant" or entry.in_prompt or (which != "all" and asked != index - 1):
            continue
        if entry.flag:
            left_out[number] = entry.flag
        elif asked is None:
            left_out[number] = "no user turn comes before it."
        elif not turns[asked]["content"].strip():
            left_out[number] = "the question is empty."
        elif entry.turn["content"].strip() or "tool_calls" in entry.turn:
            found.append(
                Exchange(turns[:asked], turns[asked]["content"], turns[asked + 1 : index], entry.turn)
            )
        elif "reasoning_content" in entry.turn:
            left_out[number] = "the reply has thinking, but no answer after it."
        else:
            left_out[number] = "the answer is empty."
    return found[-1:] if which == "last" else found, left_out


@dataclass(frozen=True)
class Parsed:
    """What one row gives."""

    samples: list[Sample]
    shape: str
    marked: Marked | None
    """For multiple choice: the answer of the only sample, which still has to be matched to an option."""
    left_out: dict[str, str]
    """The reason for each reply that is not learned, by its place."""
    cut: str | None
    """If the end of the row is in no sample, the reason to report."""
    unread: set[str]
    """The keys and blocks of its turns that are not used."""


def parse_row(
    where: str,
    cells: Cells,
    defaults: dict[str, str | None],
    turns: Turns = "all",
    leftovers: Leftovers | None = None,
) -> Parsed:
    """Parse a row into one sample per assistant turn that is to be learned."""

    def label(field: str) -> str | None:
        return (field in cells and as_text(value_of(cells, field)).strip()) or defaults.get(field)

    check_row(cells)
    stated = (label("format") or "").lower() or None
    chat = read_chat(cells, stated != "qa", leftovers)
    for entry in chat.entries if "media" in cells else ():
        if entry.role == "user" and (tag := placeholder(entry.turn["content"])):
            raise NoSample(
                f"{tag[:40]} stands for a picture, audio or video, {NO_MEDIA} {ignore_hint('media')}"
            )
    options = read_options(cells["choices"]) if "choices" in cells else {}
    found, left_out = exchanges(chat.entries, "all" if "tool_turns" in cells else turns)
    if not found and len(left_out) <= 1:
        raise NoSample(next(iter(left_out.values()), NO_REPLY))
    found = found[-1:] if options else found

    shared = Sample(
        question="",
        answer="",
        id=label("id"),
        choices=list(options.values()),
        tools=chat.tools,
        language=label("language"),
        topic=label("topic"),
        group=label("group"),
        split=_split(label("split")),
        metadata=nested("metadata", value_of(cells, "metadata"), dict) if "metadata" in cells else {},
    )
    whole = _encoded([entry.turn for entry in chat.entries])
    _encoded(vars(shared))
    if len(found) > 1 and shared.group is None:
        shared = replace(shared, group=f"chat {hashlib.sha256(whole).hexdigest()[:16]}")

    # A chat with calls has text replies too, so `format: call` cannot apply to all of its turns.
    if stated == "call" and len(found) > 1 and any(is_call(decoded(one.answer)) for one in found):
        stated = None
    samples = [
        replace(
            shared,
            question=one.question,
            answer=(answer := one.answer),
            history=one.history,
            tool_turns=one.tool_turns,
            message=one.reply if one.reply.keys() > {"role", "content"} else {},
            format=_format(stated or ("call" if "tool_calls" in one.reply else None), answer, options),
        )
        for one in found
    ]
    marked = Marked(where, options, samples[0].answer) if samples and samples[0].format == "mcq" else None
    reasons = {reply_place(where, number): reason for number, reason in left_out.items()}
    cut = _cut(chat, found[-1], turns) if found else None
    return Parsed(samples, chat.shape, marked, reasons, cut, chat.unread)


def _cut(chat: RowChat, last: Exchange, turns: Turns) -> str | None:
    if turns == "all" and chat.entries[-1].role != "assistant":
        return "the turns after its last reply are not used."
    if turns != "all" and last.end < len(chat.entries):
        return "the turns after its last reply to a user are not used."
    return None


def _encoded(value: object) -> bytes:
    try:
        return as_json(value).encode()
    except UnicodeEncodeError:
        raise InputError("the text holds half of a surrogate pair, such as a cut emoji. Remove it.") from None


def _format(stated: str | None, answer: str, options: dict[str, str]) -> Format:
    match stated:
        case None if options:
            return "mcq"
        case None:
            return "call" if is_call(decoded(answer)) else "qa"
        case "qa":
            return "qa"
        case "mcq" if options:
            return "mcq"
        case "mcq":
            raise InputError("the format is mcq, but there are no choices.")
        case "call" if function_names(decoded(answer)):
            return "call"
        case "call":
            raise InputError("the format is call, but the answer is not a JSON call with a `name`.")
    raise InputError(f"the format {stated!r} is none of qa, mcq, call. {ignore_hint('format')}")


def _split(stated: str | None) -> Split | None:
    if stated is not None and stated.lower() not in _SPLIT_NAMES:
        raise InputError(f"the split {stated!r} is none of {', '.join(SPLITS)}. {ignore_hint('split')}")
    return _SPLIT_NAMES[stated.lower()] if stated else None
