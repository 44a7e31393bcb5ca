"""What has changed in each expert's training rows, and which experts that makes out of date."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from router_core.bundle.ledger import Ledger
from router_core.data.known_rows import has_answer, prompt_part, prompts_of

# A fresh start is advised once this share of the later rows fits no expert, or the data has grown this much.
_MANY_UNFIT, _MIN_UNFIT_ROWS, _MUCH_GROWTH = 0.15, 20, 0.5


@dataclass(frozen=True)
class Change:
    """One expert's training rows, as hashes."""

    learned: frozenset[str]
    rows: frozenset[str]
    removed: frozenset[str]
    """The learned rows that no expert has any more."""
    merged: bool
    """Whether `edit` made it from several experts, so that it was never trained as one."""
    unsure: bool = False
    """Whether some answers may be corrected, and it is not known which."""

    @property
    def added(self) -> frozenset[str]:
        """New and corrected rows."""
        return self.rows - self.learned

    @property
    def is_due(self) -> bool:
        """Whether the expert has to be retrained."""
        return bool(self.rows and (self.merged or self.unsure or self.removed or self.added))

    @property
    def summary(self) -> str:
        gone = prompts_of(self.removed)
        corrected = len(gone & prompts_of(self.added))
        counts = {
            "new": len(self.added) - corrected,
            "corrected": corrected,
            "removed": len(gone) - corrected,
        }
        marks = ["merged"] * self.merged + ["perhaps corrected answers"] * self.unsure
        return ", ".join([f"{n} {kind}" for kind, n in counts.items() if n] + marks)


def find_changes(
    ledger: Ledger, owners: Mapping[str, str], rows: Mapping[str, Collection[str]]
) -> dict[str, Change]:
    """`rows` has each expert's training rows. `owners` maps the ledger's ids to those experts."""
    learned, parts = defaultdict[str, set[str]](set), Counter(owners.values())
    for earlier, expert_id in owners.items():
        learned[expert_id].update(ledger.learned[earlier])
    present = {row for own in rows.values() for row in own}
    changes = {}
    for i, own in rows.items():
        # A row of which only the prompt is known counts as learned.
        prompts = {row for row in learned[i] if not has_answer(row)}
        known = (learned[i] - prompts_of(present)) | {row for row in own if prompt_part(row) in prompts}
        elsewhere = prompts_of(present) - prompts_of(own)  # a correction goes where its prompt is routed
        known = {row for row in known if prompt_part(row) not in elsewhere}
        changes[i] = Change(
            frozenset(known), frozenset(own), frozenset(known - present), parts[i] > 1, bool(prompts)
        )
    return changes


def reasons_to_start_afresh(first_rows: int, later: Sequence[str], unfit: Collection[str]) -> Iterator[str]:
    """`later` has the present training rows that the router and the trunk have not seen."""
    outside = sum(row in unfit for row in later)
    if outside >= max(_MIN_UNFIT_ROWS, _MANY_UNFIT * len(later)):
        yield f"{outside} of the {len(later)} rows that came after the router fit no expert"
    if len(later) > _MUCH_GROWTH * first_rows:
        yield f"the router learned from {first_rows} rows, and {len(later)} others have come since"
