"""Bring a chat's tools, calls and results into the one shape that chat templates expect."""

from dataclasses import replace
from typing import Any

from router_core.data.calls import function_names, is_call
from router_core.data.cells import as_json, ignore_hint, nested, structure
from router_core.data.chats import Turn
from router_core.data.json_files import decoded
from router_core.data.tool_tags import Tool, split_calls, split_results, split_tools
from router_core.data.turns import Entry, assistant_turn, joined
from router_core.data.vendors import translated
from router_core.errors import InputError


def read_tools(value: Any) -> list[Tool]:
    if value is None:
        return []
    found = structure(value)
    tools = [*map(structure, [found] if isinstance(found, dict) and found else nested("tools", value, list))]
    known = [translated("tool", tool) or tool for tool in tools]
    tools = [
        tool for own in known for tool in (own.get("several", [own]) if isinstance(own, dict) else [own])
    ]
    for tool in tools:
        if not isinstance(tool, dict) or not function_names(tool):
            raise InputError(
                f"each item of tools must be a function with a `name`, not {as_json(tool)[:80]}. "
                + ignore_hint("tools")
            )
    return tools


def with_listed_tools(entries: list[Entry], tools: list[Tool]) -> tuple[list[Entry], list[Tool]]:
    """Move the tools that system prompts list to `tools`."""
    kept = []
    for entry in entries:
        if entry.role == "system":
            text = entry.turn["content"]
            glaive = text.startswith("SYSTEM:") or any("<functioncall>" in e.turn["content"] for e in entries)
            text, listed = split_tools(text, glaive)
            known = _names(tools)
            tools = tools + [tool for tool in listed if function_names(tool)[0] not in known]
            kept += [replace(entry, turn=entry.turn | {"content": text})] if text else []
        else:
            kept.append(entry)
    return kept, tools


def with_calls(entries: list[Entry], tools: list[Tool], bare_calls: bool) -> list[Entry]:
    """Parse the calls and results in the turns' text. With `bare_calls`, bare JSON can be a call too."""
    done: list[Entry] = []
    expected = bool(tools) or any(map(_shows_tool_use, entries))
    for entry in entries:
        last = done[-1] if done else None
        if entry.role == "assistant":
            entry = replace(entry, turn=_with_calls(entry.turn, tools, bare_calls, expected))
            if last and last.role == "assistant" and "tool_calls" in entry.turn:
                done.pop()
                entry = replace(entry, turn=_merged(last.turn, entry.turn), flag=last.flag or entry.flag)
            done.append(entry)
        elif entry.role == "tool" or (last and (last.role == "tool" or "tool_calls" in last.turn)):
            done += [replace(entry, turn=turn) for turn in _results(entry.turn)]
        else:
            done.append(entry)
    return done


def _shows_tool_use(entry: Entry) -> bool:
    text = entry.turn["content"]
    if entry.role == "system":
        return "tool_call" in text or "functioncall" in text
    return entry.role == "tool" or bool(split_results(text)[0])


def _names(tools: list[Tool]) -> set[str]:
    return {name for tool in tools for name in function_names(tool)}


def _with_calls(turn: Turn, tools: list[Tool], bare_calls: bool, expected: bool) -> Turn:
    prose, calls = split_calls(turn["content"], expected)
    if not calls and tools and bare_calls and is_call(found := decoded(prose)):
        listed = found if isinstance(found, list) else [found]
        # {"name": "Ada"} is a record, unless a tool has that name.
        if set(function_names(listed)) <= _names(tools) or all(
            call.keys() - {"name", "id", "type"} for call in listed
        ):
            prose, calls = "", listed
    if not calls:
        return turn
    # Some exports keep the tagged text beside the parsed calls.
    return assistant_turn(prose, turn.get("reasoning_content", ""), turn.get("tool_calls", calls))


def _merged(first: Turn, second: Turn) -> Turn:
    return assistant_turn(
        joined(first["content"], second["content"]),
        joined(first.get("reasoning_content", ""), second.get("reasoning_content", "")),
        first.get("tool_calls", []) + second["tool_calls"],
    )


def _results(turn: Turn) -> list[Turn]:
    results, rest = split_results(turn["content"])
    if not results:
        return [turn]
    own = turn if turn["role"] == "tool" and len(results) == 1 else {"role": "tool"}
    return [own | {"content": result} for result in results] + ([turn | {"content": rest}] if rest else [])
