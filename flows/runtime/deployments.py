"""Which deployments of ./prefect.yaml the pool applies, and what that changes on the server."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from prefect.client.orchestration import SyncPrefectClient

Deployments = dict[str, dict[str, Any]]  # by `flow/name`

_OLD_NAME = "old-name"
_EDITABLE = {
    *("description", "tags", "paused", "job_variables", "enforce_parameter_schema"),
    *("work_pool_name", "work_queue_name", "concurrency_options"),
}


def selection(stored: Deployments, old_names: bool) -> list[str]:
    """Arguments for `prefect deploy`. An old name is skipped, unless it is asked for or already in use."""
    listed = yaml.safe_load(Path("prefect.yaml").read_bytes())["deployments"]
    old = {entry["name"] for entry in listed if _OLD_NAME in (entry.get("tags") or ())}
    if old_names or not old or any(name.partition("/")[2] in old for name in stored):
        return ["--all"]
    return [
        f"--name={entry['entrypoint'].rpartition(':')[2]}/{entry['name']}"
        for entry in listed
        if _OLD_NAME not in (entry.get("tags") or ())
    ]


def stored_deployments(client: SyncPrefectClient) -> Deployments:
    """What a user can edit in the UI."""
    return {
        f"{client.read_flow(found.flow_id).name}/{found.name}": {
            **found.model_dump(mode="json", include=_EDITABLE),
            "parameters": _without_defaults(
                found.parameters, schema := found.parameter_openapi_schema or {}, schema
            ),
            "concurrency_limit": found.global_concurrency_limit and found.global_concurrency_limit.limit,
            "schedules": [
                {**entry.schedule.model_dump(mode="json", exclude={"anchor_date"}), "active": entry.active}
                for entry in found.schedules
            ],
        }
        for found in client.read_deployments()
    }


def replaced(before: Deployments, after: Deployments) -> Iterator[str]:
    """One line per value that has changed, so that the user can put it into prefect.yaml."""
    for name in sorted(before.keys() & after.keys()):
        old, new = dict(_flat(before[name])), dict(_flat(after[name]))
        for key in {**old, **new}:
            if old.get(key) != new.get(key):
                was, now = (repr(values[key]) if key in values else "not set" for values in (old, new))
                yield f"{name}: {key} was {was}, and is now {now}."


def _without_defaults(value: Any, field: dict[str, Any], schema: dict[str, Any]) -> Any:
    """The form saves every default too, and they would bury the one value that was edited."""
    field = schema["definitions"][field["$ref"].rpartition("/")[2]] if "$ref" in field else field
    if isinstance(value, list):
        return [_without_defaults(item, field.get("items", {}), schema) for item in value]
    if not isinstance(value, dict):
        return value
    fields = field.get("properties", {})
    return {
        key: _without_defaults(item, fields.get(key, {}), schema)
        for key, item in value.items()
        if item != fields.get(key, {}).get("default")
    }


def _flat(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
