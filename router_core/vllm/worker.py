"""A vLLM worker that routes after block L and applies each request's adapter in the blocks above.

In the blocks up to L, a request that is not routed yet runs with the bundle's trunk, if it has one. A request
that comes with a guessed expert runs with that one throughout, and its true route is only reported.

vLLM's own LoRA support fixes the adapter when a request is admitted, so the adapters are applied through
forward hooks instead. This module runs in vLLM's environment, and imports only packages that vLLM installs.
"""

import json
import socket
from collections.abc import Callable, Hashable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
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


@dataclass
class _Request:
    expert: str | None
    """Never changed once it is set, even if it was a wrong guess: vLLM's cache holds the work under it."""
    ticket: str | None
    """None once the route is reported, so that the prefill after a preemption does not route again."""
    turns: list[UserTurn]
    ids: list[int]
    seen: Past = field(default_factory=Past)
    """Until it is routed: the states of its tokens so far, and their queries and keys if they are needed."""


class RoutedWorker(Worker):
    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        config = self.vllm_config
        if config.parallel_config.world_size > 1 or config.speculative_config or config.lora_config:
            raise ValueError(
                "The plugin needs a single device, and supports neither speculative decoding nor vLLM's own "
                "LoRA. Use --vllm-routing outside."
            )
        given, blocks = config.additional_config, self.get_model().model.layers
        bundle = Bundle(Path(given["bundle"]), read_manifest(Path(given["manifest_in"])))
        device = next(blocks.parameters()).device
        self._selector = Selector(bundle, device, given["min_confidence"])
        self._bank = AdapterBank(bundle, device)
        self._reports = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._requests: dict[str, _Request] = {}
        self._scheduled: dict[str, int] = {}
        self._rotated: dict[str, Tensor] = {}
        self._cache = PrefixCache(given["cache_mb"])

        layer = bundle.manifest.routing.layer
        assert layer is not None
        blocks[layer].register_forward_hook(self._route)
        if self._selector.needs_attention:
            blocks[layer].self_attn.attn.register_forward_pre_hook(self._keep_rotated)
        self._trunk = bundle.trunk_id
        self._graph_experts = torch.full([config.scheduler_config.max_num_batched_tokens], -1, device=device)
        runner = self.model_runner
        runner._determine_batch_execution_and_padding = partial(
            self._plan_step, runner._determine_batch_execution_and_padding
        )
        unmatched = set(self._bank.modules)
        for number in range(0 if self._trunk else layer + 1, len(blocks)):
            for fused, parts in _FUSED.items():
                names = [f"model.layers.{number}.{part}" for part in parts]
                blocks[number].get_submodule(fused).register_forward_hook(partial(self._adapt, names))
                unmatched.difference_update(names)
        if unmatched:
            raise ValueError(f"The plugin cannot adapt {min(unmatched)}. Use --vllm-routing outside.")

    def execute_model(self, scheduler_output: Any) -> Any:
        for request_id in scheduler_output.finished_req_ids:
            self._requests.pop(request_id, None)
        for new in scheduler_output.scheduled_new_reqs:
            extra = new.sampling_params.extra_args or {"expert": "base"}
            turns = [UserTurn(slice(*span), text) for *span, text in json.loads(extra.get("turns", "[]"))]
            request = _Request(extra.get("expert"), extra.get("ticket"), turns, new.prompt_token_ids)
            self._requests.setdefault(new.req_id, request)
        self._scheduled = scheduler_output.num_scheduled_tokens
        try:
            return super().execute_model(scheduler_output)
        finally:
            self._scheduled = {}  # vLLM also runs the model on dummy batches
            self._bank.select([], [])

    def _plan_step(self, plan: Callable[..., Any], force_eager: bool = False, **batch: Any) -> Any:
        """vLLM calls this before each forward pass, to choose between running it and using a CUDA graph.

        A replayed graph calls no hook. So a step that routes must be run, even with one token per request.
        """
        requests, _ = self._batch()
        mode, *rest = plan(force_eager=force_eager or any(request.ticket for request in requests), **batch)
        if mode == CUDAGraphMode.NONE:
            self._select()
        else:
            self._bank.select_in(self._graph_experts, [request.expert or self._trunk for request in requests])
        return mode, *rest

    def _keep_rotated(self, attention: Any, inputs: tuple[Tensor, ...]) -> None:
        """Save the queries and keys after RoPE, as [1, heads, tokens, D]."""
        for name, part in zip("qk", inputs, strict=False):
            self._rotated[name] = part.reshape(1, len(part), -1, attention.head_size).transpose(1, 2)

    def _batch(self) -> tuple[list[_Request], list[int]]:
        """The requests of this forward pass in their order, and the number of tokens of each."""
        order = self.model_runner.input_batch.req_ids if self._scheduled else []
        return [self._requests[name] for name in order], [self._scheduled[name] for name in order]

    def _select(self) -> None:
        requests, lengths = self._batch()
        self._bank.select([request.expert or self._trunk for request in requests], lengths)

    def _route(self, block: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
        start, (requests, lengths) = 0, self._batch()
        routes = any(request.ticket for request in requests)
        for index, (request, length) in enumerate(zip(requests, lengths, strict=True)):
            rows = slice(start, start := start + length)
            if request.ticket:
                new: dict[Hashable, Tensor] = {name: part[:, :, rows] for name, part in self._rotated.items()}
                new["states"] = output[0][rows] + output[1][rows]  # vLLM defers the residual addition
                earlier = int(self.model_runner.input_batch.num_computed_tokens_cpu[index])
                self._read(request, earlier, new, block.self_attn)
        self._rotated = {}
        if routes:
            self._select()

    def _read(self, request: _Request, earlier: int, new: dict[Hashable, Tensor], attention: Any) -> None:
        """The `earlier` tokens were in earlier chunks, or in vLLM's prefix cache."""
        known = (
            request.seen if request.seen.length >= earlier else self._cache.load(None, request.ids[:earlier])
        )
        if known.length < earlier:
            return self._report(request, None, chunked=True)
        device = new["states"].device
        parts = {name: part[..., :earlier, :].to(device) for name, part in known.parts.items()}
        seen = request.seen = Past(earlier + len(new["states"]), parts)
        for name, part in new.items():
            seen.extend(name, part)
        if seen.length < len(request.ids):
            return None
        received = None
        if self._selector.needs_attention:
            softcap = getattr(attention.attn.impl, "logits_soft_cap", None)
            own = Attention(attention.scaling, window=attention.attn.sliding_window, softcap=softcap)
            received = partial(own.received, parts["q"], parts["k"])
        self._report(
            request, self._selector.from_prefill(parts["states"], received, request.turns), bool(earlier)
        )
        # Not on the GPU, whose memory vLLM has already shared out.
        return self._cache.store(None, request.ids, {name: part.cpu() for name, part in parts.items()})

    def _report(self, request: _Request, route: Route | None, chunked: bool) -> None:
        report = json.dumps({"ticket": request.ticket, "route": route and asdict(route), "chunked": chunked})
        self._reports.sendto(report.encode(), self.vllm_config.additional_config["reports"])
        request.expert = request.expert or (route.expert_id if route else None)
        request.ticket, request.seen = None, Past()

    def _adapt(
        self, names: list[str], linear: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Any]
    ) -> None:
        for name, part in zip(names, output[0].split(linear.output_partition_sizes, dim=-1), strict=True):
            self._bank.add(name, inputs[0], part)
