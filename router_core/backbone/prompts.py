"""Turn samples into token ids. Routing, training and generation all use exactly the same prompt."""

import re
import threading
from bisect import bisect_left
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property
from itertools import takewhile
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from router_core.backbone.architecture import Architecture
from router_core.backbone.config import BackboneConfig
from router_core.backbone.resolve import hub_revision
from router_core.data.sample import Sample
from router_core.errors import InputError

Template = str | dict[str, str]  # some models have several named templates

# Some templates insert today's date. It is fixed here, or all hidden states would change every day.
_DATE = datetime(2024, 7, 26)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")

_PLAIN_CHAT = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n' }}{% endfor %}"
    "{{ 'assistant:\\n' if add_generation_prompt }}"
)
_PLAIN_TEXT = "{{ cls_token }}{{ messages | map(attribute='content') | join(' ') }}{{ sep_token }}"

# Unicode noncharacters, which are reserved for a program's own use.
_PLACEHOLDER, _ESCAPE = "\ufdd0", "\ufdd1"
_ESCAPED = re.compile(f"{_ESCAPE}([0-9a-f]+){_ESCAPE}")


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    span: slice
    """The tokens to pool."""
    text: str
    """The text of the last user turn."""
    truncated: bool = False
    cut: bool = False
    """Whether tokens had to be cut, because dropping old turns was not enough."""


