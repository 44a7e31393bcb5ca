"""Render chats with a model's template.

Templates do not say what they support, and many drop what they do not. So each feature is tried once on a
small chat, and chats are reshaped where it is missing.
"""

import json
import re
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from router_core.backbone import reshaping
from router_core.backbone.config import BackboneConfig
from router_core.backbone.tokenizing import PLACEHOLDER, Vocabulary
from router_core.data.chats import Turn
from router_core.data.prefixes import shared_length
from router_core.errors import InputError

Template = str | dict[str, str]  # some models have several named templates
Tools = list[dict[str, Any]]

# Some templates insert today's date. It is fixed here, or all hidden states would change every day.
_DATE = datetime(2024, 7, 26)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")

_USER = {"role": "user", "content": "?"}
_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
_TOOLS = reshaping.as_openai_tools([{"name": "probe", "description": "probe_text", "parameters": _SCHEMA}])


def _without_today(source: str) -> str:
    return _TODAY.sub(lambda call: repr(_DATE.strftime(call[2])), source)


class Rendered(NamedTuple):
    text: str
    marked: list[tuple[int, int]]
    """The characters between the template's `generation` markers, if it has any."""


class _CallStyle(NamedTuple):
    short_ids: bool
    as_sent: bool

    def apply(self, turns: list[Turn]) -> list[Turn]:
        turns = list(reshaping.with_call_ids(turns, self.short_ids))
        return list(reshaping.with_calls_as_sent(turns)) if self.as_sent else turns


