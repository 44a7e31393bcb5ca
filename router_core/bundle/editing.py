"""Add an expert to a bundle, and count the prompts that it takes."""

from collections import Counter
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load, save_file

from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import GATES, HEAD, REFERENCE
from router_core.bundle.packing import ExpertFolder, write_extended
from router_core.data.sample import Split
from router_core.errors import InputError
from router_core.partition.config import RoutingConfig
from router_core.partition.gates import FALLBACK, Gates, Reference
from router_core.partition.head import NoveltyVectors, RoutingHead


@dataclass(frozen=True)
class Addition:
    """Counted on test prompts, which shaped neither the gate nor its threshold."""

    expert: str
    new_prompts: int
    reached: int
    """Of the new data's prompts, those that go to the new expert."""
    old_prompts: int
    moved: dict[str, int]
    """Old prompts that now go to the new expert, by the name of the one that they leave."""


def read_reference(bundle: Bundle) -> Reference:
    if REFERENCE not in bundle.manifest.files:
        raise InputError(
            f"The bundle {str(bundle.folder)!r} has no {REFERENCE}, which tells its prompts from a new "
            "expert's. Run its study again, and export it."
        )
    return Reference(**load(bundle.read(REFERENCE)))


def free_id(bundle: Bundle) -> str:
    taken = {*bundle.names, *bundle.names.values()}
    return next(f"c{number}" for number in count(len(bundle.manifest.experts)) if f"c{number}" not in taken)


def extend_bundle(
    bundle: Bundle,
    out: Path,
    expert: ExpertFolder,
    general: NoveltyVectors,
    splits: list[Split],
    config: RoutingConfig,
) -> Addition:
    """`general` has the new data's general vectors, and `splits` their splits."""
    routing, old = bundle.manifest.routing, read_reference(bundle)
    experts = dict(enumerate([*routing.clusters, *routing.added]))
    whitened = RoutingHead(**load(bundle.read(HEAD))).whiten(general)
    new = Reference.of(whitened, splits, torch.full([len(splits)], len(experts)))
    gate = Gates.fit(old, new, config.max_moved, config.false_alarms)
    moved, reached = (gate.claims(rows.whitened.float())[0][:, 0] for rows in (old, new))

    parts = {
        GATES: [*([load(bundle.read(GATES))] if routing.added else []), vars(gate)],
        REFERENCE: [
            vars(old) | {"route": old.route.masked_fill(moved, len(experts))},
            {name: tensor[reached] for name, tensor in vars(new).items()},
        ],
    }
    with TemporaryDirectory() as folder:
        files = {name: Path(folder) / name for name in parts}
        for name, own in parts.items():
            save_file({key: torch.cat([part[key] for part in own]) for key in own[0]}, files[name])
        manifest = write_extended(out, bundle, files, expert)

    experts[FALLBACK] = routing.fallback
    left = Counter(bundle.names[experts[route]] for route in old.route[moved & old.rows("test")].tolist())
    return Addition(
        manifest.experts[-1].name,
        int(new.rows("test").sum()),
        int(reached[new.rows("test")].sum()),
        int(old.rows("test").sum()),
        dict(left.most_common()),
    )
