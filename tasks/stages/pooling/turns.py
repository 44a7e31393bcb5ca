"""Store a vector per sample: that of its question, or for a chat the mix of its deciding turns."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from router_core.pooling.mixing import mix_turns
from storage.artifacts import Artifact
from storage.tables import read_table, read_vectors, write_table, write_vectors

_TABLE, _VECTORS = "turns", "turn_vectors"


@dataclass(frozen=True)
class TurnVectors:
    """The deciding turns of the samples that have earlier turns. Each sample's leading turn comes first."""

    rows: list[dict[str, Any]]
    """For each turn: its `sample_id`, its `share` and its number of `tokens`."""
    vectors: Tensor

    @classmethod
    def read(cls, artifact: Artifact) -> Self:
        if not has_turns(artifact):
            return cls([], torch.empty(0))
        rows = read_table(artifact, _TABLE)
        return cls(rows, torch.from_numpy(read_vectors(artifact, _names(rows), _VECTORS)))

    def mapped(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, vectors=change(self.vectors)) if self.rows else self

    def write_mixed(self, out: Path, sample_ids: Sequence[str], vectors: Tensor) -> None:
        """`vectors` are those of the samples' own questions."""
        mixed = vectors.clone()
        for place, turns in self.by_chat(sample_ids).items():
            mixed[place] = mix_turns(self.vectors[turns], (self.rows[turn]["share"] for turn in turns))
        write_vectors(out, sample_ids, mixed.numpy())
        if self.rows:
            write_table(out, _TABLE, self.rows)
            write_vectors(out, _names(self.rows), self.vectors.numpy(), _VECTORS)

    def by_chat(self, sample_ids: Sequence[str]) -> dict[int, list[int]]:
        """The rows of each chat's turns, by the chat's place in `sample_ids`."""
        turns = defaultdict(list)
        for number, row in enumerate(self.rows):
            turns[row["sample_id"]].append(number)
        return {place: turns[name] for place, name in enumerate(sample_ids) if name in turns}


def has_turns(vectors: Artifact) -> bool:
    return f"{_TABLE}.parquet" in vectors.manifest()["files"]


def read_leading(artifact: Artifact, sample_ids: Sequence[str]) -> Tensor:
    """The vector of each sample's leading turn, unmixed. The fallback judges a chat by that turn."""
    vectors, turns = torch.from_numpy(read_vectors(artifact, sample_ids)), TurnVectors.read(artifact)
    for place, rows in turns.by_chat(sample_ids).items():
        vectors[place] = turns.vectors[rows[0]]
    return vectors


def _names(rows: Sequence[object]) -> list[str]:
    return [str(number) for number in range(len(rows))]
