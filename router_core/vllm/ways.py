"""Choose where `--engine vllm` routes: inside vLLM's prefill, or outside it, in this process."""

import logging
import re
import subprocess
from typing import Literal

from router_core.backbone.architecture import Architecture
from router_core.bundle.folder import Bundle
from router_core.errors import InputError
from router_core.vllm.config import VllmConfig
from router_core.vllm.process import find_vllm

logger = logging.getLogger(__name__)

Way = Literal["auto", "inside", "outside"]
TESTED_VERSION = "0.33.0"
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text")
_NOT_INSIDE = re.compile(
    r"-(tp|pp|dp|sc|cc|q)\b|-O"
    r"|--((tensor|pipeline|data).parallel|speculative|enable.lora|compilation|optimiz|quantiz)"
)


def routes_inside(
    wanted: Way, bundle: Bundle, architecture: Architecture, config: VllmConfig, router_has_gpu: bool
) -> bool:
    """Logs the choice and its reason. `router_has_gpu` says whether a GPU has room for it outside."""
    find_vllm(config)
    reason: str | None
    if wanted == "outside":
        reason = "--vllm-routing or --device asks for it"
    elif wanted == "auto" and router_has_gpu:
        reason = "routing inside would turn off torch.compile on the GPU"
    else:
        reason = bundle_obstacle(bundle, architecture) or setup_obstacle(config)
    if reason is None:
        logger.info("Routing inside vLLM's prefill.")
    elif wanted == "inside":
        raise InputError(f"Cannot route inside vLLM, because {reason}. Use --vllm-routing outside.")
    else:
        logger.info("Routing in this process and generating on a stock vLLM, because %s.", reason)
    return reason is None


def bundle_obstacle(bundle: Bundle, architecture: Architecture) -> str | None:
    """Why this bundle cannot be routed inside vLLM."""
    if bundle.manifest.routing.layer is None:
        return "the bundle routes by an external encoder"
    if not bundle.single_prefill:
        return "the experts differ below the routing layer (experts.regimes is not plugin)"
    return model_obstacle(architecture, bundle.manifest.base.quantization)


def model_obstacle(architecture: Architecture, quantization: str) -> str | None:
    if quantization != "none" or architecture.quantized_with:
        return "the router was trained on the states of a quantised model"
    if architecture.model_type not in FAMILIES:
        return f"our vLLM worker does not support {architecture.model_type} models"
    return None


def setup_obstacle(config: VllmConfig) -> str | None:
    """The worker depends on vLLM's internals, so it runs only in the setups where it was tested."""
    if argument := next(filter(_NOT_INSIDE.match, config.arguments), None):
        return f"our vLLM worker does not support {argument}"
    logger.info("Asking vLLM for its version.")
    result = subprocess.run([find_vllm(config), "--version"], capture_output=True, text=True)
    version = (result.stdout.split() or ["unknown"])[-1]
    if version.partition("+")[0] != TESTED_VERSION:
        return f"our vLLM worker needs vLLM {TESTED_VERSION}, and this one is {version}"
    return None
