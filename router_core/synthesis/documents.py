"""Split manuals into text: Markdown into sections, and PDF into pages."""

import base64
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import pairwise

import pypdfium2
from markdown_it import MarkdownIt

from router_core.data.unpacking import Allowance
from router_core.errors import InputError

SUFFIXES = (".md", ".mdx", ".markdown", ".pdf")
_MAX_SECTION_LENGTH = 4000  # characters
_PDF_STREAM = re.compile(rb"(?<!end)stream\r?\n")
_PDF_PICTURE = re.compile(rb"/Subtype\s*/Image")
_PIECE = 2**12  # compressed bytes, which hold at most 4 MB
_FRONT_MATTER = re.compile(r"\A---\n(.*?)\n---\n", re.DOTALL)
_MDX_IMPORT = re.compile(r"import\s[^;]*?[\"'][^\"'\n]+[\"'];?\s*")
# Markup to remove: closing HTML tags, tags with attributes, components, comments and images. `<VIN>` and `a <
# b` count as text.
_MARKUP = re.compile(
    r"(?P<code>(?P<ticks>`+|~~~+).+?(?P=ticks))|"  # code is kept, whatever it contains
    r"</[A-Za-z]\w*>|<[A-Za-z]\w*(?:\s+[\w-]+=[^<>]*|\s*/)>|<!--.*?-->|\{/\*.*?\*/\}|!\[[^\]]*\]\([^)]*\)",
    re.DOTALL,
)


@dataclass(frozen=True)
class Section:
    heading: str
    """The section's heading, preceded by its parent headings."""
    text: str


def sections(markdown: str, title: str) -> Iterator[Section]:
    """Yield the text under each heading. A long section is split into parts."""
    text = markdown.replace("\r\n", "\n")
    if front := _FRONT_MATTER.match(text):
        named = re.search(r"^title:(.+)$", front[1], re.MULTILINE)
        title, text = named[1].strip(" \"'") if named else title, text[front.end() :]
    lines, tokens = text.split("\n"), MarkdownIt().enable("table").parse(text)
    headings = {0: title}
    blocks: list[str] = []
    for index, token in enumerate(tokens):
        if token.level or not token.map:
            continue
        block = "\n".join(lines[slice(*token.map)])
        if token.type == "heading_open":
            yield from in_parts(" > ".join(headings.values()), "\n\n".join(blocks))
            level, blocks = int(token.tag[1]), []
            headings = {n: name for n, name in headings.items() if n < level}
            headings[level] = re.sub(r"\s*\\?\{#[^}]*\}$", "", tokens[index + 1].content)
        elif token.type in ("fence", "code_block"):
            blocks.append(block)
        elif _MDX_IMPORT.sub("", block) and (prose := _MARKUP.sub(r"\g<code>", block).strip()):
            blocks.append(prose)
    yield from in_parts(" > ".join(headings.values()), "\n\n".join(blocks))


def in_parts(heading: str, text: str) -> Iterator[Section]:
    while text := text.strip():
        breaks = (
            text.rfind(mark, _MAX_SECTION_LENGTH // 2, _MAX_SECTION_LENGTH) for mark in ("\n\n", "\n", " ")
        )
        end = (
            len(text)
            if len(text) <= _MAX_SECTION_LENGTH
            else next((at for at in breaks if at > 0), _MAX_SECTION_LENGTH)
        )
        yield Section(heading, text[:end])
        text = text[end:]


def check_pdf_size(pdf: bytes, limit_mb: int) -> None:
    """Measure the compressed streams. Pictures are loaded one at a time, so each has the whole limit."""
    allowance = Allowance(limit_mb, len(pdf))
    for before, stream in pairwise(_PDF_STREAM.split(pdf)):
        is_picture = _PDF_PICTURE.search(before.rpartition(b"endstream")[2])
        own, unpacker = Allowance(limit_mb, len(pdf)) if is_picture else allowance, zlib.decompressobj()
        with suppress(zlib.error):  # the stream has another compression, or none
            for start in range(0, len(stream), _PIECE):
                if not unpacker.eof:
                    own.spend(len(unpacker.decompress(stream[start : start + _PIECE])))


def _pages(pdf: bytes, name: str) -> Iterator[pypdfium2.PdfPage]:
    try:
        with closing(pypdfium2.PdfDocument(pdf)) as document:
            yield from document
    except pypdfium2.PdfiumError as error:
        raise InputError(f"{name} cannot be read as a PDF: {error}") from None


def page_texts(pdf: bytes, name: str) -> list[str]:
    return [page.get_textpage().get_text_bounded().replace("\r\n", "\n") for page in _pages(pdf, name)]


def page_pictures(pdf: bytes, name: str) -> Iterator[str]:
    """Render each page as a data URL, with 1,600 pixels on the longer side."""
    for page in _pages(pdf, name):
        picture = io.BytesIO()
        page.render(scale=1600 / max(page.get_size())).to_pil().save(picture, "PNG")
        yield f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
