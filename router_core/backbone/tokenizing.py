"""Tokenize a rendered chat, so that users' text can never become a marker.

A marker is a token that gives a chat its structure: a control token, which the tokenizer calls special, or
another added token that the chat template writes, such as DeepSeek's turn markers and Qwen's <tool_call>.
"""

import re
import threading
from collections.abc import Sequence
from copy import deepcopy
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer

from router_core.backbone.config import BackboneConfig
from router_core.backbone.resolve import hub_revision
from router_core.errors import InputError

# Unicode noncharacters, which are reserved for a program's own use.
PLACEHOLDER, _ESCAPE = "\ufdd0", "\ufdd1"
_ESCAPED = re.compile(f"{_ESCAPE}([0-9a-f]+){_ESCAPE}")
BROKEN = "\ufffd"  # stands for the bytes of an incomplete character
_BYTE = re.compile("<0x[0-9A-F]{2}>")
_THINK_TAGS = ("<think>", "</think>", "[THINK]", "[/THINK]")
# Added tokens may also be words or runs of spaces. A marker has both a letter and a punctuation mark.
_MARKER_SHAPE = re.compile(r"(?=.*[^\W\d_])(?=.*[^\w\s])", re.DOTALL)

Offsets = list[tuple[int, int]]  # each token's first character, and the one after its last


class Vocabulary:
    """A model's tokenizer, safe to use from several threads."""

    def __init__(self, config: BackboneConfig) -> None:
        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(
                config.model, revision=hub_revision(config), trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            raise InputError(
                f"{config.model!r} has no usable tokenizer: {str(error).splitlines()[0]}"
            ) from None
        self._lock = threading.Lock()  # each call changes how the tokenizer treats special tokens
        added = self.tokenizer.added_tokens_decoder
        # Without tokenizer files, transformers builds a tokenizer that has only added tokens.
        if not set(self.encode_text("a question")) - added.keys():
            raise InputError(f"{config.model!r} has no usable tokenizer: its files are missing.")
        self._control = {token.content: number for number, token in added.items() if token.special}
        self._hidden = {number for text, number in self._control.items() if text not in _THINK_TAGS}
        backend = self.tokenizer.backend_tokenizer
        self._bare: Any = Tokenizer(backend.model)  # knows no added tokens
        self._bare.normalizer, self._bare.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        self.find_markers("")

    def find_markers(self, written: str) -> None:
        """Set the markers: all control tokens, and the other added tokens that a template has `written`."""
        written += "".join(_THINK_TAGS)
        markers = {
            number: token
            for number, token in self.tokenizer.added_tokens_decoder.items()
            if token.special or (token.content in written and _MARKER_SHAPE.match(token.content))
        }
        self._markers = {number: token.content for number, token in markers.items()}
        reserved = [*sorted(self._markers.values(), key=len, reverse=True), PLACEHOLDER, _ESCAPE]
        self._reserved = re.compile("|".join(map(re.escape, reserved)))
        # The tokenizer finds these after it has normalised the text, so in other spellings too.
        normalizer = self._bare.normalizer
        self._normalized = [
            normalizer.normalize_str(token.content)
            for token in markers.values()
            if normalizer and token.normalized
        ]

    def is_marker(self, text: str) -> bool:
        return text in self._markers.values()

    def escape(self, value: Any) -> Any:
        """Escape the markers in users' text, before a chat template adds its own."""
        if isinstance(value, str):
            escaped = self._reserved.sub(lambda match: _escaped(match[0]), value)
            normal = self._bare.normalizer.normalize_str(escaped) if self._normalized else ""
            return _escaped(value) if any(marker in normal for marker in self._normalized) else escaped
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list) else value

    def controls(self, rendered: str) -> list[tuple[int, int]]:
        """Each control token in a text, with the position after it."""
        found = self._reserved.finditer(rendered)
        return [(self._control[match[0]], match.end()) for match in found if match[0] in self._control]

    def ends_alike(self, rendered: str, ids: list[int], offsets: Offsets) -> bool:
        """Whether `rendered` has these tokens by itself, as it has them at the start of a longer text."""
        # Tokenizing starts anew at a control token, so only the text from the last one can differ.
        start = next((place for place in reversed(range(len(ids))) if ids[place] in self._hidden), 0)
        return bool(ids) and self.encode(rendered[offsets[start][0] :])[0] == ids[start:]

    def encode(self, rendered: str) -> tuple[list[int], Offsets]:
        """Tokenize a text whose users' parts were escaped."""
        ids: list[int] = []
        offsets: Offsets = []
        start = 0
        for index, piece in enumerate(_ESCAPED.split(rendered)):
            if index % 2:
                tokens, length = self._spell(bytes.fromhex(piece).decode()), len(piece) + 2
                places = [(0, length)] * len(tokens)
            else:
                with self._lock:
                    found = self.tokenizer(
                        piece, add_special_tokens=False, return_offsets_mapping=True, verbose=False
                    )
                tokens, places, length = found.input_ids, found.offset_mapping, len(piece)
            ids += tokens
            offsets += [(start + first, start + last) for first, last in places]
            start += length
        return ids, offsets

    def spelling(self, rendered: str, offsets: Offsets) -> list[str]:
        """The characters that each token adds to the text. A split character goes to its first token."""
        ends = accumulate((stop for _, stop in offsets), max, initial=0)
        parts = [rendered[start:stop] for start, stop in pairwise(ends)]
        return [_ESCAPED.sub(_unescaped, part) for part in parts] if _ESCAPE in rendered else parts

    def encode_text(self, text: str) -> list[int]:
        """Tokenize text without the chat template and without control tokens. Other markers stay."""
        with self._lock:
            return self.tokenizer.encode(
                text, add_special_tokens=False, split_special_tokens=True, verbose=False
            )

    def decode(self, tokens: Sequence[int]) -> str:
        """Without control tokens, except those that separate thinking from the answer."""
        shown = [token for token in tokens if token not in self._hidden]
        decode = partial(self._decoder.decode, clean_up_tokenization_spaces=False)
        text = decode(shown)
        # If a run of byte tokens ends inside a character, SentencePiece's decoder loses the whole run.
        for cut in (1, 2, 3) if text.endswith(2 * BROKEN) else ():
            if cut > len(shown) or not _BYTE.fullmatch(
                self._decoder.convert_ids_to_tokens(shown[-cut]) or ""
            ):
                break
            if not (shorter := decode(shown[:-cut])).endswith(BROKEN):
                return shorter + BROKEN
        return text

    def _spell(self, text: str) -> list[int]:
        """Tokenize text without any marker, although a Unigram model has its markers as pieces too."""
        found = self._bare.encode(text)
        ids = []
        for number, piece in zip(found.ids, found.tokens, strict=True):
            if self._markers.get(number) == piece:
                ids += [token.id for character in piece for token in self._bare.model.tokenize(character)]
            else:
                ids.append(number)
        return ids

    @cached_property
    def _decoder(self) -> Any:
        """A tokenizer copy that needs no lock, so that encoding a long prompt does not stall streams."""
        with self._lock:
            return deepcopy(self.tokenizer)


def _escaped(text: str) -> str:
    return f"{_ESCAPE}{text.encode().hex()}{_ESCAPE}"


def _unescaped(match: re.Match[str]) -> str:
    return bytes.fromhex(match[1]).decode()


def tokens_between(offsets: Offsets, start: int, stop: int) -> list[int]:
    """The positions of the tokens that overlap these characters."""
    return [place for place, (first, last) in enumerate(offsets) if last > start and first < stop]
