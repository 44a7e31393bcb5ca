"""Convert a row's cells into samples."""

import hashlib
from dataclasses import dataclass, replace

from router_core.data.calls import endpoints, is_call
from router_core.data.cells import Cells, as_json, as_text, ignore_hint, nested, value_of
from router_core.data.choices import Marked, read_options
from router_core.data.exchanges import Exchange, Turns, exchanges
from router_core.data.flags import check_row
from router_core.data.json_files import decoded
from router_core.data.media import NO_MEDIA, placeholder
from router_core.data.omissions import reply_place
from router_core.data.row_chats import RowChat, read_chat
from router_core.data.rows import NoSample
from router_core.data.sample import SPLITS, Format, Sample, Split
from router_core.errors import InputError

_SPLIT_NAMES: dict[str, Split] = {split: split for split in SPLITS}
_SPLIT_NAMES |= {"dev": "validation", "val": "validation", "valid": "validation"}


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


def parse_row(where: str, cells: Cells, defaults: dict[str, str | None], turns: Turns = "all") -> Parsed:
    """Parse a row into one sample per assistant turn that is to be learned."""

    def label(field: str) -> str | None:
        return as_text(value_of(cells, field)).strip() or defaults.get(field)

    check_row(cells)
    stated = (label("format") or "").lower() or None
    chat = read_chat(cells, plain_calls=stated != "qa")
    for entry in chat.entries if "media" in cells else ():
        if entry.role == "user" and (tag := placeholder(entry.turn["content"])):
            raise NoSample(
                f"{tag[:40]} stands for a picture, audio or video, {NO_MEDIA} {ignore_hint('media')}"
            )
    options = read_options(cells.get("choices", {}))
    found, left_out = exchanges(chat.entries, "all" if "tool_turns" in cells else turns)
    if not found and len(left_out) <= 1:
        raise NoSample(next(iter(left_out.values()), "no user turn has an assistant's reply."))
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
        metadata=nested("metadata", value_of(cells, "metadata"), dict),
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
    return Parsed(samples, chat.shape, marked, reasons, _cut(chat, found[-1], turns) if found else None)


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
        case "call" if endpoints(decoded(answer)):
            return "call"
        case "call":
            raise InputError("the format is call, but the answer is not a JSON call with a `name`.")
    raise InputError(f"the format {stated!r} is none of qa, mcq, call. {ignore_hint('format')}")


def _split(stated: str | None) -> Split | None:
    if stated is not None and stated.lower() not in _SPLIT_NAMES:
        raise InputError(f"the split {stated!r} is none of {', '.join(SPLITS)}. {ignore_hint('split')}")
    return _SPLIT_NAMES[stated.lower()] if stated else None
