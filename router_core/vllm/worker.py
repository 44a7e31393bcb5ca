"""A vLLM worker that routes after block L and applies each request's adapter in the blocks above.

In the blocks up to L, a request that is not routed yet runs with the bundle's trunk, if it has one.

vLLM's own LoRA support fixes the adapter when a request is admitted, so the adapters are applied through
forward hooks instead. This module runs in vLLM's environment, and imports only packages that vLLM installs.
"""

import json
import socket
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from vllm.platforms import current_platform

from router_core.backbone.attention import Attention
from router_core.backbone.prompts import UserTurn
from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import read_manifest
from router_core.inference.adapter_bank import AdapterBank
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
    """Kept once it is chosen, so that the prefill after a preemption does not route again."""
    ticket: str
    turns: list[UserTurn]
    prompt_tokens: int
    seen: list[Tensor] = field(default_factory=list)
    """Until it is routed: the states of its chunks so far, and their queries and keys if they are needed."""


class RoutedWorker(Worker):
    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        config = self.vllm_config
        if config.parallel_config.world_size > 1 or config.speculative_config or config.lora_config:
            raise ValueError(
                "The plugin needs a single device, and supports neither speculative decoding nor vLLM's own "
                "LoRA. Use --upstream."
            )
        given, blocks = config.additional_config, self.get_model().model.layers
        bundle = Bundle(Path(given["bundle"]), read_manifest(Path(given["manifest_in"])))
        device = next(blocks.parameters()).device
        self._selector = Selector(bundle, device, given["min_confidence"])
        self._bank = AdapterBank(bundle, device)
        self._reports = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._requests: dict[str, _Request] = {}
        self._scheduled: dict[str, int] = {}
        self._rotated: list[Tensor] = []

        layer = bundle.manifest.routing.layer
        assert layer is not None
        blocks[layer].register_forward_hook(self._route)
        if self._selector.needs_attention:
            blocks[layer].self_attn.attn.register_forward_pre_hook(self._keep_rotated)
        self._trunk = bundle.trunk_id
        if self._trunk:
            blocks[0].register_forward_pre_hook(lambda *_: self._select())
        for number in range(0 if self._trunk else layer + 1, len(blocks)):
            for fused, parts in _FUSED.items():
                names = [f"model.layers.{number}.{part}" for part in parts]
                blocks[number].get_submodule(fused).register_forward_hook(partial(self._adapt, names))

    def execute_model(self, scheduler_output: Any) -> Any:
        for request_id in scheduler_output.finished_req_ids:
            self._requests.pop(request_id, None)
        for new in scheduler_output.scheduled_new_reqs:
            extra = new.sampling_params.extra_args or {"expert": "base"}
            turns = [UserTurn(slice(*span), text) for *span, text in json.loads(extra.get("turns", "[]"))]
            request = _Request(extra.get("expert"), extra.get("ticket", ""), turns, len(new.prompt_token_ids))
            self._requests.setdefault(new.req_id, request)
        self._scheduled = scheduler_output.num_scheduled_tokens
        try:
            return super().execute_model(scheduler_output)
        finally:
            self._scheduled = {}  # vLLM also runs the model on dummy batches
            self._bank.select([], [])

    def _keep_rotated(self, attention: Any, inputs: tuple[Tensor, ...]) -> None:
        """Save the queries and keys after RoPE, as [tokens, heads, D]."""
        self._rotated = [part.unflatten(1, (-1, attention.head_size)) for part in inputs[:2]]

    def _batch(self) -> tuple[list[_Request], list[int]]:
        """The requests of this forward pass in their order, and the number of tokens of each."""
        order = self.model_runner.input_batch.req_ids if self._scheduled else []
        return [self._requests[name] for name in order], [self._scheduled[name] for name in order]

    def _select(self) -> None:
        requests, lengths = self._batch()
        self._bank.select([request.expert or self._trunk for request in requests], lengths)

    def _route(self, block: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
        start = 0
        for index, (request, length) in enumerate(zip(*self._batch(), strict=True)):
            rows = slice(start, start := start + length)
            if request.expert is None:
                # vLLM defers the residual addition.
                parts = [output[0][rows] + output[1][rows], *(part[rows] for part in self._rotated)]
                if earlier := int(self.model_runner.input_batch.num_computed_tokens_cpu[index]):
                    parts = [torch.cat(pair) for pair in zip(request.seen, parts, strict=True)]
                if earlier + length < request.prompt_tokens:
                    request.seen = [part.clone() for part in parts]
                else:
                    self._decide(request, parts, block.self_attn.scaling, chunked=bool(earlier))
        self._rotated = []
        self._select()

    def _decide(self, request: _Request, parts: list[Tensor], scale: float, chunked: bool) -> None:
        states, *rotated = parts
        weights = Attention(scale).weights(*(p.transpose(0, 1)[None] for p in rotated)) if rotated else None
        route = self._selector.from_prefill(states, weights, request.turns)
        request.expert, request.seen = route.expert_id, []
        report = json.dumps({"ticket": request.ticket, "route": asdict(route), "chunked": chunked})
        self._reports.sendto(report.encode(), self.vllm_config.additional_config["reports"])

    def _adapt(
        self, names: list[str], linear: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Any]
    ) -> None:
        for name, part in zip(names, output[0].split(linear.output_partition_sizes, dim=-1), strict=True):
            self._bank.add(name, inputs[0], part)
