"""POST /v1/responses.

The items of its body become chat messages. Its reply has items for the thinking, the text and each call.
"""

from collections.abc import Iterator
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import Field

from router_core.serving.answer import Piece, ToolCall
from router_core.serving.api_errors import ApiError, invalid, unsupported
from router_core.serving.question import (
    Json,
    Question,
    RequestBody,
    as_response_format,
    function_of,
    schema_of,
)
from router_core.serving.reply_writer import ReplyWriter, event

_LOGPROBS = "message.output_text.logprobs"
# Clients ask for it to send thinking back, which works here too.
_READABLE_ANYWAY = "reasoning.encrypted_content"
_ECHOED = {"instructions", "max_output_tokens", "metadata", "text", "top_logprobs"}
_PART = {"reasoning": "reasoning_text", "message": "output_text"}


class ResponsesRequest(RequestBody):
    input: str | Annotated[list[Json], Field(max_length=2048)]
    instructions: str | None = None
    max_output_tokens: int | None = Field(default=None, ge=1)
    text: Json | None = None
    include: list[str] | None = None
    truncation: Literal["auto", "disabled"] | None = None
    metadata: dict[str, str] | None = None

    def question(self) -> Question:
        text, include = self.text or {}, {*(self.include or ())}
        if others := include - {_LOGPROBS, _READABLE_ANYWAY}:
            raise unsupported("include", f"Leave out {min(others)!r}.")
        if text.get("verbosity") not in (None, "medium"):
            raise unsupported("text.verbosity")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        return Question(
            self.model,
            system + _messages(items),
            [_as_chat_tool(function_of(tool, "tools")) for tool in self.tools or ()],
            self.choice_of_tools(),
            schema_of(text.get("format"), "text.format"),
            self.sampling(_LOGPROBS in include or bool(self.top_logprobs)),
            self.stops,
            self.max_output_tokens,
            may_drop_turns=self.truncation == "auto",
            messages_field="input",
            schema_field="text.format",
            cache_salt=self.hashed_salt,
            response_format=as_response_format(text.get("format")),
        )


def _as_chat_tool(function: Json) -> Json:
    """Clients fill in every field of this API. The empty ones would only change the prompt."""
    fields = {key: value for key, value in function.items() if key != "type" and value not in (None, False)}
    return {"type": "function", "function": fields}


def _messages(items: list[Json]) -> list[Json]:
    """The thinking, text and calls of one reply are separate items, and become one message."""
    messages: list[Json] = []
    for item in items:
        kind, last = item.get("type") or "message", messages[-1] if messages else {}
        open_reply = last if last.get("role") == "assistant" else None
        if kind == "reasoning":
            thought = _text(item.get("content") or [])
            messages += [{"role": "assistant", "reasoning_content": thought}] if thought else []
        elif kind == "function_call":
            if open_reply is None:
                messages.append(open_reply := {"role": "assistant"})
            call = {
                "id": item.get("call_id"),
                "function": {key: item.get(key) for key in ("name", "arguments")},
            }
            open_reply.setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            messages.append(
                {"role": "tool", "content": _text(item.get("output")), "tool_call_id": item.get("call_id")}
            )
        elif kind != "message":
            raise unsupported(
                "input",
                f"It has an item of type {kind!r}. Send whole items, as with store set to false.",
            )
        elif open_reply and "content" not in open_reply and item.get("role") == "assistant":
            open_reply["content"] = _text(item.get("content"))
        else:
            messages.append({"role": item.get("role"), "content": _text(item.get("content"))})
    return messages


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(
        isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
    ):
        return "\n".join(part["text"] for part in content)
    raise invalid("input", "An item's content must be text, or a list of text parts.")