class Prompter:
    """Renders samples with a backbone's chat template."""

    def __init__(
        self, config: BackboneConfig, architecture: Architecture, template: Template | None = None
    ) -> None:
        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(
                config.model, revision=hub_revision(config), trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            raise InputError(
                f"{config.model!r} has no usable tokenizer: {str(error).splitlines()[0]}"
            ) from None
        self._config = config
        self._lock = threading.Lock()  # each call changes how the tokenizer treats special tokens
        plain = _PLAIN_CHAT if architecture.causal else _PLAIN_TEXT
        self.template: Template = template or self.tokenizer.chat_template or plain
        self.tokenizer.chat_template = self.template

        room = architecture.context
        self.max_answer_tokens = min(config.max_answer_tokens, room // 2)
        self.max_tokens = min(
            config.max_tokens, room - self.max_answer_tokens if architecture.causal else room
        )

        added = self.tokenizer.added_tokens_decoder
        # Without tokenizer files, transformers builds a tokenizer that has only added tokens.
        if not set(self.plain("a question")) - added.keys():
            raise InputError(f"{config.model!r} has no usable tokenizer: its files are missing.")
        self._control = {token.content: number for number, token in added.items() if token.special}
        reserved = [*sorted(self._control, key=len, reverse=True), _PLACEHOLDER, _ESCAPE]
        self._reserved = re.compile("|".join(map(re.escape, reserved)))
        self.end_of_turn = self._find_end_of_turn()
        if architecture.causal and self.end_of_turn is None:
            raise InputError(
                f"{config.model!r} has no token that ends a reply. "
                "Name one as eos_token in its tokenizer_config.json."
            )
        self.stops = list(dict.fromkeys([self.end_of_turn, *architecture.eos_ids]))

    @cached_property
    def _decoding_tokenizer(self) -> Any:
        """A tokenizer copy that needs no lock, so that encoding a long prompt does not stall streams."""
        with self._lock:
            return deepcopy(self.tokenizer)

    def question(self, sample: Sample) -> Prompt:
        return self.chat(sample.history, sample.user_turn, sample.tools)

    def chat(self, history: list[dict[str, Any]], text: str, tools: list[dict[str, Any]]) -> Prompt:
        """Build the prompt for generation. If it is too long, the oldest turns are dropped first."""
        # Drop whole exchanges, because many templates require the first turn to be the user's.
        user_turns = [index for index, turn in enumerate(history) if index and turn["role"] == "user"]
        starts = [0, *user_turns, len(history)] if history else [0]

        @cache
        def encoded(start: int) -> tuple[list[int], range]:
            kept = [turn for index, turn in enumerate(history) if index >= start or turn["role"] == "system"]
            return self._encode(kept, text, tools)

        def fits(start: int) -> bool:
            return len(encoded(start)[0]) <= self.max_tokens

        start = 0 if fits(0) else starts[bisect_left(starts[:-1], True, key=fits)]
        return self._truncate(*encoded(start), text, shortened=start > 0)

    def answer(self, sample: Sample) -> Prompt:
        """The answer alone, templated like a question. The `paper` and `encoder_free` recipes use it."""
        return self.chat([], sample.answer, [])

    def pooled_tokens(self, sample: Sample) -> tuple[int, int]:
        """The number of pooled tokens in the question, and in the answer."""
        question, answer = self.question(sample), self.answer(sample)
        return len(question.ids[question.span]), len(answer.ids[answer.span])

    def text(self, reply: Sequence[int]) -> str:
        """Decode generated tokens, up to the first stop token."""
        tokens_before_stop = list(takewhile(lambda token: token not in self.stops, reply))
        return self._decoding_tokenizer.decode(
            tokens_before_stop, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def reply(self, sample: Sample) -> list[int]:
        """The tokens that an expert is trained on.

        A truncated reply has no end-of-turn token, so the expert does not learn to stop there.
        """
        return [*self.plain(sample.reply), self.end_of_turn][: self.max_answer_tokens]

    def _render(
        self, messages: list[dict[str, Any]], tools: list[dict[str, Any]], prompt: bool = True
    ) -> str:
        template = self.tokenizer.get_chat_template(tools=tools or None)
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                chat_template=_TODAY.sub(lambda call: repr(_DATE.strftime(call[2])), template),
                add_generation_prompt=prompt,
                tokenize=False,
                enable_thinking=False,  # experts answer without thinking, so the base model must too
                date_string=_DATE.strftime("%d %b %Y"),
            )
        except (TemplateError, TypeError) as error:
            roles = ", ".join(message["role"] for message in messages)
            raise InputError(
                f"The chat template of {self._config.model!r} rejects a chat of {roles}: {error}. "
                "Change such chats, or use a model whose template accepts them."
            ) from None

    def _encode(
        self, history: Sequence[dict[str, Any]], text: str, tools: list[dict[str, Any]]
    ) -> tuple[list[int], range]:
        """Template and tokenize a chat that ends with `text`. Returns the ids and the positions of `text`."""
        earlier, tools = self._escape(history), self._escape(tools)
        rendered, framed = (
            self._render(self._merge_system_turns([*earlier, {"role": "user", "content": content}]), tools)
            for content in (self._escape(text), _PLACEHOLDER)
        )
        head, _, tail = framed.rpartition(_PLACEHOLDER)

        ids: list[int] = []
        turn: list[int] = []
        start = 0
        for index, piece in enumerate(_ESCAPED.split(rendered)):
            if index % 2:
                length = len(piece) + 2
                tokens = [(token, (0, length)) for token in self.plain(bytes.fromhex(piece).decode())]
            else:
                length = len(piece)
                with self._lock:
                    found = self.tokenizer(
                        piece, add_special_tokens=False, return_offsets_mapping=True, verbose=False
                    )
                tokens = list(zip(found.input_ids, found.offset_mapping, strict=True))
            for token, (first, last) in tokens:
                if start + last > len(head) and start + first < len(rendered) - len(tail):
                    turn.append(len(ids))
                ids.append(token)
            start += length
        # A tokenizer may drop a whole text, such as a single zero-width space. Pool the whole prompt then.
        return ids, range(turn[0], turn[-1] + 1) if turn else range(len(ids))

    def _merge_system_turns(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """If the template rejects or drops system turns, prepend their text to the next user turn."""
        if all(message["role"] != "system" for message in messages) or self._supports_system_role:
            return messages
        merged, system_texts = [], []
        for message in messages:
            if message["role"] == "system":
                system_texts.append(message["content"])
            elif message["role"] == "user":
                merged.append(message | {"content": "\n\n".join([*system_texts, message["content"]])})
                system_texts = []
            else:
                merged.append(message)
        return merged

    @cached_property
    def _supports_system_role(self) -> bool:
        try:
            return _PLACEHOLDER in self._render(
                [{"role": "system", "content": _PLACEHOLDER}, {"role": "user", "content": "?"}], []
            )
        except InputError:
            return False

    def _escape(self, value: Any) -> Any:
        """Escape special tokens in user text, so that they are later tokenized as ordinary text."""
        if isinstance(value, str):
            return self._reserved.sub(lambda match: f"{_ESCAPE}{match[0].encode().hex()}{_ESCAPE}", value)
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        return [self._escape(item) for item in value] if isinstance(value, list) else value

    def plain(self, text: str) -> list[int]:
        """Tokenize text without the chat template and without special tokens."""
        with self._lock:
            return self.tokenizer.encode(
                text, add_special_tokens=False, split_special_tokens=True, verbose=False
            )

    def _truncate(self, ids: list[int], turn: range, text: str, shortened: bool) -> Prompt:
        """Truncate to `max_tokens`. Text before the last turn is cut first, down to half the budget."""
        head, body, tail = ids[: turn.start], ids[turn.start : turn.stop], ids[turn.stop :]
        room = self.max_tokens - len(tail)
        if room < 2:
            raise InputError(
                f"backbone.max_tokens is {self.max_tokens}, which the chat template alone fills. Increase it."
            )
        head = _keep_ends(head, max(room - len(body), room // 2))
        body = _keep_ends(body, room - len(head))
        kept = head + body + tail
        span = slice(len(head), len(head) + len(body)) if self._config.span == "user" else slice(0, len(kept))
        return Prompt(kept, span, text, truncated=shortened or len(kept) < len(ids), cut=len(kept) < len(ids))

    def _find_end_of_turn(self) -> int:
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _PLACEHOLDER}]
        closing = self._reserved.search(self._render(chat, [], prompt=False).rpartition(_PLACEHOLDER)[2])
        return self._control[closing[0]] if closing else self.tokenizer.eos_token_id


def _keep_ends(ids: list[int], count: int) -> list[int]:
    """Cut the middle to keep `count` ids: a question starts with its subject and ends with the request."""
    return ids if len(ids) <= count else ids[: count // 2] + ids[len(ids) - (count - count // 2) :]
