"""`ledger.json`: hashes of the rows that a bundle has seen, and how it was trained on them.

Serving never reads it. `train --from`, the quality check and `compare` do.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import LEDGER
from router_core.data.known_rows import prompts_of, row_hash
from router_core.data.sample import SPLITS, Split, StudySample
from router_core.data.units import SplitRule, short_hash
from router_core.settings import Seed, Settings


class TrainedWith(Settings):
    """The settings that a retraining takes over, unless it is given others."""

    seed: Seed = 0
    split_rule: SplitRule = "conversations"
    max_cut_rows: float = Field(default=0.1, ge=0, le=1)
    scorer: str | None = Field(default=None, pattern=r"^[a-z_]+$")
    """Always a built-in name, never a reference: using a bundle must not run code that it names."""
    own_scoring: bool = False
    """Whether a judge or the user's own scorer scored the answers."""
    batch_size: PositiveInt = 8
    learning_rate: PositiveFloat | None = None


class Ledger(Settings):
    """Each row is a `row_hash`."""

    recipe: TrainedWith
    first_rows: NonNegativeInt = 0
    """The number of rows that the router and the trunk were trained on. 0 if they are unknown."""
    splits: dict[Split, list[str]] = Field(default={split: [] for split in SPLITS}, min_length=len(SPLITS))
    """Every row so far. One that leaves the data stays here, so it has the same split if it comes back."""
    learned: dict[str, list[str]] = Field(default_factory=dict)
    """By expert id: the training rows that it had when it was last trained."""
    later: list[str] = Field(default_factory=list)
    """The training rows that came after the router and the trunk."""

    @classmethod
    def read(cls, bundle: Bundle) -> Self | None:
        if LEDGER not in bundle.manifest.files:
            return None
        try:
            return cls.model_validate_json(bundle.read(LEDGER))
        except ValueError:
            raise bundle.damaged(f"{LEDGER} cannot be read") from None

    def to_file(self) -> dict[str, bytes]:
        return {LEDGER: self.model_dump_json().encode()}

    @property
    def digest(self) -> str:
        return short_hash(self.model_dump())

    @property
    def trained_prompts(self) -> set[str]:
        """A score on these says nothing about new prompts."""
        return prompts_of(self.splits["train"])

    def count_missing(self, rows: Iterable[StudySample], experts: Iterable[str]) -> tuple[int, int]:
        """Of the questions that these experts learned: how many `rows` lack, and how many there are."""
        learned = prompts_of(row for expert_id in experts for row in self.learned[expert_id])
        return len(learned - prompts_of(map(row_hash, rows))), len(learned)

    def with_rows(self, rows: Sequence[StudySample], learned: Mapping[str, Iterable[str]]) -> Self:
        """The ledger after a run on `rows`. `learned` has the rows of all its experts."""
        now = {split: {row_hash(row) for row in rows if row.split == split} for split in SPLITS}
        new = now["train"] - {*self.splits["train"]} if self.first_rows else set()
        return type(self)(
            recipe=self.recipe,
            first_rows=self.first_rows or len(now["train"]),
            splits={split: sorted({*self.splits[split], *now[split]}) for split in SPLITS},
            learned={expert_id: sorted(own) for expert_id, own in learned.items()},
            later=sorted({*self.later, *new}),
        )

    def with_expert(self, expert_id: str, rows: Sequence[StudySample]) -> Self:
        """The ledger after `add-expert` on `rows`. They take its splits, unless they were already learned."""
        learned = {name for own in self.learned.values() for name in own}
        moved = {name: row.split for row in rows if (name := row_hash(row)) not in learned}
        own = {row_hash(row) for row in rows if row.split == "train"}
        return type(self)(
            recipe=self.recipe,
            first_rows=self.first_rows + len(own - learned),
            splits={
                split: sorted(({*names} - moved.keys()) | {n for n in moved if moved[n] == split})
                for split, names in self.splits.items()
            },
            learned=self.learned | {expert_id: sorted(own)},
            later=sorted({*self.later} - moved.keys()),
        )
