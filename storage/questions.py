"""Find the text of training questions that a bundle knows only by their digests."""

from collections.abc import Iterable

from router_core.bundle.profile import question_digest
from storage.artifacts import Artifact
from storage.workspace import Workspace


def find_questions(workspace: Workspace, digests: Iterable[str]) -> dict[str, str]:
    """By digest. Any run's samples may have them, because a bundle's experts can come from several runs."""
    wanted, found = set(digests), dict[str, str]()
    for key in workspace.names_in("artifacts/samples"):
        if len(found) < len(wanted) and (samples := Artifact(workspace, "samples", key)).is_intact():
            questions = samples.table("samples.parquet", ["question"])["question"].to_pylist()
            found |= {digest: text for text in questions if (digest := question_digest(text)) in wanted}
    return found
