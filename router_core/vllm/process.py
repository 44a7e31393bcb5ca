"""Start and stop a vLLM server that only this process can reach."""

import asyncio
import logging
import os
import re
import shutil
import subprocess
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from router_core.backbone.config import ModelConfig
from router_core.backbone.resolve import hub_revision
from router_core.errors import EngineError, InputError, Unavailable, install
from router_core.processes import process_group
from router_core.vllm.client import VllmClient
from router_core.vllm.config import VllmConfig

logger = logging.getLogger(__name__)

# FlashInfer's sampler is compiled at start-up, which needs the CUDA toolkit.
_DEFAULTS = {"VLLM_NO_USAGE_STATS": "1", "VLLM_USE_FLASHINFER_SAMPLER": "0"}


def find_vllm(config: VllmConfig) -> str:
    found = shutil.which(str(Path(config.executable).expanduser()))
    if found is None:
        raise Unavailable(
            f"There is no vLLM executable {config.executable!r}. {install('vllm')}, or point "
            "--vllm-executable or the setting vllm.executable to the `vllm` of another environment."
        )
    return found


@asynccontextmanager
async def vllm_server(
    config: VllmConfig,
    model: ModelConfig,
    context: int | None,
    flags: Sequence[str],
    environment: Mapping[str, str],
    watched: bool = True,
) -> AsyncIterator[VllmClient]:
    """Run vLLM on a Unix socket in a private folder, so that no open port bypasses our own API key.

    If vLLM dies and `watched` is true, the `with` block is interrupted with an error. If `watched` is false,
    the errors from its log are shown after the block ends.
    """
    with TemporaryDirectory(prefix="funnel-router-") as folder:
        socket, log = Path(folder) / "vllm", Path(folder) / "log"
        executable, revision, dtype = find_vllm(config), hub_revision(model), str(model.dtype)
        if dtype == "float32" and "--enable-lora" in flags and torch.cuda.device_count():
            logger.warning("vLLM's LoRA kernels need 16 bits on a GPU, so it does not run in float32.")
            dtype = "auto"
        command = [
            *(executable, "serve", model.model, *(("--revision", revision) if revision else ())),
            *("--dtype", dtype, "--generation-config", "vllm"),
            *("--max-model-len", str(context or "auto")),  # auto: as much of the model's as fits in memory
            "--disable-uvicorn-access-log",
            *config.arguments,
            *flags,
            *("--uds", str(socket)),
        ]
        inherited = {name: value for name, value in os.environ.items() if name != "VLLM_API_KEY"}
        # It runs tools of its own environment, such as ninja.
        inherited["PATH"] = os.pathsep.join([str(Path(executable).resolve().parent), *os.get_exec_path()])
        logger.info("Starting vLLM. Its log is %s", log)
        with (
            log.open("wb") as output,
            process_group(
                command,
                grace=30,
                env={**_DEFAULTS, **inherited, **environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            ) as process,
        ):
            async with VllmClient("http://vllm", socket=socket) as client:
                while not await client.healthy():
                    if process.poll() is not None:
                        raise InputError(f"vLLM did not start. {_log_excerpt(log)}")
                    await asyncio.sleep(0.5)
                async with _while_running(process, log) if watched else nullcontext():
                    yield client
                if process.poll() is not None:
                    logger.warning("vLLM stopped early. %s", _log_excerpt(log))


@asynccontextmanager
async def _while_running(process: subprocess.Popen[bytes], log: Path) -> AsyncIterator[None]:
    """Raise an error in the `with` block if vLLM dies, so that a supervisor can restart both processes."""
    deadline = asyncio.timeout(None)

    async def watch() -> None:
        while process.poll() is None:
            await asyncio.sleep(0.5)
        deadline.reschedule(0)

    try:
        async with deadline:
            watching = asyncio.create_task(watch())
            try:
                yield
            finally:
                watching.cancel()
    except (TimeoutError, EngineError):
        if process.poll() is None:
            raise
        raise EngineError(f"vLLM has stopped. {_log_excerpt(log)}") from None


def _log_excerpt(log: Path) -> str:
    """The errors in vLLM's log. The root cause is in a worker's traceback, far above the server's own."""
    text = log.read_text(errors="replace")
    errors = list(dict.fromkeys(re.findall(r"(?<![\w.`])[\w.]*(?:Error|Exception): .*", text)))
    return "\n".join(["From its log:", *(errors[-10:] or text.splitlines()[-40:])])
