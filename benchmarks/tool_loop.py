"""Run tool loops against a served bundle, through the `openai` client and LangChain, streamed and not.

funnel-router serve BUNDLE
python -m benchmarks.tool_loop CHATS.jsonl [URL]

Each chat is sent up to its first call. A loop is complete if the expert calls a tool without being forced,
and then answers in text once it has the chat's own result.
"""

import json
import operator
import sys
from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from typing import Any

from langchain_openai import ChatOpenAI
from openai import OpenAI

Json = dict[str, Any]
# Takes the messages and the tools. Returns the reply, its text, and the id and name of each call.
Ask = Callable[[list[Any], list[Json]], tuple[Any, str, list[tuple[str, str]]]]
_MAX_TOKENS = 96


def _openai(url: str, stream: bool, messages: list[Any], tools: list[Any]) -> Any:
    completions = OpenAI(base_url=url, api_key="unused").chat.completions
    request: Json = {"model": "auto", "messages": messages, "tools": tools, "max_tokens": _MAX_TOKENS}
    if stream:
        with completions.stream(**request) as events:
            message: Any = events.until_done().current_completion_snapshot.choices[0].message
    else:
        message = completions.create(**request).choices[0].message
    return message, message.content, [(call.id, call.function.name) for call in message.tool_calls or ()]


def _langchain(url: str, stream: bool, messages: list[Any], tools: list[Json]) -> Any:
    settings: Json = {"base_url": url, "api_key": "unused", "model": "auto", "max_tokens": _MAX_TOKENS}
    model = ChatOpenAI(**settings).bind_tools(tools)
    message = reduce(operator.add, model.stream(messages)) if stream else model.invoke(messages)
    return message, message.content, [(call["id"], call["name"]) for call in message.tool_calls]


def _loop(ask: Ask, chat: Json) -> str:
    first = next(place for place, message in enumerate(chat["messages"]) if message.get("tool_calls"))
    before, (gold, result) = chat["messages"][:first], chat["messages"][first : first + 2]
    reply, text, calls = ask(before, chat["tools"])
    if not calls:
        return f"no call: {text!r}"
    results = [result | {"tool_call_id": call_id} for call_id, _ in calls]
    _, text, more = ask([*before, reply, *results], chat["tools"])
    outcome = "no answer" if more or not text else "complete"
    return (
        f"{outcome}: called {calls[0][1]} (gold {gold['tool_calls'][0]['function']['name']}), said {text!r}"
    )


def main(path: str, url: str = "http://127.0.0.1:8000/v1") -> None:
    for number, line in enumerate(Path(path).read_bytes().splitlines(), 1):
        for name, client in (("openai", _openai), ("LangChain", _langchain)):
            for stream in (False, True):
                outcome = _loop(partial(client, url, stream), json.loads(line))
                print(f"Chat {number}, {name}{', streamed' * stream}: {outcome}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
