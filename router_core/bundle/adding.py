"""Add an expert to a bundle, and count the prompts that it takes."""

from collections import Counter
from dataclasses import dataclass
from itertools import count

import torch
from safetensors.torch import load, save

from router_core.bundle.draft import Draft, DraftExpert
from router_core.bundle.folder import Bundle
from router_core.bundle.ledger import Ledger
from router_core.bundle.manifest import GATES, HEAD, REFERENCE
from router_core.bundle.profile import Profiles
from router_core.data.sample import Split
from router_core.errors import InputError
from router_core.partition.config import RoutingConfig
from router_core.partition.gates import FALLBACK, Gates, Reference
from router_core.partition.head import NoveltyVectors, RoutingHead


@dataclass(frozen=True)
class Addition:
    """What adding an expert changed. The counts are of test prompts, which the gate was not fitted on."""

    new_prompts: int
    reached: int
    """How many of the new prompts go to the new expert."""
    old_prompts: int
    moved: dict[str, int]
    """Old prompts that now go to the new expert, by the name of the one that they leave."""


def read_reference(bundle: Bundle) -> Reference:
    if REFERENCE not in bundle.manifest.files:
        raise InputError(
            f"The bundle {str(bundle.folder)!r} has no {REFERENCE}, which is needed to tell its prompts from "
            "a new expert's. Run its study again, and export it."
        )
    return Reference(**load(bundle.read(REFERENCE)))


def free_id(bundle: Bundle) -> str:
    taken = bundle.manifest.labels
    return next(f"c{number}" for number in count(len(bundle.manifest.experts)) if f"c{number}" not in taken)


def extended_draft(
    bundle: Bundle,
    expert: DraftExpert,
    novelty: NoveltyVectors,
    splits: list[Split],
    config: RoutingConfig,
    profiles: Profiles | None = None,
    ledger: Ledger | None = None,
) -> tuple[Draft, Addition]:
    """`novelty` and `splits` describe the new expert's rows."""
    routing, old = bundle.manifest.routing, read_reference(bundle)
    experts = dict(enumerate([*routing.clusters, *routing.added]))
    whitened = RoutingHead(**load(bundle.read(HEAD))).whiten(novelty)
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
    files = {
        name: save({key: torch.cat([part[key] for part in own]) for key in own[0]})
        for name, own in parts.items()
    }
    extended = routing.model_copy(
        update={"added": [*routing.added, expert.id], "turns": config.turns or routing.turns}
    )
    wanted = bundle.manifest.model_copy(update={"routing": extended})
    files |= ledger.to_file() if ledger else {}
    draft = Draft.derived_from(bundle, [expert], files, profiles, wanted)

    experts[FALLBACK] = routing.fallback
    routes, names = old.route[moved & old.rows("test")].tolist(), bundle.names
    left = Counter(names.get(experts[route], names[routing.fallback]) for route in routes)
    return draft, Addition(
        int(new.rows("test").sum()),
        int(reached[new.rows("test")].sum()),
        int(old.rows("test").sum()),
        dict(left.most_common()),
    )
