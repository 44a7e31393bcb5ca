"""`funnel-router convert`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from flows.commands import options as opt
from flows.commands.console import loading_libraries
from router_core.bundle.folder import Bundle
from router_core.errors import InputError


def convert(
    bundle: opt.BundlePath,
    to: Annotated[
        Literal["merged", "gguf"],
        Option(help="A plain transformers model with one expert in it, or files for llama.cpp and Ollama."),
    ],
    out: Annotated[str, Option(metavar="DIR", help="The new folder to write.")],
    expert: Annotated[
        str | None, Option(metavar="NAME", help="The expert. Default: the only one, or for gguf all of them.")
    ] = None,
    model: opt.BaseCopy = None,
    llama_cpp: Annotated[
        str | None,
        Option(metavar="DIR", help="llama.cpp's source, for its converters. Default: on the PATH."),
    ] = None,
) -> None:
    """Write a bundle's experts in a form that other programs load."""
    if llama_cpp and to != "gguf":
        raise InputError("--llama-cpp is for --to gguf.")
    if "://" in out:
        raise InputError(f"--out takes a local folder, not {out!r}.")
    opened = Bundle.open(bundle)
    with loading_libraries():
        from router_core.conversion.gguf import write_gguf
        from router_core.conversion.merged import write_merged

    if to == "merged":
        write_merged(opened, Path(out), expert, model)
    else:
        write_gguf(opened, Path(out), expert, model, llama_cpp)
