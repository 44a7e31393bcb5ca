"""`profile.json`: what each expert was trained on, and how it scored. Serving does not read it."""

import json
from collections.abc import Mapping

from pydantic import Field, NonNegativeInt, PositiveInt

from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import PROFILE
from router_core.data.units import short_hash
from router_core.settings import Settings


class ExpertScore(Settings):
    """The mean over the test rows that were routed to an expert, for one scorer."""

    scorer: str
    n: PositiveInt
    score: float
    one_adapter: float | None = None
    """The mean of one adapter for all topics, on the same rows."""
    ci_low: float | None = None
    ci_high: float | None = None
    """The 95% interval of `score - one_adapter`. None if the rows are too few."""

    def cells(self) -> list[str]:
        """For a table: the scorer, n, the score, one adapter's score, and their difference."""
        own = [self.scorer, str(self.n), f"{self.score:.3f}"]
        if self.one_adapter is None:
            return [*own, "", ""]
        interval = "" if self.ci_low is None else f" ({self.ci_low:+.3f} to {self.ci_high:+.3f})"
        return [*own, f"{self.one_adapter:.3f}", f"{self.score - self.one_adapter:+.3f}{interval}"]


class ExpertProfile(Settings):
    """It holds no row's text. The counts are of training rows, with the largest first."""

    rows: NonNegativeInt
    languages: dict[str, int] = Field(default_factory=dict)
    topics: dict[str, int] = Field(default_factory=dict)
    endpoints: dict[str, int] = Field(default_factory=dict)
    tags: dict[str, int] = Field(default_factory=dict)
    words: list[str] = Field(default_factory=list)
    """The words that set its rows apart from the other experts' rows."""
    typical: list[str] = Field(default_factory=list)
    """The `question_digest` of its most central training rows, by which a workspace can show their text."""
    scores: list[ExpertScore] = Field(default_factory=list)


Profiles = Mapping[str, ExpertProfile]  # by expert id


def question_digest(question: str) -> str:
    return short_hash(question)


def shares(counts: Mapping[str, int], rows: int, most: int = 4) -> str:
    """Such as "en 60%, de 40%"."""
    leading = [f"{label} {count / rows:.0%}" for label, count in [*counts.items()][:most]]
    return ", ".join(leading + ["..."] * (len(counts) > most))


def read_profiles(bundle: Bundle) -> dict[str, ExpertProfile]:
    """Empty for a bundle from a release without profiles."""
    stored = json.loads(bundle.read(PROFILE))["experts"] if PROFILE in bundle.manifest.files else {}
    return {expert_id: ExpertProfile.parse(values) for expert_id, values in stored.items()}


def profile_file(profiles: Profiles) -> bytes:
    experts = {expert_id: profile.model_dump() for expert_id, profile in profiles.items()}
    return json.dumps({"experts": experts}, ensure_ascii=False, indent=2).encode() + b"\n"
