"""A vLLM worker that routes after block L and applies each request's adapter in the blocks above.

In the blocks up to L, a request that is not routed yet runs with the bundle's trunk, if it has one. A request
that comes with a guessed expert runs with that one throughout, and its true route is only reported.

vLLM's own LoRA support fixes the adapter when a request is admitted, so the adapters are applied through
forward hooks instead. During a reload, each bundle has its own hooks, which act on its own requests.

This module runs in vLLM's environment, and imports only packages that vLLM installs.
"""

import json
import socket
from collections.abc import Callable, Hashable, Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from vllm.config import CUDAGraphMode
from vllm.platforms import current_platform

from router_core.backbone.attention import Attention
from router_core.backbone.prompts import UserTurn
from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import read_manifest
from router_core.inference.adapter_bank import AdapterBank
from router_core.inference.past import Past
from router_core.inference.prefix_cache import PrefixCache
from router_core.inference.request import Route
from router_core.inference.selector import Selector

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
else:
    from vllm.v1.worker.gpu_worker import Worker

# vLLM's linear layers, and the projections that are fused into each of them.
_FUSED = {
    "self_attn.qkv_proj": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attn.o_proj": ("self_attn.o_proj",),
    "mlp.gate_up_proj": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.down_proj": ("mlp.down_proj",),
}


class HostedBundle:
    """One bundle in the worker: its router, its adapters and the hooks that apply them."""

    def __init__(self, given: Mapping[str, Any], blocks: Any) -> None:
        """Weights that do not fit the model fail here. In a forward pass, that would stop vLLM."""
        bundle = Bundle(Path(given["bundle"]), read_manifest(Path(given["folder"])))
        device, layer = next(blocks.parameters()).device, bundle.manifest.routing.layer
        assert layer is not None
        self.block, self.trunk, self.reports = blocks[layer], bundle.trunk_id, given["reports"]
        self.selector = Selector(bundle, device, given["min_confidence"])
        self.bank, self.cache = AdapterBank(bundle, device), PrefixCache(given["cache_mb"])
        self.rotated: dict[str, Tensor] = {}
        self.hooks: list[RemovableHandle] = []

        states = torch.ones(2, self.block.self_attn.qkv_proj.input_size, device=device)
        self.selector.from_prefill(states, None, [UserTurn(slice(0, 2), "a?", "a?")])
        self._linears, unmatched = {}, self.bank.shapes
        for number in range(0 if self.trunk else layer + 1, len(blocks)):
            for fused, parts in _FUSED.items():
                linear = blocks[number].get_submodule(fused)
                self._linears[linear] = names = [f"model.layers.{number}.{part}" for part in parts]
                for name, outputs in zip(names, linear.output_partition_sizes, strict=True):
                    if name in unmatched and unmatched[name][1:] == (linear.input_size, outputs):
                        del unmatched[name]
        if unmatched:
            raise ValueError(
                f"Routing inside vLLM cannot adapt {min(unmatched)}. Use --vllm-routing outside."
            )

    def attach(self) -> None:
        if self.selector.needs_attention:
            self.hooks.append(self.block.self_attn.attn.register_forward_pre_hook(self._keep_rotated))
        for linear, names in self._linears.items():
            self.hooks.append(linear.register_forward_hook(partial(self._adapt, names)))

    def _keep_rotated(self, attention: Any, inputs: tuple[Tensor, ...]) -> None:
        """Save the queries and keys after RoPE, as [1, heads, tokens, D]."""
        for name, part in zip("qk", inputs, strict=False):
            self.rotated[name] = part.reshape(1, len(part), -1, attention.head_size).transpose(1, 2)

    def _adapt(
        self, names: list[str], linear: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Any]
    ) -> None:
        for name, part in zip(names, output[0].split(linear.output_partition_sizes, dim=-1), strict=True):
            self.bank.add(name, inputs[0], part)


@dataclass
class _Request:
    bundle: str | None
    """Its key."""
    expert: str | None
    """Never changed once it is set, even if it was a wrong guess: vLLM's cache holds the work under it."""
    ticket: str | None
    """None once the route is reported, so that the prefill after a preemption does not route again."""
    turns: list[UserTurn]
    ids: list[int]
    salt: str
    seen: Past = field(default_factory=Past)
    """Until it is routed: the states of its tokens so far, and their queries and keys if they are needed."""


