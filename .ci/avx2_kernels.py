"""Stands in for vLLM's AVX-512 kernels, which the test build lacks: such a CPU then runs the AVX2 ones."""

from importlib import import_module

import torch

for feature in ("avx512", "avx512_bf16", "amx_tile"):
    setattr(torch.cpu, f"_is_{feature}_supported", lambda: False)
import_module("vllm._C_AVX2")
