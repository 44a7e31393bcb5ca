"""The categories that samples are tagged with."""

import csv
from pathlib import Path

from pydantic import Field, PositiveInt

from router_core.endpoint.config import EndpointConfig
from router_core.errors import InputError
from router_core.settings import Several

# Tier 1 of the Content Taxonomy 3.1, by the IAB Technology Laboratory, under CC BY 3.0.
IAB_TIER_1 = (
    "Attractions",
    "Automotive",
    "Books and Literature",
    "Business and Finance",
    "Careers",
    "Communication",
    "Crime",
    "Disasters",
    "Education",
    "Entertainment",
    "Events",
    "Family and Relationships",
    "Fine Art",
    "Food & Drink",
    "Genres",
    "Healthy Living",
    "Hobbies & Interests",
    "Holidays",
    "Home & Garden",
    "Law",
    "Medical Health",
    "Personal Celebrations & Life Events",
    "Personal Finance",
    "Pets",
    "Politics",
    "Pop Culture",
    "Real Estate",
    "Religion & Spirituality",
    "Science",
    "Sensitive Topics",
    "Shopping",
    "Sports",
    "Style & Fashion",
    "Technology & Computing",
    "Travel",
    "Video Gaming",
    "War and Conflicts",
)


class TaggerConfig(EndpointConfig):
    """The `tagger` section."""

    operational = EndpointConfig.operational | {"enabled", "taxonomy", "tier", "categories"}  # see `names`

    enabled: bool = True
    """Whether to tag rows that have no topic. Uses the endpoint if one is set, else the sentence encoder."""
    categories: Several[str] | None = Field(default=None, min_length=2)
    """Your own list of topic categories. Default: the 37 tier-1 categories of the IAB Content Taxonomy."""
    taxonomy: str | None = None
    """A TSV file of categories, in columns `Tier 1`, `Tier 2` and so on. Do not also set `categories`."""
    tier: PositiveInt = 1
    """The deepest tier of the `taxonomy` file to use."""

    def names(self) -> list[str]:
        if self.taxonomy and self.categories:
            raise InputError("tagger: give `categories` or `taxonomy`, not both.")
        if self.tier > 1 and not self.taxonomy:
            raise InputError("tagger.tier needs tagger.taxonomy: only tier 1 is built in.")
        return _read_tier(self.taxonomy, self.tier) if self.taxonomy else list(self.categories or IAB_TIER_1)


def _read_tier(path: str, tier: int) -> list[str]:
    """Return each category as `Parent > Child`. A branch that ends above `tier` is kept as it is."""
    try:
        with Path(path).open(encoding="utf-8-sig", newline="") as file:
            rows = [[cell.strip() for cell in row] for row in csv.reader(file, delimiter="\t")]
    except (OSError, UnicodeError, csv.Error) as error:
        raise InputError(f"tagger.taxonomy cannot be read: {error}") from None
    wanted = [f"Tier {number}" for number in range(1, tier + 1)]
    start = next((index for index, row in enumerate(rows) if set(wanted) <= set(row)), None)
    if start is None:
        raise InputError(f"{path} has no header with the columns {wanted}. Its first rows are {rows[:2]}.")
    records = (dict(zip(rows[start], row, strict=False)) for row in rows[start + 1 :])
    branches = dict.fromkeys(tuple(filter(None, map(cells.get, wanted))) for cells in records)
    parents = {branch[:depth] for branch in branches for depth in range(len(branch))}
    names = [" > ".join(branch) for branch in branches if branch and branch not in parents]
    if len(names) < 2:
        raise InputError(f"{path} has fewer than two categories.")
    return names