class RoutedWorker(Worker):
    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        config = self.vllm_config
        if config.parallel_config.world_size > 1 or config.speculative_config or config.lora_config:
            raise ValueError(
                "Routing inside vLLM needs a single device, and supports neither speculative decoding nor "
                "vLLM's own LoRA. Use --vllm-routing outside."
            )
        self._reports = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._requests: dict[str, _Request] = {}
        self._scheduled: dict[str, int] = {}
        self._bundles: dict[str, HostedBundle] = {}
        given, blocks = config.additional_config, self.get_model().model.layers
        self._graphed = HostedBundle(given, blocks)  # CUDA graphs read the tensors of this one's adapters
        self._has_graphs = False
        self._add(given["key"], self._graphed)
        tokens, device = config.scheduler_config.max_num_batched_tokens, next(blocks.parameters()).device
        self._graph_experts = torch.full([tokens], -1, device=device)
        runner = self.model_runner
        runner._determine_batch_execution_and_padding = partial(
            self._plan_step, runner._determine_batch_execution_and_padding
        )

    def load_bundle(self, description: str) -> str | None:
        """Add a bundle beside the others, or return why that is not possible."""
        given = json.loads(description)
        try:
            bundle = HostedBundle(given, self.get_model().model.layers)
        except Exception as error:  # the other bundles go on
            return str(error) or type(error).__name__
        if self._has_graphs and not bundle.bank.fits_into(self._graphed.bank):
            return "The new bundle needs a restart, because vLLM's CUDA graphs are for other adapter sizes."
        self._add(given["key"], bundle)
        return None

    def unload_bundle(self, key: str) -> None:
        bundle = self._bundles.pop(key)
        for hook in bundle.hooks:
            hook.remove()
        if bundle is self._graphed and self._bundles:
            self._graphed = [*self._bundles.values()][-1]
            if self._has_graphs:
                self._graphed.bank.move_into(bundle.bank)

    def _add(self, key: str, bundle: HostedBundle) -> None:
        bundle.attach()
        bundle.hooks.append(bundle.block.register_forward_hook(partial(self._route, key)))
        self._bundles[key] = bundle

    def execute_model(self, scheduler_output: Any) -> Any:
        for request_id in scheduler_output.finished_req_ids:
            self._requests.pop(request_id, None)
        for new in scheduler_output.scheduled_new_reqs:
            extra = new.sampling_params.extra_args or {"expert": "base"}
            turns = [UserTurn(slice(*turn[:2]), *turn[2:]) for turn in json.loads(extra.get("turns", "[]"))]
            request = _Request(
                extra.get("bundle"),
                extra.get("expert"),
                extra.get("ticket"),
                turns,
                new.prompt_token_ids,
                extra.get("salt", ""),
            )
            self._requests.setdefault(new.req_id, request)
        self._scheduled = scheduler_output.num_scheduled_tokens
        try:
            return super().execute_model(scheduler_output)
        finally:
            self._scheduled = {}  # vLLM also runs the model on dummy batches
            for bundle in self._bundles.values():
                bundle.bank.select([], [])

    def _plan_step(self, plan: Callable[..., Any], force_eager: bool = False, **batch: Any) -> Any:
        """vLLM calls this before each forward pass, to choose between running it and using a CUDA graph.

        A replayed graph calls no hook. So a step that routes must be run, even with one token per request.
        So must a step with a request for a new bundle, until that has taken the old one's place.
        """
        requests, _ = self._batch()
        graphed = self._graphed
        hooked = any(r.ticket or self._bundles.get(r.bundle or "", graphed) is not graphed for r in requests)
        mode, *rest = plan(force_eager=force_eager or hooked, **batch)
        if mode == CUDAGraphMode.NONE:
            for key in self._bundles:
                self._select(key)
        else:
            self._has_graphs = True
            graphed.bank.select_in(self._graph_experts, [r.expert or graphed.trunk for r in requests])
        return mode, *rest

    def _batch(self) -> tuple[list[_Request], list[int]]:
        """The requests of this forward pass in their order, and the number of tokens of each."""
        order = self.model_runner.input_batch.req_ids if self._scheduled else []
        return [self._requests[name] for name in order], [self._scheduled[name] for name in order]

    def _select(self, key: str) -> None:
        bundle, (requests, lengths) = self._bundles[key], self._batch()
        bundle.bank.select([r.expert or bundle.trunk if r.bundle == key else None for r in requests], lengths)

    def _route(self, key: str, block: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
        bundle, start, routes = self._bundles[key], 0, False
        for index, (request, length) in enumerate(zip(*self._batch(), strict=True)):
            rows = slice(start, start := start + length)
            if request.ticket and request.bundle == key:
                new: dict[Hashable, Tensor] = {
                    name: part[:, :, rows] for name, part in bundle.rotated.items()
                }
                new["states"] = output[0][rows] + output[1][rows]  # vLLM defers the residual addition
                earlier = int(self.model_runner.input_batch.num_computed_tokens_cpu[index])
                self._read(bundle, request, earlier, new)
                routes = True
        bundle.rotated = {}
        if routes:
            self._select(key)

    def _read(
        self, bundle: HostedBundle, request: _Request, earlier: int, new: dict[Hashable, Tensor]
    ) -> None:
        """The `earlier` tokens were in earlier chunks, or in vLLM's prefix cache."""
        attention = bundle.block.self_attn
        known = (
            request.seen
            if request.seen.length >= earlier
            else bundle.cache.load(None, request.ids[:earlier], request.salt)
        )
        if known.length < earlier:
            return self._report(bundle, request, None, chunked=True)
        device = new["states"].device
        parts = {name: part[..., :earlier, :].to(device) for name, part in known.parts.items()}
        seen = request.seen = Past(earlier + len(new["states"]), parts)
        for name, part in new.items():
            seen.extend(name, part)
        if seen.length < len(request.ids):
            return None
        received = None
        if bundle.selector.needs_attention:
            softcap = getattr(attention.attn.impl, "logits_soft_cap", None)
            own = Attention(attention.scaling, window=attention.attn.sliding_window, softcap=softcap)
            received = partial(own.received, parts["q"], parts["k"])
        route = bundle.selector.from_prefill(parts["states"], received, request.turns)
        self._report(bundle, request, route, bool(earlier))
        # Not on the GPU, whose memory vLLM has already shared out.
        return bundle.cache.store(
            None, request.ids, request.salt, {name: part.cpu() for name, part in parts.items()}
        )

    def _report(self, bundle: HostedBundle, request: _Request, route: Route | None, chunked: bool) -> None:
        report = json.dumps({"ticket": request.ticket, "route": route and asdict(route), "chunked": chunked})
        self._reports.sendto(report.encode(), bundle.reports)
        request.expert = request.expert or (route.expert_id if route else None)
        request.ticket, request.seen = None, Past()
