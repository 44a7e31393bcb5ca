"""Compile JSON schemas with llguidance, which then says at each step which tokens may follow."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer

from router_core.backbone.prompts import Prompter
from router_core.errors import EngineRefusal, InputError
from router_core.inference.schema_trial import MEMORY_BYTES, SECONDS, Trials
from router_core.inference.schemas import bounded, in_declared_order

# With free white space, a weak model can write spaces until its reply is cut.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_MAX_ITEMS_PER_TOKEN = 4
_SHORT_ERRORS = LLParserLimits(verbose_errors=False)


@dataclass(frozen=True)
class Grammar:
    schema: dict[str, Any]
    """With llguidance's options, so that vLLM compiles it in the same way."""
    _matcher: LLMatcher
    _tokenizer: LLTokenizer
    _stops: list[int]

    def start(self) -> LLMatcher:
        return self._matcher.deep_copy()

    def accepts(self, value: Any) -> bool:
        """An object's keys must be in the order of the schema's properties."""
        matcher = self.start()
        text = json.dumps(value, ensure_ascii=False).encode(errors="replace")
        return matcher.consume_tokens(self._tokenizer.tokenize_bytes(text)) and matcher.is_accepting()

    def check_reply(self, tokens: list[int]) -> None:
        """Raise unless a whole reply of vLLM follows the schema, which an upstream may not enforce."""
        matcher, said = self.start(), [token for token in tokens if token not in self._stops]
        if matcher.consume_tokens(said) and matcher.is_accepting():
            return
        with suppress(ValueError, RecursionError):  # another backend spaces and orders its JSON differently
            if self.accepts(in_declared_order(json.loads(self._tokenizer.decode_bytes(said)), self.schema)):
                return
        raise EngineRefusal(
            "The schema could not be followed. It is too complex, or vLLM was started without the `guidance` "
            "backend for structured outputs."
        )


class Grammars:
    """The compiler for one model's vocabulary. It is safe to use from several threads."""

    def __init__(self, prompter: Prompter, max_reply_tokens: int) -> None:
        self._unreachable, self._stops = _MAX_ITEMS_PER_TOKEN * max_reply_tokens, prompter.stops
        self._tokenizer = from_tokenizer(prompter.tokenizer, eos_token=prompter.stops)

    def compile(self, schema: dict[str, Any], trials: Trials, lenient: bool = False) -> Grammar:
        """With `lenient`, keywords that llguidance lacks are skipped instead of refused."""
        schema = bounded(schema, self._unreachable)
        schema |= {"x-guidance": _SPACING | {"lenient": lenient, "coerce_one_of": lenient}}
        try:
            grammar = LLMatcher.grammar_from_json_schema(schema)
        except ValueError as error:
            raise InputError(f"The schema cannot be enforced: {error}") from None
        if not trials.passes(grammar):
            raise InputError(
                f"The schema is too complex. Its references nest too deeply, or the request's schemas need "
                f"more than {SECONDS} seconds or {MEMORY_BYTES >> 30} GiB to compile."
            )
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_SHORT_ERRORS)
        matcher.compute_bitmask()  # some schemas fail at their first token
        if matcher.is_error():
            raise InputError(f"The schema cannot be enforced: {' '.join(matcher.get_error().split())[:300]}")
        return Grammar(schema, matcher, self._tokenizer, self._stops)

    def token_bytes(self, token: int) -> bytes:
        """A token may hold only part of a character. One that the tokenizer lacks has no bytes."""
        return self._tokenizer.decode_bytes([token]) if token < self._tokenizer.vocab_size else b""
