"""Start and stop a vLLM server that only this process can reach."""

import asyncio
import logging
import os
import shutil
import signal
import subprocess
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

from router_core.backbone.config import BackboneConfig
from router_core.backbone.resolve import hub_revision
from router_core.errors import InputError
from router_core.serving.config import VllmConfig
from router_core.serving.vllm_client import VllmClient

logger = logging.getLogger(__name__)


def find_vllm(config: VllmConfig) -> str:
    found = shutil.which(str(Path(config.executable).expanduser()))
    if found is None:
        raise InputError(
            f"There is no vLLM executable {config.executable!r}. Install vLLM, best in an environment of its "
            "own, and name its `vllm` with --vllm-executable or the setting vllm.executable."
        )
    return found


@asynccontextmanager
async def vllm_server(
    config: VllmConfig,
    backbone: BackboneConfig,
    context: int,
    flags: Sequence[str],
    environment: Mapping[str, str],
) -> AsyncIterator[VllmClient]:
    """It listens on a Unix socket in a private folder, so no port bypasses our own API key."""
    with TemporaryDirectory(prefix="funnel-router-") as folder:
        socket, log = Path(folder) / "vllm", Path(folder) / "log"
        revision = hub_revision(backbone)
        command = [
            *(find_vllm(config), "serve", backbone.model, *(("--revision", revision) if revision else ())),
            *("--dtype", backbone.dtype, "--max-model-len", str(context), "--generation-config", "vllm"),
            "--disable-uvicorn-access-log",
            *config.arguments,
            *flags,
            *("--uds", str(socket)),
        ]
        inherited = {name: value for name, value in os.environ.items() if name != "VLLM_API_KEY"}
        logger.info("Starting vLLM. Its log is %s", log)
        with log.open("wb") as output:
            process = subprocess.Popen(
                command,
                env={"VLLM_NO_USAGE_STATS": "1", **inherited, **environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            async with VllmClient(
                "http://vllm", transport=httpx.AsyncHTTPTransport(uds=str(socket), limits=httpx.Limits())
            ) as client:
                while not await client.healthy():
                    if process.poll() is not None:
                        lines = log.read_text(errors="replace").splitlines()
                        raise InputError("\n".join(["vLLM did not start. The end of its log:", *lines[-40:]]))
                    await asyncio.sleep(0.5)
                yield client
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers hold the accelerator's memory
            process.wait()
