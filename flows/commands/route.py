"""`funnel-router route`."""

import sys
from dataclasses import asdict
from typing import Annotated

from typer import Argument

from flows.commands import options as opt
from flows.commands.output import json_text
from router_core import InputError


def route(
    bundle: opt.BundlePath,
    texts: Annotated[list[str] | None, Argument(help="Prompts. Default: one per line on stdin.")] = None,
    model: opt.BaseCopy = None,
    device: opt.Device = "auto",
    dtype: opt.Dtype = "auto",
    min_confidence: opt.MinConfidence = 0.0,
) -> None:
    """Show which expert each prompt goes to, as one JSON line per prompt."""
    from router_core import Router

    router = Router.load(bundle, model=model, device=device, dtype=dtype, min_confidence=min_confidence)
    try:
        for text in texts or (line.rstrip("\r\n") for line in sys.stdin if line.strip()):
            print(json_text({"prompt": text, **asdict(router.route(text)[0])}), flush=True)
    except UnicodeError as error:
        raise InputError(f"A prompt is not UTF-8 text ({error}).") from None
