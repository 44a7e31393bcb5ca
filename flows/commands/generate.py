"""`funnel-router generate`."""

import asyncio
import hashlib
import json
import logging
import os
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from flows.commands import options as opt
from flows.commands.console import loading_libraries
from flows.commands.data_options import reads_prompts
from flows.commands.output import json_text
from flows.commands.serve import check_engine
from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import AUTO
from router_core.data.prompts import PromptSource, read_prompts
from router_core.errors import InputError
from router_core.output_files import writing_to
from router_core.vllm.config import VllmConfig

logger = logging.getLogger(__name__)


@reads_prompts
def generate(
    bundle: opt.BundlePath,
    file: opt.DataFile,
    out: Annotated[str, Option(metavar="OUT.jsonl", help="The new file to write, with one line per row.")],
    expert: Annotated[str, Option(metavar="NAME", help="Let this expert answer every row.")] = AUTO,
    engine: opt.Engine = None,
    upstream: opt.Upstream = None,
    model: opt.BaseCopy = None,
    device: opt.Device = "auto",
    dtype: opt.Dtype = "auto",
    max_requests: Annotated[int, Option(min=1, help="The most rows to answer at once.")] = 64,
    max_reply_tokens: opt.MaxReplyTokens = 1024,
    vllm_executable: opt.VllmExecutable = "vllm",
    vllm_arg: opt.VllmArguments = None,
    min_confidence: opt.MinConfidence = 0.0,
    route_turns: opt.RouteTurns = None,
    quantization: opt.Quantization = None,
    **reading: Any,
) -> None:
    """Answer every row of a file. If it is stopped, the same command goes on from there."""
    check_engine(engine, upstream, vllm_arg, quantization)
    _check_new(out)
    opened, source = (
        Bundle.open(bundle).with_turns(route_turns),
        PromptSource.parse({"path": file, **reading}),
    )
    if not (total := sum(1 for _ in read_prompts(source))):
        raise InputError(f"{file} has no rows.")
    # Only a run that would give the same answers finds this one's work.
    job = opened.fingerprint, source.digest(), source.identity(), expert, dtype, max_reply_tokens
    key = hashlib.sha256(repr((*job, min_confidence, quantization)).encode()).hexdigest()[:8]
    path, partial = Path(out), Path(f"{out}.{key}.partial")

    with loading_libraries():
        from router_core.engines import EngineOptions, start_service
        from router_core.inference.prefix_cache import BATCH_CACHE_MB
        from router_core.inference.request import forced_route
        from router_core.progress import progress
        from router_core.serving.batch import resumed, write_answers

    forced_route(opened, expert)
    vllm = VllmConfig(executable=vllm_executable, arguments=vllm_arg or [])
    options = EngineOptions(engine or "transformers", upstream, model, device, dtype, max_reply_tokens, vllm)
    options = replace(
        options, min_confidence=min_confidence, quantization=quantization, cache_mb=BATCH_CACHE_MB
    )

    def write(line: dict[str, Any]) -> None:
        # Half of a surrogate pair has no UTF-8 form, and its backslash form is a JSON escape.
        lines.write(f"{json_text(line)}\n".encode(errors="backslashreplace"))
        lines.flush()
        bar.update()

    async def run() -> None:
        async with start_service(opened, options) as service:
            await write_answers(
                service, expert, max_requests, islice(read_prompts(source), done, None), write
            )

    with writing_to(path, kept=partial.name):
        path.parent.mkdir(parents=True, exist_ok=True)
        with resumed(partial) as (lines, done), progress("answers", total, "row", done) as bar:
            if done:
                logger.info("Going on after row %d of %d.", done, total)
            asyncio.run(run())
            lines.seek(0)
            failed = sum("error" in json.loads(line) for line in lines)
            _check_new(out)
            partial.rename(path)
    logger.info("Wrote %d rows to %s.", total, out)
    if failed:
        logger.warning("%d of them have an `error` and no answer.", failed)


def _check_new(out: str) -> None:
    if "://" in out or not out.lower().endswith((".jsonl", ".ndjson")):
        raise InputError(f"--out takes a local file whose name ends in .jsonl, not {out!r}.")
    if os.path.lexists(out):
        raise InputError(f"{out} exists already. Remove it, or choose another --out.")
