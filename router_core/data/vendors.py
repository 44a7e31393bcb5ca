"""Translate each vendor's format into OpenAI's chat format. To add one, write a function for `FORMATS`.

The function gets one object and its place. It returns the translation, or None if the object is not of its
format. What no function translates is read as OpenAI's, or refused.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, Literal

from pydantic.alias_generators import to_camel

from router_core.data.cells import as_text, folded_name, is_blank, structure
from router_core.data.rows import NoSample

Json = dict[str, Any]
# A request becomes a row with `messages`, `system` and `tools`. A response becomes `turns` and their `end`.
Place = Literal["request", "response", "turn", "block", "tool"]

# The keys under which proxies, batch jobs and tracing tools keep a request and its response.
_REQUESTS = {"request", "requestbody", "body", "params", "responsescreateparams", "inputbodyjson"}
_REQUESTS |= {"input", "prompt", "query", "question"}
_RESPONSES = {
    "response",
    "responsebody",
    "body",
    "result",
    "outputbodyjson",
    "output",
    "completion",
    "answer",
}
_OWN_KEYS = ["contents", "systemInstruction", "config", "toolConfig", "instructions", "tool_definitions"]
_OWN_KEYS += ["choices", "candidates"]
_OF_A_REQUEST = ("messages", "input", "system", "tools", "functions")
_SPELLINGS = {folded_name(key): key for key in (*_OWN_KEYS, *_OF_A_REQUEST, "output")}
_STORED = ("previous_response_id", "cachedContent", "cached_content")
_WHOLE = {"none", "stop", "end_turn", "stop_sequence", "eos", "eos_token", "completed"}
_WHOLE |= {"tool_calls", "function_call", "tool_use"}
_camel = lru_cache(maxsize=1024)(to_camel)


def _chat_completions(place: Place, node: Json) -> Json | None:
    match place, node:
        case "response", {"choices": [{"message": dict(turn)} as choice, *_]}:
            return {"turns": [{"role": "assistant"} | turn], "end": choice.get("finish_reason")}
        case "response", {"error": {"message": str()}} if node.keys() <= {"error", "type", "request_id"}:
            return {"turns": [], "end": "error"}
    return None


def _responses(place: Place, node: Json) -> Json | None:
    match place, node:
        case "request", {"instructions": text, **rest} if "input" in node and "system" not in node:
            return rest | {"system": text}
        case "response", {"object": "response", "output": list(items)}:
            return {"turns": items, "end": node.get("status")}
        case "response", {"output": [{"type": "message" | "reasoning" | "function_call"}, *_] as items}:
            return {"turns": items, "end": node.get("status")}
        case "turn", {"type": "reasoning", "summary": list(summary)}:
            thoughts = [*map(_thought, node.get("content") or summary)]
            return _reply(thoughts or [{"type": "redacted_thinking"}])
        case "turn", {"type": "function_call", "name": name} if "role" not in node:
            return _reply([_call(node.get("call_id"), name, node.get("arguments"))])
        case "turn", {"type": "function_call_output", "output": output}:
            return {"role": "user", "content": [_result(node.get("call_id"), output)]}
        case "tool", {"type": "function", "name": name}:
            return _tool(name, node.get("description"), node.get("parameters"))
    return None


def _anthropic(place: Place, node: Json) -> Json | None:
    match place, node:
        case "response", {"role": "assistant", "content": content, "stop_reason": end}:
            return {"turns": [_reply(content)], "end": end}
        case "response", {"type": "succeeded", "message": dict(message)}:  # a batch's result
            return _anthropic(place, message)
        case "tool", {"name": name, "input_schema": schema}:
            return _tool(name, node.get("description"), schema)
    return None


def _bedrock(place: Place, node: Json) -> Json | None:
    match place, node:
        case "request", {"toolConfig": {"tools": list(tools)}, **rest}:
            return rest | {"tools": [t for t in tools if not (isinstance(t, dict) and t.get("cachePoint"))]}
        case "response", {"output": {"message": dict(turn)}}:
            return {"turns": [turn], "end": node.get("stopReason")}
        case "block", {"toolUse": {"name": name} as use}:
            return _call(use.get("toolUseId"), name, use.get("input"))
        case "block", {"toolResult": {"content": list(blocks)} as result}:
            return _result(result.get("toolUseId"), [*map(_bedrock_result, blocks)])
        case "block", {"reasoningContent": {"reasoningText": {"text": text}}}:
            return {"type": "thinking", "text": text}
        case "block", {"reasoningContent": {"redactedContent": _}}:
            return {"type": "redacted_thinking"}
        case "block", {"guardContent": {"text": {"text": text}}}:
            return {"text": text}
        case "block", {"citationsContent": {"content": [{"text": text}]}}:
            return {"text": text, "type": "text", "citations": []}
        case "block", {"cachePoint": dict()}:
            return {"text": ""}
        case "tool", {"toolSpec": {"name": name, "inputSchema": {"json": schema}} as spec}:
            return _tool(name, spec.get("description"), schema)
    return None


def _gemini(place: Place, node: Json) -> Json | None:
    """Its Python library writes the same keys with underscores."""
    match place, {_camel(key): value for key, value in node.items()}:
        case "request", {"contents": [{"parts": _}, *_] as turns} as own:
            own |= own["config"] if isinstance(own.get("config"), dict) else {}
            system = own.get("systemInstruction", own.get("system_instruction"))
            read = ("contents", "systemInstruction", "config")
            return {key: value for key, value in node.items() if _camel(key) not in read} | {
                "messages": turns,
                "system": system.get("parts", system) if isinstance(system, dict) else system,
                "tools": own.get("tools"),
            }
        case "response", {"candidates": [dict(first), *_]} if first.keys() & {"content", "finishReason"}:
            end = first.get("finishReason", first.get("finish_reason"))
            content = first["content"] if isinstance(first.get("content"), dict) else None
            return {"turns": [_reply(content.get("parts", content))] if content else [], "end": end}
        case "turn", {"parts": list(parts)} if "content" not in node:
            return {"role": "user", "content": parts} | {k: v for k, v in node.items() if k != "parts"}
        case "block", {"functionCall": {"name": name} as call}:
            return _call(call.get("id"), name, call.get("args"))
        case "block", {"functionResponse": {"response": response} as result} if not result.get("parts"):
            return _result(result.get("id"), as_text(response))
        case "block", {"text": text, "thought": bool(is_thought)} if "type" not in node:
            return {"type": "thinking" if is_thought else "text", "text": text}
        case "block", {"text": text, "thoughtSignature": _}:
            return {"text": text}
        case "block", {"inlineData": _} | {"fileData": _}:
            return {"type": "file"}
        case "tool", {"functionDeclarations": [dict(), *_] as functions}:
            return {"several": [*map(_gemini_tool, functions)]}
    return None


def _azure(place: Place, node: Json) -> Json | None:
    match place, node:
        case "request", {"tool_definitions": list(tools), **rest} if "tools" not in node:
            return rest | {"tools": [{"type": "function"} | t if isinstance(t, dict) else t for t in tools]}
        case "block", {"type": "tool_call", "tool_call": {"function": {"name": name} as function} as call}:
            return _call(call.get("id"), name, function.get("arguments"))
        case "block", {"type": "tool_call", "tool_call_id": id, "name": name}:
            return _call(id, name, node.get("arguments"))
        case "block", {"type": "tool_result", "tool_result": result}:
            return _result(node.get("tool_call_id"), as_text(result))
    return None


FORMATS: tuple[Callable[[Place, Json], Json | None], ...] = (
    _chat_completions,
    _responses,
    _anthropic,
    _bedrock,
    _gemini,
    _azure,
)


def translated(place: Place, value: Any) -> Json | None:
    if not isinstance(value, dict):
        return None
    node = {key: item for key, item in value.items() if item is not None}
    return _first(adapter(place, node) for adapter in FORMATS)


def as_chat(row: Json, with_response: bool = True) -> Json:
    """A row with a request, and perhaps its response, in our own columns. Any other row is returned as it is.

    Only a response is learned, because each request of a log repeats the chat's earlier replies.
    """
    spelled, names = _vendor_keys(tuple(row))
    own = dict(zip(spelled, row.values(), strict=True)) if names else row
    cells = {key: structure(own[key]) for key in names}
    if not any(isinstance(value, list | dict) for value in cells.values()) and "instructions" not in own:
        return row
    done = _with_request(own, cells)
    for key in filter(done.__contains__, names if with_response else ()):
        flat = {name: row[name] for name in ("status", "stopReason") if name in row} | {key: cells[key]}
        inside = _response_in(cells[key]) if folded_name(key) in _RESPONSES else None
        if response := inside or translated("response", flat):
            if (end := str(response.get("end")).lower()) not in _WHOLE or not response["turns"]:
                raise NoSample(f"the reply is not whole: it ended with {end[:40]!r}.")
            done = _without(done, key) | {"completion": [*map(_as_turn, response["turns"])]}
            return _without(done, "messages") | {"prompt": done["messages"]} if "messages" in done else done
    return row if done is own else done


def _as_turn(item: Any) -> Json:
    """An item that is no turn becomes a block, which is then refused by its name."""
    has_role = isinstance(item, dict) and "role" in item
    return translated("turn", item) or ({"content": None} | item if has_role else _reply([item]))


def _reply(blocks: Any) -> Json:
    return {"role": "assistant", "content": blocks}


def _with_request(row: Json, cells: Json) -> Json:
    for key, value in cells.items():
        if "messages" not in row and folded_name(key) in _REQUESTS and (request := _request_in(value)):
            return _without(row, key) | request
    own = {key: value for key, value in cells.items() if key in _OWN_KEYS}
    found = translated("request", row | own)
    if found or "input" in row:
        _check_whole(row)
    return found or row


def _request_in(value: Any) -> Json | None:
    """Without its options, such as `temperature` or `metadata`, which are not the row's columns."""
    if not isinstance(value, dict):
        return None
    request = translated("request", value) or value
    if not (isinstance(request.get("messages"), list) or isinstance(request.get("input"), list | str)):
        return _first(_request_in(item) for key, item in value.items() if folded_name(key) in _REQUESTS)
    _check_whole(value)
    return {key: request[key] for key in _OF_A_REQUEST if request.get(key) is not None}


