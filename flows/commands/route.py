"""`funnel-router route`."""

import json
import sys
from typing import Annotated

from typer import Argument, Option

from flows.commands import options as opt
from flows.commands.console import loading_libraries
from flows.commands.output import json_text
from router_core import InputError, Sample
from router_core.bundle.folder import Bundle


def route(
    bundle: opt.BundlePath,
    texts: Annotated[list[str] | None, Argument(help="Prompts. Default: one per line on stdin.")] = None,
    model: opt.BaseCopy = None,
    device: opt.Device = "auto",
    dtype: opt.Dtype = "auto",
    min_confidence: opt.MinConfidence = 0.0,
    chats: Annotated[
        bool,
        Option("--chats", help="Each prompt is JSON: a list of messages, or an object with those and tools."),
    ] = False,
    route_turns: opt.RouteTurns = None,
) -> None:
    """Show which expert each prompt goes to, as one JSON line per prompt."""
    opened = Bundle.open(bundle).with_turns(route_turns)
    with loading_libraries():
        from router_core.inference.loaded import LoadedBundle
        from router_core.inference.router import Router

    router = Router(LoadedBundle(opened, model, device, dtype, min_confidence, generates=False))
    try:
        for text in texts or (line.rstrip("\r\n") for line in sys.stdin if line.strip()):
            (found,) = router.route([_read_chat(text) if chats else text])
            print(json_text({"prompt": text, **found.as_json()}), flush=True)
    except UnicodeError as error:
        raise InputError(f"A prompt is not UTF-8 text ({error}).") from None


def _read_chat(text: str) -> Sample:
    from router_core.inference.chat import as_sample, split_chat

    try:
        chat = json.loads(text)
    except ValueError as error:
        raise InputError(
            f"With --chats, a prompt must be JSON, but {text[:60]!r} is not ({error})."
        ) from None
    chat = chat if isinstance(chat, dict) else {"messages": chat}
    tools = chat.get("tools") or []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise InputError("A chat's `tools` must be a list of objects.")
    return as_sample(split_chat(chat.get("messages", ())), tools)
