"""Where several rows have the same prompt: which answer counts."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field, replace

from router_core.data.known_rows import prompt_part, row_hash
from router_core.data.logs import Standing, logged_time, standing
from router_core.data.sample import StudySample


@dataclass(frozen=True)
class Revision:
    rows: list[StudySample]
    replaced: list[tuple[StudySample, StudySample]] = field(default_factory=list)
    """Each row that was left out, with the row whose answer counts."""
    corrections: frozenset[str] = frozenset()
    """The ids of the rows that a person has written to take the place of a wrong answer."""
    released: int = 0
    """The number of rows that have left the validation or test split, so that a correction is learned."""

    def with_corrections_in_train(self, pinned: Container[str]) -> "Revision":
        """Their linked rows follow, because a score on those would be flattered. `pinned` ids move none."""
        units = {r.unit for r in self.rows if r.sample_id in self.corrections and r.sample_id not in pinned}
        moved = {row.sample_id for row in self.rows if row.unit in units and row.split != "train"}
        rows = [replace(row, split="train") if row.sample_id in moved else row for row in self.rows]
        return replace(self, rows=rows, released=len(moved))


def revise(rows: Sequence[StudySample], order: Sequence[str], varied: Container[str]) -> Revision:
    """Keep each prompt's last answer of the highest standing. `order` has the ids as the files have them.

    The `varied` prompts may have several answers, unless feedback has corrected them.
    """
    places, replaced, corrections = {name: place for place, name in enumerate(order)}, [], set()
    for prompt, own in _by_prompt(rows).items():
        last = max(own, key=lambda row: (standing(row), logged_time(row), places[row.sample_id]))
        given = [row for row in own if standing(row) == Standing.GIVEN]
        counting = given if prompt in varied and standing(last) == Standing.GIVEN else [last]
        answers = {row.answer for row in counting}
        losers = [row for row in own if row.answer not in answers]
        replaced += [(row, last) for row in losers]
        if standing(last) == Standing.CORRECTED or any(standing(row) == Standing.GIVEN for row in losers):
            corrections.add(last.sample_id)
    gone = {row.sample_id for row, _ in replaced}
    return Revision([row for row in rows if row.sample_id not in gone], replaced, frozenset(corrections))


def varied_prompts(rows: Iterable[StudySample]) -> set[str]:
    """The hashes of the prompts that have several answers."""
    return {prompt for prompt, own in _by_prompt(rows).items() if len({row.answer for row in own}) > 1}


def _by_prompt(rows: Iterable[StudySample]) -> dict[str, list[StudySample]]:
    groups = defaultdict(list)
    for row in rows:
        groups[prompt_part(row_hash(row))].append(row)
    return groups