def _response_in(value: Any) -> Json | None:
    inner = value.items() if isinstance(value, dict) else ()
    found = translated("response", value)
    return found or _first(_response_in(item) for key, item in inner if folded_name(key) in _RESPONSES)


def _check_whole(request: Json) -> None:
    if stored := [key for key in _STORED if not is_blank(request.get(key))]:
        raise NoSample(f"its earlier turns are not in the row, but with the vendor (`{stored[0]}`).")


@lru_cache(maxsize=1024)
def _vendor_keys(keys: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """A row's keys as the vendors spell them, and those of them that may hold a request or a response."""
    spelled = [_SPELLINGS.get(folded_name(key), key) for key in keys]
    names = [key for key in spelled if key in _OWN_KEYS or folded_name(key) in _REQUESTS | _RESPONSES]
    return spelled, names if len({*spelled}) == len(keys) else []


def _first(found: Iterable[Json | None]) -> Json | None:
    return next(filter(None, found), None)


def _without(row: Json, key: str) -> Json:
    return {name: value for name, value in row.items() if name != key}


def _call(id: Any, name: Any, arguments: Any) -> Json:
    return {"type": "tool_call", "value": {"id": id, "name": name, "arguments": arguments}}


def _result(id: Any, content: Any) -> Json:
    return {"type": "tool_result", "tool_use_id": id, "content": content}


def _tool(name: Any, description: Any, parameters: Any) -> Json:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def _thought(part: Any) -> Any:
    is_text = isinstance(part, dict) and part.get("type") in ("summary_text", "reasoning_text")
    return part | {"type": "thinking"} if is_text else part


def _bedrock_result(block: Any) -> Any:
    match block:
        case {"text": str(text)}:
            return {"type": "text", "text": text}
        case {"json": value}:
            return {"type": "text", "text": as_text(value)}
    return {"type": "unknown"} | block if isinstance(block, dict) else block


def _gemini_tool(function: Any) -> Any:
    if not isinstance(function, dict):
        return function
    schema = _first(map(function.get, ("parameters", "parametersJsonSchema", "parameters_json_schema")))
    return _tool(function.get("name"), function.get("description"), _with_lower_types(schema))


def _with_lower_types(schema: Any) -> Any:
    if isinstance(schema, dict):
        return {
            key: item.lower() if key == "type" and isinstance(item, str) else _with_lower_types(item)
            for key, item in schema.items()
        }
    return [*map(_with_lower_types, schema)] if isinstance(schema, list) else schema
