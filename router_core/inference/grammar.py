"""Compile JSON schemas with llguidance, which then says at each step which tokens may follow."""

import json
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer

from router_core.backbone.prompts import Prompter
from router_core.errors import InputError
from router_core.inference.schemas import with_small_counts

# With free white space, a weak model can write spaces until its reply is cut.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_MAX_ITEMS_PER_TOKEN = 4


@dataclass(frozen=True)
class Grammar:
    schema: dict[str, Any]
    """With llguidance's options, so that vLLM compiles it in the same way."""
    _matcher: LLMatcher
    _tokenizer: LLTokenizer

    def start(self) -> LLMatcher:
        return self._matcher.deep_copy()

    def accepts(self, value: Any) -> bool:
        """An object's keys must be in the order of the schema's properties."""
        matcher = self.start()
        text = json.dumps(value, ensure_ascii=False).encode(errors="replace")
        return matcher.consume_tokens(self._tokenizer.tokenize_bytes(text)) and matcher.is_accepting()


class Grammars:
    """The compiler for one model's vocabulary. It is safe to use from several threads."""

    def __init__(self, prompter: Prompter, max_reply_tokens: int) -> None:
        self._unreachable = _MAX_ITEMS_PER_TOKEN * max_reply_tokens
        self._tokenizer = from_tokenizer(prompter.tokenizer, eos_token=prompter.stops)

    def compile(self, schema: dict[str, Any], lenient: bool = False) -> Grammar:
        """With `lenient`, keywords that llguidance lacks are skipped instead of refused."""
        schema = with_small_counts(schema, self._unreachable)
        schema |= {"x-guidance": _SPACING | {"lenient": lenient, "coerce_one_of": lenient}}
        try:
            matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_json_schema(schema), log_level=0)
        except ValueError as error:
            raise InputError(f"The schema cannot be enforced: {error}") from None
        if matcher.is_error():
            raise InputError(f"The schema cannot be enforced: {' '.join(matcher.get_error().split())[:300]}")
        return Grammar(schema, matcher, self._tokenizer)

    def token_bytes(self, token: int) -> bytes:
        """A token may hold only part of a character. One that the tokenizer lacks has no bytes."""
        return self._tokenizer.decode_bytes([token]) if token < self._tokenizer.vocab_size else b""
