"""Commands that export or use a bundle. None of them starts Prefect."""

import sys
from dataclasses import asdict
from typing import Annotated, Any, Literal

from typer import Argument, Option

from flows.commands import options as opt
from flows.commands.output import json_text, print_records
from flows.commands.reading import reads_data
from router_core import InputError, read_samples
from router_core.bundle.folder import Bundle
from router_core.errors import require
from router_core.experts.config import Regime
from router_core.pooling.config import Representation
from router_core.vllm.config import VllmConfig


def export(
    out: opt.Out,
    workspace: opt.WorkspacePath = "workspace",
    run: Annotated[str | None, Option(help="The study's name.")] = None,
    representation: Representation | None = None,
    layer: int | None = None,
    k: int | None = None,
    regime: Regime | None = None,
    examples: opt.Examples = 0,
) -> None:
    """Write one cell of a study as a bundle. Name only what the study has several of."""
    from flows.export import export as export_cell

    export_cell(
        out,
        workspace,
        run=run,
        representation=representation,
        layer=layer,
        k=k,
        regime=regime,
        examples=examples,
    )


def route(
    bundle: opt.BundlePath,
    texts: Annotated[list[str] | None, Argument(help="Prompts. Default: one a line on stdin.")] = None,
    model: opt.BaseCopy = None,
    device: opt.Device = "auto",
    dtype: opt.Dtype = "auto",
) -> None:
    """Print each prompt's expert as a JSON line."""
    from router_core import Router

    router = Router.load(bundle, model=model, device=device, dtype=dtype)
    try:
        for text in texts or (line.rstrip("\r\n") for line in sys.stdin if line.strip()):
            print(json_text({"prompt": text, **asdict(router.route(text)[0])}), flush=True)
    except UnicodeError as error:
        raise InputError(f"A prompt is not UTF-8 text ({error}).") from None


@reads_data
def evaluate(
    bundle: opt.BundlePath,
    file: opt.DataFile,
    scorer: Annotated[
        str | None,
        Option(metavar="FILE.py:FUNCTION", help="Your own function(sample, answer), giving a number."),
    ] = None,
    format: opt.RowFormat = "table",
    model: opt.BaseCopy = None,
    device: opt.Device = "auto",
    dtype: opt.Dtype = "auto",
    **reading: Any,
) -> None:
    """Score a bundle on every row of a file."""
    samples = read_samples(file, **reading)

    from router_core import Router
    from router_core.evaluation import bundle_scores
    from router_core.evaluation.scoring import score_answer

    score = bundle_scores.load_scorer(scorer) if scorer else score_answer
    rows = bundle_scores.evaluate(
        Router.load(bundle, model=model, device=device, dtype=dtype), samples, score
    )
    print_records(format, rows)


def serve(
    bundle: opt.BundlePath,
    engine: Annotated[
        Literal["transformers", "vllm"] | None, Option(help="Default: transformers, in this process.")
    ] = None,
    upstream: Annotated[
        str | None, Option(metavar="URL", help="Route here, generate on this stock vLLM.")
    ] = None,
    host: str = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    model: opt.BaseCopy = None,
    device: opt.Device = "auto",
    dtype: opt.Dtype = "auto",
    max_requests: Annotated[int, Option(min=1, help="Requests at once; more get 429.")] = 64,
    max_reply_tokens: Annotated[int, Option(min=1, help="The longest reply.")] = 1024,
    vllm_executable: Annotated[str, Option(metavar="PATH", envvar="FUNNEL_ROUTER_VLLM")] = "vllm",
    vllm_arg: Annotated[list[str] | None, Option(help="One more word for `vllm serve`; repeat it.")] = None,
) -> None:
    """Serve a bundle behind an OpenAI-compatible URL. FUNNEL_ROUTER_API_KEY, if set, is its key."""
    if upstream is not None and engine is not None:
        raise InputError("--upstream and --engine are different ways to serve. Give one of them.")
    require("serve", "Serving", "fastapi", "uvicorn", "prometheus_client")
    opened = Bundle.open(bundle)

    from router_core.engines import EngineOptions
    from router_core.serving.server import serve as run_server

    vllm = VllmConfig(executable=vllm_executable, arguments=vllm_arg or [])
    options = EngineOptions(engine or "transformers", upstream, model, device, dtype, max_reply_tokens, vllm)
    run_server(opened, options, host, port, max_requests)
