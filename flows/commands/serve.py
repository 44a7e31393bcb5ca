"""`funnel-router serve`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from flows.commands import options as opt
from flows.commands.console import loading_libraries
from router_core import InputError
from router_core.bundle.folder import Bundle
from router_core.bundle.hub import locate
from router_core.endpoint.config import EndpointConfig
from router_core.errors import require
from router_core.urls import check_url
from router_core.vllm.config import VllmConfig


def serve(
    bundle: opt.BundlePath,
    engine: opt.Engine = None,
    upstream: opt.Upstream = None,
    host: Annotated[
        str, Option(help="The address to listen on. Beyond loopback it needs an API key, or --no-api-key.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on. 0 picks a free one.")] = 8000,
    model: opt.BaseCopy = None,
    device: opt.Device = "auto",
    dtype: opt.Dtype = "auto",
    max_requests: Annotated[
        int, Option(min=1, help="The most requests at once. Further ones get status 429.")
    ] = 64,
    max_reply_tokens: opt.MaxReplyTokens = 1024,
    vllm_executable: opt.VllmExecutable = "vllm",
    vllm_arg: opt.VllmArguments = None,
    min_confidence: opt.MinConfidence = 0.0,
    max_prompt_tokens: Annotated[
        int | None, Option(min=16, help="The most tokens in a prompt. Default: the model's context.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        Option(
            metavar="URL", help="Let web pages from this origin, or * for any, call the API. Can be repeated."
        ),
    ] = None,
    ignore_option: Annotated[
        list[str] | None,
        Option(
            metavar="NAME", help="Ignore this option of a request instead of refusing it. Can be repeated."
        ),
    ] = None,
    route_turns: opt.RouteTurns = None,
    cache_mb: Annotated[
        float, Option(min=0, help="The memory for the starts of earlier prompts, in MB. 0 keeps none.")
    ] = 1024,
    vllm_routing: Annotated[
        Literal["auto", "inside", "outside"],
        Option(help="Where `--engine vllm` routes: inside vLLM's prefill, or outside it, in this process."),
    ] = "auto",
    quantization: opt.Quantization = None,
    log_requests: Annotated[
        str | None,
        Option(
            metavar="FILE", help="Append each chat and its reply to this .jsonl file, which `train` reads."
        ),
    ] = None,
    no_api_key: Annotated[
        bool, Option("--no-api-key", help="Let anyone who can reach a --host beyond loopback use the server.")
    ] = False,
    allow_host: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="Without an API key, answer to this name too, besides localhost and IP addresses. "
            "Can be repeated.",
        ),
    ] = None,
    handover: Annotated[
        str | None,
        Option(
            metavar="URL",
            help="Let a larger model, at this OpenAI-compatible API, answer when the bundle is unsure. "
            "Put its key in FUNNEL_ROUTER_HANDOVER_API_KEY.",
        ),
    ] = None,
    handover_model: Annotated[str | None, Option(metavar="NAME", help="That model's name.")] = None,
    target_accuracy: Annotated[
        float | None,
        Option(
            min=0.01, max=0.99, help="The accuracy of the answers that are not handed over. Default: 0.95."
        ),
    ] = None,
    handover_timeout: Annotated[
        float | None, Option(min=0.1, help="The seconds to wait for the larger model's reply. Default: 60.")
    ] = None,
) -> None:
    """Serve a bundle with an OpenAI-compatible API. Set FUNNEL_ROUTER_API_KEY to require a key."""
    check_engine(engine, upstream, vllm_arg, quantization)
    if vllm_routing != "auto" and engine != "vllm":
        raise InputError("--vllm-routing needs --engine vllm.")
    if handover is None and (handover_model or target_accuracy or handover_timeout):
        raise InputError("--handover-model, --target-accuracy and --handover-timeout need --handover.")
    larger = None if handover is None else _larger_model(handover, handover_model, handover_timeout or 60)
    place = locate(bundle)  # once, so that a folder that is deleted later does not become an id

    def open_bundle() -> Bundle:
        return Bundle.open(place).with_turns(route_turns)

    opened = open_bundle()

    with loading_libraries():
        from router_core.engines import EngineOptions
        from router_core.serving.config import ServerOptions
        from router_core.serving.server import serve as run_server

    vllm = VllmConfig(executable=vllm_executable, arguments=vllm_arg or [])
    engine_options = EngineOptions(
        engine or "transformers",
        upstream,
        model,
        device,
        dtype,
        max_reply_tokens,
        vllm,
        min_confidence,
        cache_mb,
        vllm_routing,
        quantization,
    )
    request_log = None if log_requests is None else Path(log_requests).expanduser()
    options = ServerOptions(
        max_requests,
        max_prompt_tokens,
        allow_origin or (),
        ignore_option or (),
        request_log,
        no_api_key,
        allow_host or (),
        larger,
        target_accuracy,
    )
    run_server(opened, engine_options, options, host, port, open_bundle)


def check_engine(
    engine: str | None, upstream: str | None, vllm_arg: list[str] | None, quantization: str | None
) -> None:
    if upstream is not None and engine is not None:
        raise InputError("--upstream and --engine are different ways to serve. Give one of them.")
    if vllm_arg and engine != "vllm":
        raise InputError("--vllm-arg needs --engine vllm.")
    if quantization and (upstream is not None or engine == "vllm"):
        raise InputError("--quantization is for --engine transformers. vLLM runs the checkpoint as it is.")
    require("serve", "Serving", "fastapi", "uvicorn", "prometheus_client", "llguidance", "regex")


def _larger_model(url: str, model: str | None, timeout: float) -> EndpointConfig:
    """It is never asked twice, because the bundle's own answer can be had sooner."""
    check_url(url, "--handover")
    if not model:
        raise InputError("--handover needs --handover-model, the larger model's name at that URL.")
    return EndpointConfig.parse(
        {"url": url, "model": model, "key_variable": "FUNNEL_ROUTER_HANDOVER_API_KEY"}
        | {"timeout": timeout, "retries": 0}
    )
