"""`results.duckdb`, which is derived from the run records and the artifacts."""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
import pyarrow as pa

from router_core.errors import InputError, suggest
from storage.artifacts import Artifact
from storage.locks import lock
from storage.runs import RunRecord, all_runs
from storage.workspace import Workspace

logger = logging.getLogger(__name__)

DATABASE = "results.duckdb"
_SCHEMA = ("stored", "history", "latest", "ari", "purity", "sensitivity")


def read_sql(name: str) -> str:
    return (files("storage") / "sql" / f"{name}.sql").read_text(encoding="utf-8")


def publish(workspace: Workspace) -> None:
    """Build a new database and swap it in. A reader that has the old file open can keep using it."""
    # Of two runs that publish at once, the one that read the records last must also install last.
    with lock(workspace, "publish"), workspace.scratch() as folder:
        _build(workspace, folder / DATABASE)
        workspace.install(folder / DATABASE, DATABASE)


@contextmanager
def connect(workspace: Workspace, read_only: bool = True) -> Iterator[duckdb.DuckDBPyConnection]:
    """Connect to a private copy, so that another program's lock on the real file does not matter.

    If the file has another version's schema, the copy is rebuilt from the runs. The next run replaces the
    file itself, so reading needs no right to write, and overwrites nothing.
    """
    if not workspace.exists(DATABASE):
        publish(workspace)
    with TemporaryDirectory() as folder:
        copy = Path(folder) / DATABASE
        workspace.fs.get_file(workspace.path(DATABASE), str(copy))
        try:
            database = duckdb.connect(copy, read_only=read_only)
        except duckdb.Error:
            raise InputError(
                f"{workspace.path(DATABASE)} cannot be read. Delete it, and it is rebuilt."
            ) from None
        is_current = database.sql(read_sql("schema_version")).fetchall() == [(_schema_version(),)]
        if not is_current and workspace.names_in("runs"):
            database.close()
            copy.unlink()
            _build(workspace, copy)
            database = duckdb.connect(copy, read_only=read_only)
        with database:
            yield database


@dataclass(frozen=True)
class RunResults:
    """One run's results, through the queries in `sql/` whose first parameter is the run's name."""

    database: duckdb.DuckDBPyConnection
    run: str
    run_id: str
    notes: Sequence[dict[str, Any]] = ()
    written: Mapping[str, Any] = field(default_factory=dict)
    """What `train` recorded about the bundle that it wrote."""
    title: str | None = None
    """The name that the run was given in the Prefect UI."""

    def rows(self, name: str, *parameters: Any) -> list[dict[str, Any]]:
        return self.database.sql(read_sql(name), params=[self.run, *parameters]).to_arrow_table().to_pylist()


@contextmanager
def run_results(workspace: Workspace, name_or_id: str | None = None) -> Iterator[RunResults]:
    """The run with this id, or the latest with this name. By default, the run that started last."""
    with connect(workspace, read_only=False) as database:
        runs = database.sql(read_sql("reportable_runs")).fetchall()
        if not runs:
            raise InputError("The workspace holds no study.")
        matching = [(run_id, name) for run_id, name in runs if name_or_id in (None, run_id, name)]
        if not matching:
            names = dict.fromkeys(name for _, name in runs)
            raise InputError(f"The workspace has no run {name_or_id!r}. {suggest(str(name_or_id), names)}")
        run_id, name = matching[0]
        database.execute(read_sql("show_only_run"), [run_id])
        recorded = RunRecord(workspace, run_id).read()
        notes, written, title = (
            (recorded.notes, recorded.written, recorded.title) if recorded else ([], [], None)
        )
        yield RunResults(database, name, run_id, notes, written[-1] if written else {}, title)


def query(workspace: Workspace, sql: str, parameters: Sequence[Any] = ()) -> pa.Table:
    with connect(workspace) as database:
        try:
            result = database.sql(sql, params=parameters)
            if result is None:
                raise InputError("The query returns no table. Write a SELECT.")
            return result.to_arrow_table()
        except duckdb.Error as error:
            raise InputError(str(error)) from None


def _schema_version() -> str:
    return hashlib.sha256("".join(map(read_sql, _SCHEMA)).encode()).hexdigest()


def _build(workspace: Workspace, file: Path) -> None:
    with duckdb.connect(file) as database:
        database.begin()
        for script in _SCHEMA:
            database.execute(read_sql(script))
        database.execute(f"COMMENT ON TABLE stored.runs IS '{_schema_version()}'")
        _load_runs(database, workspace)
        _load_artifacts(database, workspace)
        database.commit()


def _load_runs(database: duckdb.DuckDBPyConnection, workspace: Workspace) -> None:
    runs, artifacts, tasks = [], [], []
    for found in all_runs(workspace):
        runs.append(
            found.run | {n: json.dumps(found.run.get(n), ensure_ascii=False) for n in ("config", "packages")}
        )
        artifacts += [{"run_id": found.run["run_id"], **entry} for entry in found.artifacts]
        tasks += [{"run_id": found.run["run_id"], **entry} for entry in found.tasks]
    for name, rows in (("runs", runs), ("run_artifacts", artifacts), ("tasks", tasks)):
        _insert(database, name, _table(rows))


def _load_artifacts(database: duckdb.DuckDBPyConnection, workspace: Workspace) -> None:
    tables = {f"{name}.parquet": name for (name,) in database.sql("SHOW TABLES FROM stored").fetchall()}
    for stage, key, shown_in in database.sql(read_sql("artifacts_to_load")).fetchall():
        artifact = Artifact(workspace, stage, key)
        if artifact.is_intact(".parquet"):
            for name in artifact.manifest()["files"].keys() & tables:
                rows = artifact.table(name)
                _insert(database, tables[name], rows.append_column("key", pa.repeat(key, len(rows))))
        elif shown_in:
            logger.warning(
                "%s is missing or damaged; run %r again to restore its rows.", artifact.name, shown_in
            )


def _table(rows: list[dict[str, Any]]) -> pa.Table:
    return pa.table(
        {name: [row.get(name) for row in rows] for name in {name for row in rows for name in row}}
    )


def _insert(database: duckdb.DuckDBPyConnection, name: str, rows: pa.Table) -> None:
    if len(rows):
        database.register("incoming", rows)
        database.execute(f"INSERT INTO stored.{name} BY NAME FROM incoming")
        database.unregister("incoming")
