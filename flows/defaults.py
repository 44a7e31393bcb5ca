"""The two presets: every default that depends on the command or on `experts.recipe`.

All other defaults are in the config sections. A value that the user gives always wins.
"""

from typing import Any, NamedTuple

from router_core.partition.config import DEFAULT_K, LARGEST_K


class Preset(NamedTuple):
    settings: dict[str, Any]
    """By dotted key."""
    largest_k: int = DEFAULT_K
    """The most clusters that the default K grows to on large data."""


# `train` makes one set of experts, and scores it as it will be served.
TRAIN = Preset(
    {
        "representations": ["funnel"],
        "partition.reducer": ["none"],  # UMAP can tear a topic in two
        "routing.method": "head",
    },
    largest_k=LARGEST_K,  # a branch starts from the trunk, so a narrow cluster is enough to train one
)

# `experts.recipe: independent` is the paper's: no trunk, and the Funnel alone routes.
INDEPENDENT = Preset(
    {
        "experts.baselines": ["base", "by_source", "multi_task", "multi_task_equal_compute"],
        "funnel.ngrams": False,
        "routing.fallback": "base",
    }
)


def combine(command: Preset, has_trunk: bool) -> Preset:
    """The defaults of a run, from those of its command and its recipe."""
    if has_trunk:
        return command._replace(
            settings={"funnel.ngrams": True, "routing.fallback": "trunk", **command.settings}
        )
    # Of the paper's baselines, `train` needs only the one with as many steps as the experts.
    fewer = {"experts.baselines": ["base", "multi_task_equal_compute"]} if command is TRAIN else {}
    return Preset(command.settings | INDEPENDENT.settings | fewer, INDEPENDENT.largest_k)
