"""Combine LoRA adapters into one, without data."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional as F

from router_core.experts.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS

_DOWN, _UP = ".lora_A.weight", ".lora_B.weight"
Pair = tuple[Tensor, Tensor]  # A [r, in] and B [out, r]


def merge_adapters(folders: Sequence[Path], sizes: Sequence[float], out: Path) -> None:
    """The mean of their updates to each weight, weighted by `sizes`, at the highest rank among them.

    Where all have the same matrices, as in the trunk's lower blocks, those are copied.
    """
    configs = [json.loads((folder / ADAPTER_CONFIG).read_bytes()) for folder in folders]
    adapters = [load_file(folder / ADAPTER_WEIGHTS) for folder in folders]
    config = max(configs, key=lambda own: own["r"])
    scales = [own["lora_alpha"] / own["r"] / (config["lora_alpha"] / config["r"]) for own in configs]

    merged = {}
    for module in {name.removesuffix(_DOWN) for own in adapters for name in own if name.endswith(_DOWN)}:
        having = [number for number, own in enumerate(adapters) if module + _DOWN in own]
        pairs = [(adapters[n][module + _DOWN], adapters[n][module + _UP] * scales[n]) for n in having]
        same = len(pairs) == len(adapters) and all(all(map(torch.equal, pair, pairs[0])) for pair in pairs)
        shares = [sizes[number] / sum(sizes) for number in having]
        merged[module + _DOWN], merged[module + _UP] = pairs[0] if same else _mean(pairs, shares, config["r"])

    save_file(merged, out / ADAPTER_WEIGHTS, metadata={"format": "pt"})
    for key in ("layers_to_transform", "target_modules"):
        config = config | {key: sorted({item for own in configs for item in own[key]})}
    (out / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True), encoding="utf-8")


def _mean(pairs: Sequence[Pair], shares: Sequence[float], rank: int) -> Pair:
    """The best approximation of that rank. With QR first, the SVD is of a small matrix."""
    down = torch.cat([a.double() for a, _ in pairs])
    up = torch.cat([b.double() * share for (_, b), share in zip(pairs, shares, strict=True)], dim=1)
    (inputs, right), (outputs, left) = torch.linalg.qr(down.T), torch.linalg.qr(up)
    u, values, vh = torch.linalg.svd(left @ right.T, full_matrices=False)
    # As in a new LoRA, A is not 0 even where the update is, so training can go on from here.
    a, b = vh[:rank] @ inputs.T, outputs @ u[:, :rank] * values[:rank]
    missing, dtype = rank - len(a), pairs[0][0].dtype
    return F.pad(a, (0, 0, 0, missing)).to(dtype).contiguous(), F.pad(b, (0, missing)).to(dtype).contiguous()
