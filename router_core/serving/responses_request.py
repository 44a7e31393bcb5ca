"""The body of POST /v1/responses. Its items become chat messages."""

from typing import Annotated, Any, Literal

from pydantic import Field

from router_core.serving.api_errors import invalid, unsupported
from router_core.serving.question import Json, Question, RequestBody, function_of, schema_of

_LOGPROBS = "message.output_text.logprobs"
_PLAIN_ANYWAY = (
    "reasoning.encrypted_content"  # clients ask for it to send thinking back, which works here too
)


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
        if others := include - {_LOGPROBS, _PLAIN_ANYWAY}:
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
