"""Rewrite a chat for a template that lacks a feature. No function here changes its arguments."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from router_core.data.chats import Turn

# What these functions write around tools, calls and results.
TAGS = ("<tools>", "</tools>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
_CALL_FORMAT = 'To call one, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>.'
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


def as_openai_tools(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Templates expect each function's schema inside a wrapper, which many data sets leave out."""
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def with_tools_in_system_turn(
    turns: list[Turn], tools: list[dict[str, Any]], explain_calls: bool
) -> list[Turn]:
    listed = [_json(tool["function"]) for tool in tools]
    lines = ["You can call these functions:", "<tools>", *listed, "</tools>", *[_CALL_FORMAT] * explain_calls]
    text = "\n".join(lines)
    if turns[0]["role"] == "system":
        return [turns[0] | {"content": f"{turns[0]['content']}\n\n{text}"}, *turns[1:]]
    return [{"role": "system", "content": text}, *turns]


def with_calls_as_text(turns: list[Turn]) -> list[Turn]:
    """In the tags of Hermes and Qwen. The results of one step become one user turn."""
    written: list[Turn] = []
    for before, turn in zip([{"role": ""}, *turns], turns, strict=False):
        if turn["role"] == "tool":
            earlier = [written.pop()["content"]] if before["role"] == "tool" else []
            result = f"<tool_response>{turn['content']}</tool_response>"
            turn = {"role": "user", "content": "\n".join([*earlier, result])}
        elif calls := turn.get("tool_calls"):
            tags = [f"<tool_call>{_json(call['function'])}</tool_call>" for call in calls]
            turn = _with_text_for_calls(turn, "\n".join(filter(None, [turn["content"], *tags])))
        written.append(turn)
    return written


def with_parallel_calls_joined(turns: list[Turn], write_call: Callable[[Turn], str]) -> list[Turn]:
    """For a template that takes one call per turn. Llama's parsers split at the semicolon."""
    return [
        _with_text_for_calls(turn, "; ".join(map(write_call, turn["tool_calls"])))
        if len(turn.get("tool_calls", ())) > 1
        else turn
        for turn in turns
    ]


def with_call_ids(turns: list[Turn], short: bool) -> Iterator[Turn]:
    """Give calls and results the ids that they lack. Mistral's templates take only `short` ones."""

    def usable(given: str) -> str:
        return _short_id(given) if short and not _SHORT_ID.fullmatch(given) else given

    waiting: list[str] = []
    for place, turn in enumerate(turns):
        if calls := turn.get("tool_calls"):
            waiting = [usable(str(c.get("id") or _short_id(f"{place} {n}"))) for n, c in enumerate(calls)]
            turn = turn | {"tool_calls": [c | {"id": name} for c, name in zip(calls, waiting, strict=True)]}
        elif turn["role"] == "tool":
            given, next_in_order = turn.get("tool_call_id"), waiting.pop(0) if waiting else _short_id("")
            turn = turn | {"tool_call_id": usable(str(given)) if given else next_in_order}
        yield turn


def with_calls_as_sent(turns: list[Turn]) -> Iterator[Turn]:
    """As in OpenAI's API, which DeepSeek's templates follow: arguments are text, and no content is null."""
    for turn in turns:
        if calls := turn.get("tool_calls"):
            functions = (c["function"] | {"arguments": _json(c["function"]["arguments"])} for c in calls)
            calls = [call | {"function": function} for call, function in zip(calls, functions, strict=True)]
            turn = turn | {"content": None, "tool_calls": calls}
        yield turn


def with_system_turns_merged(turns: list[Turn]) -> list[Turn]:
    """Put the text of each system turn at the start of the next user turn, or else into one of its own."""
    merged, system_texts = [], []
    for turn in turns:
        if turn["role"] == "system":
            system_texts.append(turn["content"])
        elif turn["role"] == "user":
            merged.append(turn | {"content": "\n\n".join([*system_texts, turn["content"]])})
            system_texts = []
        else:
            merged.append(turn)
    return merged + [{"role": "user", "content": text} for text in system_texts]


def with_alternating_turns(turns: list[Turn]) -> list[Turn]:
    """Join neighbouring text turns of one speaker."""
    joined: list[Turn] = []
    for turn in turns:
        same = joined and joined[-1]["role"] == turn["role"] != "tool"
        if same and "tool_calls" not in joined[-1] | turn:
            turn = turn | {"content": f"{joined.pop()['content']}\n\n{turn['content']}"}
        joined.append(turn)
    return joined


def without_reasoning(turn: Turn) -> Turn:
    return {key: value for key, value in turn.items() if key != "reasoning_content"}


def _with_text_for_calls(turn: Turn, text: str) -> Turn:
    return {key: value for key, value in turn.items() if key != "tool_calls"} | {"content": text}


def _short_id(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:9]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
