"""The cache of an endpoint's replies. Each has its own file, so that a killed run loses none of them."""

from dataclasses import asdict, dataclass

from router_core.endpoint.requests import Outcome
from storage.workspace import Workspace


@dataclass(frozen=True)
class Replies:
    workspace: Workspace

    def get(self, key: str) -> Outcome | None:
        try:
            return Outcome(**self.workspace.read_json(_name(key)))
        except (FileNotFoundError, ValueError, TypeError):
            return None

    def put(self, key: str, outcome: Outcome) -> None:
        self.workspace.write_json(_name(key), asdict(outcome))


def _name(key: str) -> str:
    return f"replies/{key[:2]}/{key}.json"
