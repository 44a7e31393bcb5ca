"""Imitate CUDA graphs for our worker in a CPU build of vLLM, which imports this as a worker extension.

In a step with one token per request, the routing hook does not run, and the adapters repeat the operations
that were recorded for the first such batch of that size.
"""

import os
from pathlib import Path

from torch.fx.experimental.proxy_tensor import make_fx
from vllm.config import CUDAGraphMode
from vllm.forward_context import BatchDescriptor, get_forward_context
from vllm.v1.cudagraph_dispatcher import CudagraphDispatcher

from router_core.inference.adapter_bank import AdapterBank
from router_core.vllm.worker import RoutedWorker

eager_add, eager_route, graphs = AdapterBank.add, RoutedWorker._route, {}


class Extension:
    pass


def dispatch(dispatcher, num_tokens, uniform_decode=False, valid_modes=None, **_):
    allowed = uniform_decode and valid_modes != {CUDAGraphMode.NONE}
    return CUDAGraphMode.FULL if allowed else CUDAGraphMode.NONE, BatchDescriptor(num_tokens)


def in_graph():
    return get_forward_context().cudagraph_runtime_mode == CUDAGraphMode.FULL


def add(bank, module, inputs, outputs):
    if not in_graph():
        return eager_add(bank, module, inputs, outputs)
    if not bank._active:  # a second bundle's hooks, which a replayed graph would not call
        return None
    if (key := (module, len(inputs))) not in graphs:
        graphs[key] = make_fx(lambda *both: eager_add(bank, module, *both))(inputs, outputs.clone())
        (Path(os.environ["RECORDED_BATCH_SIZES"]) / str(len(inputs))).touch()
    return graphs[key](inputs, outputs)


def route(*arguments):
    return None if in_graph() else eager_route(*arguments)


CudagraphDispatcher.dispatch, AdapterBank.add, RoutedWorker._route = dispatch, add, route
