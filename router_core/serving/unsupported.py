"""The options of OpenAI's and vLLM's APIs that no engine here honours."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from router_core.serving.api_errors import unsupported

logger = logging.getLogger(__name__)

_OF_ONE_API = [
    *("logprobs", "max_completion_tokens", "max_tokens", "messages", "n", "response_format"),
    *("include", "input", "instructions", "max_output_tokens", "text", "truncation"),
]
# Each with the values that ask for nothing. Those are accepted, as is null.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    # OpenAI's
    **dict.fromkeys(["audio", "conversation", "image", "moderation", "previous_response_id", "prompt"], ()),
    **dict.fromkeys(["max_tool_calls", "reasoning_effort", "web_search_options"], ()),
    **dict.fromkeys(["background", "store"], (False,)),
    **dict.fromkeys(["context_management", "functions"], ([],)),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "reasoning": ({},),
    "service_tier": ("auto", "default"),
    "verbosity": ("medium",),
    # vLLM's
    **dict.fromkeys(["allowed_token_ids", "chat_template", "prompt_logprobs", "repetition_detection"], ()),
    **dict.fromkeys(["structured_outputs", "thinking_token_budget", "truncate_prompt_tokens"], ()),
    **dict.fromkeys(["guided_choice", "guided_grammar", "guided_json", "guided_regex"], ()),
    **dict.fromkeys(["add_special_tokens", "continue_final_message", "echo", "ignore_eos"], (False,)),
    **dict.fromkeys(["include_stop_str_in_output", "use_beam_search", "watermarking"], (False,)),
    **dict.fromkeys(["return_prompt_text", "return_token_ids", "return_tokens_as_token_ids"], (False,)),
    **dict.fromkeys(["add_generation_prompt", "include_reasoning", "skip_special_tokens"], (True,)),
    **dict.fromkeys(["bad_words", "documents", "logprob_token_ids", "stop_token_ids"], ([],)),
    **dict.fromkeys(["min_tokens", "priority"], (0,)),
    **dict.fromkeys(["best_of", "length_penalty"], (1,)),
    **dict.fromkeys(["chat_template_kwargs", "kv_transfer_params", "vllm_xargs"], ({},)),
    "continuous_usage_stats": (False,),
    "spaces_between_special_tokens": (True,),
    **dict.fromkeys(_OF_ONE_API, ()),
    "n": (1,),
    "logprobs": (False,),
}
# Labels and hints. No reply's text depends on them.
_HARMLESS = {
    *("metadata", "prediction", "request_id", "safety_identifier", "session_id", "user"),
    *(
        "include_obfuscation",
        "include_usage",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
    ),
}
_THINKING = "Whether experts think is set when they are trained."
_STATELESS = "Nothing is stored, so send the whole conversation each time."
_ADVICE = {
    **dict.fromkeys(_OF_ONE_API, "Only one of /v1/chat/completions and /v1/responses has it."),
    **dict.fromkeys(["reasoning", "reasoning_effort", "chat_template_kwargs"], _THINKING),
    **dict.fromkeys(["background", "conversation", "previous_response_id", "store"], _STATELESS),
    **dict.fromkeys(["functions", "function_call"], "Use tools and tool_choice."),
    **dict.fromkeys(["guided_json", "structured_outputs"], "Use response_format."),
}
_MAX_WARNINGS = 100


class OtherOptions:
    """Checks the fields of a request that the server does not read."""

    def __init__(self, thinking: bool, ignored: Sequence[str]) -> None:
        true_anyway: dict[str, tuple[Any, ...]] = {
            "chat_template_kwargs": ({}, {"enable_thinking": thinking})
        }
        if not thinking:
            true_anyway |= {"reasoning_effort": ("none",), "reasoning": ({}, {"effort": "none"})}
        self._accepted, self._silent = UNSUPPORTED | true_anyway, {*_HARMLESS, *ignored}
        self._warned: set[str] = set()

    def check(self, options: Mapping[str, Any]) -> None:
        for name, value in options.items():
            if value is None or name in self._silent:
                continue
            if isinstance(value, dict):
                value = {key: item for key, item in value.items() if item is not None}
            if name in self._accepted:
                if value not in self._accepted[name]:
                    raise unsupported(name, _ADVICE.get(name, ""))
            elif name[:80] not in self._warned and len(self._warned) < _MAX_WARNINGS:
                self._warned.add(name[:80])  # proxies add fields of their own, and vLLM accepts them too
                logger.warning("A request has the unknown option %r, which is ignored.", name[:80])
