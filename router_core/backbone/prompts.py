"""Samples as token ids. Routing, training and generation all read the very same prompt."""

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

Template = str | dict[str, str]  # some models have several, by name

# Templates that insert today's date would otherwise move every hidden state overnight.
_DATE = datetime(2024, 7, 26)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")

_PLAIN_CHAT = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n' }}{% endfor %}"
    "{{ 'assistant:\\n' if add_generation_prompt }}"
)
_PLAIN_TEXT = "{{ cls_token }}{{ messages | map(attribute='content') | join(' ') }}{{ sep_token }}"

# Unicode noncharacters, which are reserved for a program's own use.
_SLOT, _SHIELD = "\ufdd0", "\ufdd1"
_SHIELDED = re.compile(f"{_SHIELD}([0-9a-f]+){_SHIELD}")


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    span: slice
    """The tokens to pool."""
    text: str
    """The last user turn."""
    truncated: bool = False
    cut: bool = False
    """Whether dropping old turns was not enough, so that tokens were cut."""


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
        self._lock = threading.Lock()  # each call sets the tokenizer's mode for control tokens
        plain = _PLAIN_CHAT if architecture.causal else _PLAIN_TEXT
        self.template: Template = template or self.tokenizer.chat_template or plain
        self.tokenizer.chat_template = self.template

        room = architecture.context
        self.max_answer_tokens = min(config.max_answer_tokens, room // 2)
        self.max_tokens = min(
            config.max_tokens, room - self.max_answer_tokens if architecture.causal else room
        )

        added = self.tokenizer.added_tokens_decoder
        if not set(self.plain("a question")) - added.keys():  # what transformers builds from no files
            raise InputError(f"{config.model!r} has no usable tokenizer: its files are missing.")
        self._control = {token.content: number for number, token in added.items() if token.special}
        reserved = [*sorted(self._control, key=len, reverse=True), _SLOT, _SHIELD]
        self._reserved = re.compile("|".join(map(re.escape, reserved)))
        self.end_of_turn = self._find_end_of_turn()
        if architecture.causal and self.end_of_turn is None:
            raise InputError(
                f"{config.model!r} has no token that ends a reply. "
                "Name one as eos_token in its tokenizer_config.json."
            )
        self.stops = list(dict.fromkeys([self.end_of_turn, *architecture.eos_ids]))

    @cached_property
    def _decoding(self) -> Any:
        """A copy that needs no lock, so that replies stream on while a long prompt is encoded."""
        with self._lock:
            return deepcopy(self.tokenizer)

    def question(self, sample: Sample) -> Prompt:
        return self.chat(sample.history, sample.user_turn, sample.tools)

    def chat(self, history: list[dict[str, Any]], text: str, tools: list[dict[str, Any]]) -> Prompt:
        """The prompt that generation prefills. Over the limit it loses its oldest turns first."""
        # Whole exchanges go at once: many templates insist that a user speaks first.
        asked = [index for index, turn in enumerate(history) if index and turn["role"] == "user"]
        starts = [0, *asked, len(history)] if history else [0]

        @cache
        def encoded(start: int) -> tuple[list[int], range]:
            kept = [turn for index, turn in enumerate(history) if index >= start or turn["role"] == "system"]
            return self._encode(kept, text, tools)

        def fits(start: int) -> bool:
            return len(encoded(start)[0]) <= self.max_tokens

        start = 0 if fits(0) else starts[bisect_left(starts[:-1], True, key=fits)]
        return self._fit(*encoded(start), text, shortened=start > 0)

    def answer(self, sample: Sample) -> Prompt:
        """The answer alone, framed as a question is. The `paper` and `encoder_free` recipes read it."""
        return self.chat([], sample.answer, [])

    def pooled_tokens(self, sample: Sample) -> int:
        return sum(len(prompt.ids[prompt.span]) for prompt in (self.question(sample), self.answer(sample)))

    def text(self, reply: Sequence[int]) -> str:
        """What generated tokens say, up to the one that ends the reply."""
        said = list(takewhile(lambda token: token not in self.stops, reply))
        return self._decoding.decode(said, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def reply(self, sample: Sample) -> list[int]:
        """The tokens that an expert learns. A reply that was cut does not teach it to stop there."""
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
                enable_thinking=False,  # experts learn to answer at once, so the base model must too
                date_string=_DATE.strftime("%d %b %Y"),
            )
        except (TemplateError, TypeError) as error:
            roles = ", ".join(message["role"] for message in messages)
            raise InputError(
                f"The chat template of {self._config.model!r} rejects a chat of {roles}: {error}. "
                "Change such chats, or use a model whose template takes them."
            ) from None

    def _encode(
        self, history: Sequence[dict[str, Any]], text: str, tools: list[dict[str, Any]]
    ) -> tuple[list[int], range]:
        """The ids of a templated chat that ends with `text`, and the positions of `text` among them."""
        earlier, tools = self._shield(history), self._shield(tools)
        rendered, framed = (
            self._render(self._fit_roles([*earlier, {"role": "user", "content": content}]), tools)
            for content in (self._shield(text), _SLOT)
        )
        head, _, tail = framed.rpartition(_SLOT)

        ids: list[int] = []
        turn: list[int] = []
        start = 0
        for index, piece in enumerate(_SHIELDED.split(rendered)):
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
        # A tokenizer may drop a whole text, such as a lone zero-width space; something must be pooled.
        return ids, range(turn[0], turn[-1] + 1) if turn else range(len(ids))

    def _fit_roles(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Where a template rejects or drops a system turn, its text opens the next user turn instead."""
        if all(message["role"] != "system" for message in messages) or self._takes_system:
            return messages
        fitted, waiting = [], []
        for message in messages:
            if message["role"] == "system":
                waiting.append(message["content"])
            elif message["role"] == "user":
                fitted.append(message | {"content": "\n\n".join([*waiting, message["content"]])})
                waiting = []
            else:
                fitted.append(message)
        return fitted

    @cached_property
    def _takes_system(self) -> bool:
        try:
            return _SLOT in self._render(
                [{"role": "system", "content": _SLOT}, {"role": "user", "content": "?"}], []
            )
        except InputError:
            return False

    def _shield(self, value: Any) -> Any:
        """Hide control tokens in users' text, so that they are later encoded as the text that they are."""
        if isinstance(value, str):
            return self._reserved.sub(lambda match: f"{_SHIELD}{match[0].encode().hex()}{_SHIELD}", value)
        if isinstance(value, dict):
            return {self._shield(key): self._shield(item) for key, item in value.items()}
        return [self._shield(item) for item in value] if isinstance(value, list) else value

    def plain(self, text: str) -> list[int]:
        """Text as ordinary tokens, without template or control tokens."""
        with self._lock:
            return self.tokenizer.encode(
                text, add_special_tokens=False, split_special_tokens=True, verbose=False
            )

    def _fit(self, ids: list[int], turn: range, text: str, shortened: bool) -> Prompt:
        """Cut to the limit. What precedes the last turn gives way first, down to half of the room."""
        head, body, tail = ids[: turn.start], ids[turn.start : turn.stop], ids[turn.stop :]
        room = self.max_tokens - len(tail)
        if room < 2:
            raise InputError(
                f"backbone.max_tokens is {self.max_tokens}, which the chat template alone fills."
            )
        head = _keep_ends(head, max(room - len(body), room // 2))
        body = _keep_ends(body, room - len(head))
        kept = head + body + tail
        span = slice(len(head), len(head) + len(body)) if self._config.span == "user" else slice(0, len(kept))
        return Prompt(kept, span, text, truncated=shortened or len(kept) < len(ids), cut=len(kept) < len(ids))

    def _find_end_of_turn(self) -> int:
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _SLOT}]
        closing = self._reserved.search(self._render(chat, [], prompt=False).rpartition(_SLOT)[2])
        return self._control[closing[0]] if closing else self.tokenizer.eos_token_id


def _keep_ends(ids: list[int], count: int) -> list[int]:
    """At most `count` ids, cut in the middle: a question opens with its subject and ends with the ask."""
    return ids if len(ids) <= count else ids[: count // 2] + ids[len(ids) - (count - count // 2) :]
