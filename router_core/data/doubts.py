"""Warnings about columns that were read in one way, but may be meant in another."""

from collections.abc import Iterator

from router_core.data.answers import may_be_quotations
from router_core.data.column_names import named
from router_core.data.columns import REASONING, REPLIES
from router_core.data.contents import Contents
from router_core.data.flag_columns import possible_flags
from router_core.data.media import is_link, is_media_name, items, points_at_media
from router_core.data.source import SourceConfig


def doubts(
    source: SourceConfig, columns: dict[str, list[str]], unused: list[str], contents: Contents
) -> Iterator[str]:
    """A field that the source switches off is not in doubt."""
    for field, column, use in _unused(columns, unused, contents):
        if source.columns.get(field, True):
            yield (
                f"the column {column!r} is not used. If it {use}, pass --column {field}={column} or set "
                f"`columns: {{{field}: {column}}}`."
            )
    if "answer" not in columns:
        return
    answer = columns["answer"][0]
    if source.unwrap is None and may_be_quotations(contents.filled(answer)):
        yield (
            f"every value of {answer!r} is in quotes, and is learned with them. To remove them, pass "
            "--unwrap or set `unwrap: true`. To keep them without this warning, pass --no-unwrap."
        )
    if "messages" in columns and "rejected" not in columns:
        _, beside_reply = contents.reply_counts(columns["messages"][0], answer)
        if beside_reply:
            yield (
                f"{answer!r} is learned only after chats that lack a reply, and not after the {beside_reply} "
                "that have one. If it is never the reply, remove or rename the column."
            )


def _unused(
    columns: dict[str, list[str]], unused: list[str], contents: Contents
) -> Iterator[tuple[str, str, str]]:
    """The field that a column may be meant for, the column, and what it would then do."""
    for column, field in possible_flags(unused, columns, contents).items():
        yield field, column, "marks the rows that must not be learned"
    for column in [] if "reasoning" in columns else filter(contents.is_prose, named(REASONING, unused)):
        yield "reasoning", column, "holds thinking to learn"
    for column in filter(is_media_name, unused):
        if any(
            (found := items(row.get(column))) and (any(map(is_link, found)) or points_at_media(prompt))
            for row, prompt in zip(contents.rows, contents.prompts(columns), strict=True)
        ):
            yield "media", column, "holds pictures, audio or video that the questions are about"
    for column in named(REPLIES, unused) if "messages" in columns and "answer" not in columns else ():
        if contents.reply_counts(columns["messages"][0], column)[0]:
            yield "answer", column, "holds the replies to the chats that lack one"