class ChatTemplate:
    """All turns and tools that are passed in must be escaped already."""

    def __init__(self, vocabulary: Vocabulary, config: BackboneConfig) -> None:
        self._vocabulary, self._config = vocabulary, config
        vocabulary.find_markers(self._own_text())

    def render(self, turns: list[Turn], tools: Tools, prompt: bool = True) -> Rendered:
        """With `prompt`, the text ends by asking for the assistant's turn."""
        if self._config.chat_format == "model":
            turns, tools = self._reshape(turns, reshaping.as_openai_tools(tools))
        elif any(turn["role"] == "system" for turn in turns) and not self._has_system_role:
            turns = reshaping.with_system_turns_merged(turns)
        return self._render(turns, tools, prompt)

    def as_trained(self) -> Template:
        """For other programs: with the date and the choice to think that `render` passes in."""
        given = {"enable_thinking": bool(self._config.thinking), "date_string": _DATE.strftime("%d %b %Y")}

        def fixed(source: str) -> str:
            lines = (
                f"{{%- set {name} = {json.dumps(own)} -%}}" for name, own in given.items() if name in source
            )
            return "".join(lines) + _without_today(source)

        source = self._vocabulary.tokenizer.chat_template
        return (
            fixed(source) if isinstance(source, str) else {name: fixed(own) for name, own in source.items()}
        )

    def last_turn(self, turns: list[Turn], tools: Tools) -> str:
        """How the template writes the last turn, from where its text would begin."""
        blank = [*turns[:-1], {"role": "assistant", "content": PLACEHOLDER}]
        own, framed = (self.render(chat, tools, prompt=False).text for chat in (turns, blank))
        return own[shared_length(own, framed) :]

    @cached_property
    def end_of_turn(self) -> int:
        chat = [_USER, {"role": "assistant", "content": PLACEHOLDER}]
        closing = self._vocabulary.controls(self._render(chat, [], False).text.rpartition(PLACEHOLDER)[2])
        return closing[0][0] if closing else self._vocabulary.tokenizer.eos_token_id

    @cached_property
    def shows_tools(self) -> bool:
        return self._shows([_USER], _TOOLS, "probe_text")

    @property
    def writes_calls(self) -> bool:
        return self._call_style is not None

    def _own_text(self) -> str:
        """All that a chat may get beside its own text. A template may build a marker from a role's name."""
        source = self._vocabulary.tokenizer.chat_template
        texts = [*(source.values() if isinstance(source, dict) else [source]), *reshaping.TAGS]
        for roles in ("user", "system user", "user assistant user", "user assistant tool"):
            with suppress(InputError):
                chat = [{"role": role, "content": "?"} for role in roles.split()]
                texts.append(self._render(chat, [], True).text)
        return "\n".join(texts)

    def _reshape(self, turns: list[Turn], tools: Tools) -> tuple[list[Turn], Tools]:
        if not self._config.thinking:
            turns = list(map(reshaping.without_reasoning, turns))
        if any("tool_calls" in turn or turn["role"] == "tool" for turn in turns):
            turns = self._reshape_calls(turns)
        if any(turn["role"] == "system" for turn in turns[1:]) and not self._has_later_system_turns:
            turns = [turns[0], *(t | {"role": "user"} if t["role"] == "system" else t for t in turns[1:])]
        if tools and not self.shows_tools:
            turns, tools = reshaping.with_tools_in_system_turn(turns, tools, not self.writes_calls), []
        if any(turn["role"] == "system" for turn in turns) and not self._has_system_role:
            turns = reshaping.with_system_turns_merged(turns)
        return turns if self._allows_repeated_roles else reshaping.with_alternating_turns(turns), tools

    def _reshape_calls(self, turns: list[Turn]) -> list[Turn]:
        if self._call_style is None:
            return reshaping.with_calls_as_text(turns)
        if not self._has_parallel_calls:
            turns = reshaping.with_parallel_calls_joined(turns, self._write_call)
        return self._call_style.apply(turns)

    def _write_call(self, call: Turn) -> str:
        text = self.last_turn([_USER, {"role": "assistant", "content": "", "tool_calls": [call]}], [])
        controls = self._vocabulary.controls(text)
        ending = self._vocabulary.tokenizer.convert_ids_to_tokens(self.end_of_turn)
        if [token for token, _ in controls] != [self.end_of_turn]:
            raise InputError(
                f"The chat template of {self._config.model!r} cannot write several calls in one turn. "
                "Give each call its own turn and result, or use another model."
            )
        return text.partition(ending)[0]

    @cached_property
    def _has_system_role(self) -> bool:
        return self._shows([{"role": "system", "content": PLACEHOLDER}, _USER], [], PLACEHOLDER)

    @cached_property
    def _has_later_system_turns(self) -> bool:
        chat = [
            {"role": "system", "content": "probe_text"},
            _USER,
            {"role": "system", "content": PLACEHOLDER},
        ]
        return self._shows(chat, [], "probe_text", PLACEHOLDER)

    @cached_property
    def _allows_repeated_roles(self) -> bool:
        return self._shows([{"role": "user", "content": PLACEHOLDER}, _USER], [], PLACEHOLDER)

    @cached_property
    def _call_style(self) -> _CallStyle | None:
        """How calls must look for the template to write them and their results. None if it never does."""
        styles = (_CallStyle(short, as_sent) for as_sent in (False, True) for short in (False, True))
        return next((style for style in styles if self._shows_calls(style, 1)), None)

    @cached_property
    def _has_parallel_calls(self) -> bool:
        return self._call_style is not None and self._shows_calls(self._call_style, 2)

    def _shows_calls(self, style: _CallStyle, count: int) -> bool:
        values, results = ([f"{name}_{n}" for n in range(count)] for name in ("probe_value", "probe_result"))
        calls = [
            {
                "id": value[-3:],
                "type": "function",
                "function": {"name": "probe", "arguments": {"x": value * 2}},
            }
            for value in values
        ]
        chat: list[Turn] = [_USER, {"role": "assistant", "content": "", "tool_calls": calls}]
        chat += [{"role": "tool", "content": result} for result in results]
        return self._shows(style.apply(chat), _TOOLS, *(value * 2 for value in values), *results)

    def _shows(self, turns: list[Turn], tools: Tools, *texts: str) -> bool:
        try:
            rendered = self._render(turns, tools, True).text
        except InputError:
            return False
        return all(text in rendered for text in texts)

    def _render(self, turns: list[Turn], tools: Tools, prompt: bool) -> Rendered:
        tokenizer = self._vocabulary.tokenizer
        source = tokenizer.get_chat_template(tools=tools or None)
        try:
            # Typed as text, but it returns the texts and their marked spans. `apply_chat_template` calls it,
            # and gives the spans only for its own tokens.
            result: Any = render_jinja_template(
                [turns],
                tools=[*tools] or None,
                chat_template=_without_today(source),
                add_generation_prompt=prompt,
                return_assistant_tokens_mask=not prompt and bool(_GENERATION_TAG.search(source)),
                enable_thinking=bool(self._config.thinking),
                date_string=_DATE.strftime("%d %b %Y"),
                **tokenizer.special_tokens_map,
            )
        except (TemplateError, TypeError) as error:
            roles = ", ".join(turn["role"] for turn in turns)
            raise InputError(
                f"The chat template of {self._config.model!r} rejects a chat of {roles}: {error}. "
                "Change such chats, or use a model whose template accepts them."
            ) from None
        (text,), marked = result
        return Rendered(text, marked[0] if marked else [])
