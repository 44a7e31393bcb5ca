"""The draft of a bundle with renamed, merged or dropped experts. The router's files stay as they are."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor
from torch.nn import functional as F

from router_core.bundle.draft import Draft, DraftExpert
from router_core.bundle.edits import Edits
from router_core.bundle.folder import Bundle
from router_core.bundle.profile import ExpertProfile, read_profiles
from router_core.experts.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS

_DOWN, _UP = ".lora_A.weight", ".lora_B.weight"
Factors = tuple[Tensor, Tensor]  # A [r, in] and B [out, r]


def edited_draft(bundle: Bundle, edits: Edits) -> Draft:
    folders, known = bundle.adapter_folders(), read_profiles(bundle)
    experts, profiles = [], {}
    for group in edits.merges:
        sizes, parts = [1] * len(group), [known[expert_id] for expert_id in group if expert_id in known]
        if len(parts) == len(group):
            sizes = [max(part.rows, 1) for part in parts]
        if parts:
            profiles[group[0]] = _joined(parts)
        write = partial(merge_adapters, [folders[expert_id] for expert_id in group], sizes)
        experts.append(DraftExpert(group[0], "", write))
    return Draft.derived_from(bundle, experts, profiles=profiles, manifest=edits.after)


def _joined(parts: Sequence[ExpertProfile]) -> ExpertProfile:
    """It has no scores, because nobody has tested the merged adapter."""

    def summed(counts: Iterable[dict[str, int]]) -> dict[str, int]:
        return dict(sum(map(Counter, counts), Counter[str]()).most_common())

    def in_turn(lists: list[list[str]]) -> list[str]:
        return [*dict.fromkeys(filter(None, chain(*zip_longest(*lists))))][: max(map(len, lists))]

    return ExpertProfile(
        rows=sum(part.rows for part in parts),
        languages=summed(part.languages for part in parts),
        topics=summed(part.topics for part in parts),
        endpoints=summed(part.endpoints for part in parts),
        tags=summed(part.tags for part in parts),
        words=in_turn([part.words for part in parts]),
        typical=in_turn([part.typical for part in parts]),
    )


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

    (out / ADAPTER_WEIGHTS).write_bytes(save(merged, metadata={"format": "pt"}))
    for key in ("layers_to_transform", "target_modules"):
        config = config | {key: sorted({item for own in configs for item in own[key]})}
    (out / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True), encoding="utf-8")


def _mean(pairs: Sequence[Factors], shares: Sequence[float], rank: int) -> Factors:
    """The best approximation of that rank. With QR first, the SVD is of a small matrix."""
    down = torch.cat([a.double() for a, _ in pairs])
    up = torch.cat([b.double() * share for (_, b), share in zip(pairs, shares, strict=True)], dim=1)
    (inputs, right), (outputs, left) = torch.linalg.qr(down.T), torch.linalg.qr(up)
    u, values, vh = torch.linalg.svd(left @ right.T, full_matrices=False)
    # As in a new LoRA, A is not 0 even where the update is, so training can go on from here.
    a, b = vh[:rank] @ inputs.T, outputs @ u[:, :rank] * values[:rank]
    missing, dtype = rank - len(a), pairs[0][0].dtype
    return F.pad(a, (0, 0, 0, missing)).to(dtype).contiguous(), F.pad(b, (0, missing)).to(dtype).contiguous()