class ResponsesWriter(ReplyWriter):
    id_prefix = "resp_"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._numbers = count()
        self._open: str | None = None  # the kind of the item that is being streamed
        self._done = 0  # the number of items before it

    def whole(self) -> Json:
        choice, prompt_tokens = self.choices[0], self.prompt_tokens
        kinds = ["reasoning"] * bool(choice.reasoning) + ["message"] * self._has_message
        cut = choice.finish == "length"
        return self._body("incomplete" if cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [*map(self._item, kinds), *map(_call_item, choice.calls)],
            "usage": {
                "input_tokens": prompt_tokens,
                "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": self.tokens,
                "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
                "total_tokens": prompt_tokens + self.tokens,
            },
        }

    def opening(self) -> str:
        return "".join(
            self._event(name, response=self._body("in_progress")) for name in ("created", "in_progress")
        )

    def news(self, number: int, piece: Piece) -> str:
        events = [*self._text("reasoning", piece.reasoning)] if piece.reasoning else []
        if piece.content or (piece.finish and self._has_message and self._open != "message"):
            events += self._text("message", piece.content, logprobs=self.logprobs(piece.logprobs))
        if piece.finish:
            events += self._close()
        for call in piece.calls:
            events += self._call(call)
        return "".join(events)

    def closing(self) -> str:
        response = self.whole()
        return self._event(response["status"], response=response)

    def failure(self, error: ApiError) -> str:
        reason = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        return self._event("failed", response=self._body("failed") | {"error": reason})

    @property
    def _has_message(self) -> bool:
        return bool(self.choices[0].content or not self.choices[0].calls)

    def _text(self, kind: str, text: str, **fields: Any) -> Iterator[str]:
        if self._open != kind:
            yield from self._close()
            self._open, item = kind, self._item(kind)
            empty = item["content"][0] | {"text": ""} | ({"logprobs": []} if kind == "message" else {})
            yield self._item_event("added", item | {"status": "in_progress", "content": []})
            yield self._part_event("content_part.added", part=empty)
        yield self._part_event(f"{_PART[kind]}.delta", delta=text, **fields)

    def _close(self) -> Iterator[str]:
        if self._open:
            item = self._item(self._open)
            (part,) = item["content"]
            own = {key: part[key] for key in ("text", "logprobs") if key in part}
            yield self._part_event(f"{part['type']}.done", **own)
            yield self._part_event("content_part.done", part=part)
            yield self._item_event("done", item)
            self._open, self._done = None, self._done + 1

    def _call(self, call: ToolCall) -> Iterator[str]:
        item = _call_item(call)
        place = {"item_id": item["id"], "output_index": self._done}
        yield self._item_event("added", item | {"status": "in_progress", "arguments": ""})
        yield self._event("function_call_arguments.delta", **place, delta=call.arguments)
        yield self._event("function_call_arguments.done", **place, name=call.name, arguments=call.arguments)
        yield self._item_event("done", item)
        self._done += 1

    def _item(self, kind: str) -> Json:
        choice = self.choices[0]
        if kind == "reasoning":
            content = [{"type": _PART[kind], "text": choice.reasoning}]
            return {"id": f"rs_{self.id}", "type": kind, "summary": [], "content": content}
        part = {"type": _PART[kind], "text": choice.content, "annotations": []}
        return {
            "id": f"msg_{self.id}",
            "type": kind,
            "role": "assistant",
            "status": "incomplete" if choice.finish == "length" else "completed",
            "content": [part | {"logprobs": self.logprobs(choice.logprobs)}],
        }

    def _body(self, status: str) -> Json:
        question = self.prepared.question
        return {
            "id": self.public_id,
            "object": "response",
            "created_at": self.created,
            "status": status,
            **self.origin,
            **self.request.model_dump(include=_ECHOED),
            "temperature": question.sampling.temperature,
            "top_p": question.sampling.top_p,
            "tools": self.request.tools or [],
            "tool_choice": self.request.tool_choice or "auto",
            "parallel_tool_calls": self.request.parallel_tool_calls is not False,
            "truncation": "auto" if question.may_drop_turns else "disabled",
            "store": False,
            "error": None,
            "incomplete_details": None,
            "output": [],
        }

    def _item_event(self, stage: str, item: Json) -> str:
        return self._event(f"output_item.{stage}", output_index=self._done, item=item)

    def _part_event(self, name: str, **fields: Any) -> str:
        item_id = f"{'msg' if self._open == 'message' else 'rs'}_{self.id}"
        return self._event(name, item_id=item_id, output_index=self._done, content_index=0, **fields)

    def _event(self, name: str, /, **fields: Any) -> str:
        kind = f"response.{name}"
        return event({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)


def _call_item(call: ToolCall) -> Json:
    return {
        "id": f"fc_{call.id.removeprefix('call_')}",
        "type": "function_call",
        "status": "completed",
        "call_id": call.id,
        "name": call.name,
        "arguments": call.arguments,
    }
