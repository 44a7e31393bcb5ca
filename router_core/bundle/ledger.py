"""`ledger.json`: hashes of the rows that a bundle has seen, and how it was trained on them.

Serving never reads it. `train --from`, the quality check and `compare` do.

The file has no hash of a single answer, which would confirm a guess. It has one digest of all the rows of
each expert. Whoever has those rows gets their hashes back with `with_answers`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import LEDGER
from router_core.data.corrections import varied_prompts
from router_core.data.known_rows import has_answer, prompt_part, prompts_of, row_hash
from router_core.data.sample import SPLITS, Split, StudySample
from router_core.data.units import MIN_UNITS, SplitRule, short_hash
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
    is_steady: bool = False
    """Whether a trunk kept that rate to its end. Otherwise it is the peak of a rate that decayed."""


class Ledger(Settings):
    """Each row is the `prompt_part` of its `row_hash`, or in memory perhaps the whole of it."""

    recipe: TrainedWith
    first_rows: NonNegativeInt = 0
    """The number of rows that the router and the trunk were trained on. 0 if they are unknown."""
    splits: dict[Split, list[str]] = Field(default={split: [] for split in SPLITS}, min_length=len(SPLITS))
    """Every row so far. One that leaves the data stays here, so it has the same split if it comes back."""
    learned: dict[str, list[str]] = Field(default_factory=dict)
    """By expert id: the training rows that it had when it was last trained."""
    later: list[str] = Field(default_factory=list)
    """The training rows that came after the router and the trunk, or were corrected since."""
    digests: dict[str, str] = Field(default_factory=dict)
    """By expert id: a hash of its `learned` rows, with their answers."""
    absent: list[str] = Field(default_factory=list)
    """The rows that the last run lacked. They have left the router."""
    varied: list[str] | None = None
    """The prompts that have several answers, none of which corrects another. Formats up to 4 lack it."""

    @classmethod
    def read(cls, bundle: Bundle) -> Self | None:
        if LEDGER not in bundle.manifest.files:
            return None
        try:
            return cls.model_validate_json(bundle.read(LEDGER))
        except ValueError:
            raise bundle.damaged(f"{LEDGER} cannot be read") from None

    def to_file(self) -> dict[str, bytes]:
        digests = {i: self.digests[i] for i in self.without_answers if i in self.digests}
        for expert_id, own in self.learned.items():
            if all(map(has_answer, own)) and len(prompts_of(own)) >= MIN_UNITS:
                digests[expert_id] = _digest(own)
        prompts = {
            "splits": {split: sorted(prompts_of(own)) for split, own in self.splits.items()},
            "learned": {expert_id: sorted(prompts_of(own)) for expert_id, own in self.learned.items()},
            "later": sorted(prompts_of(self.later)),
            "digests": dict(sorted(digests.items())),
        }
        return {LEDGER: self.model_copy(update=prompts).model_dump_json().encode()}

    @property
    def without_answers(self) -> list[str]:
        """The experts of which it is not known which answers they learned."""
        return [expert_id for expert_id, own in self.learned.items() if not all(map(has_answer, own))]

    def with_answers(self, rows: Iterable[StudySample]) -> Self:
        """With the whole hashes of each expert that has learned exactly what `rows` have for its prompts."""
        names, learned = {row_hash(row) for row in rows if row.split == "train"}, dict(self.learned)
        for expert_id in self.without_answers:
            prompts = prompts_of(learned[expert_id])
            own = sorted(name for name in names if prompt_part(name) in prompts)
            if _digest(own) == self.digests.get(expert_id):
                learned[expert_id] = own
        return self.model_copy(update={"learned": learned})

    @property
    def prompts(self) -> set[str]:
        return prompts_of(name for own in self.splits.values() for name in own)

    def removed(self, rows: Iterable[StudySample]) -> set[str]:
        """The prompts that the last run had, and that `rows` lack."""
        return self.prompts - {*self.absent} - prompts_of(map(row_hash, rows))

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
        before = {name for own in self.learned.values() for name in own if has_answer(name)}
        corrected = prompts_of(before) & prompts_of(now["train"] - before)
        new = (prompts_of(now["train"]) - self.trained_prompts) | corrected if self.first_rows else set()
        earlier = {split: prompts_of(self.splits[split]) - prompts_of(now["train"]) for split in SPLITS}
        changes = {
            "first_rows": self.first_rows or len(now["train"]),
            "splits": {split: sorted(earlier[split] | prompts_of(now[split])) for split in SPLITS},
            "varied": sorted({*(self.varied or ())} | varied_prompts(rows)),
            "learned": {expert_id: sorted(own) for expert_id, own in learned.items()},
            "later": sorted(prompts_of(self.later) | new),
            "absent": sorted(self.prompts - prompts_of(map(row_hash, rows))),
        }
        return self.model_copy(update=changes)

    def with_expert(self, expert_id: str, rows: Sequence[StudySample]) -> Self:
        """The ledger after `add-expert` on `rows`. They take its splits, unless they were already learned."""
        learned = prompts_of(name for own in self.learned.values() for name in own)
        given = {split: {row_hash(row) for row in rows if row.split == split} for split in SPLITS}
        moved = prompts_of(map(row_hash, rows)) - learned
        changes = {
            "first_rows": self.first_rows + sum(prompt_part(name) in moved for name in given["train"]),
            "splits": {
                split: sorted((prompts_of(names) - moved) | (prompts_of(given[split]) & moved))
                for split, names in self.splits.items()
            },
            "learned": self.learned | {expert_id: sorted(given["train"])},
            "later": sorted(prompts_of(self.later) - moved),
            "varied": None if self.varied is None else sorted({*self.varied} | varied_prompts(rows)),
            "absent": sorted({*self.absent} - prompts_of(map(row_hash, rows))),
        }
        return self.model_copy(update=changes)


def _digest(rows: Iterable[str]) -> str:
    return short_hash(sorted(rows))
