"""The Parquet tables inside artifacts. Those that `sql/stored.sql` also defines are published to DuckDB."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from router_core.data.sample import StudySample
from storage.artifacts import Artifact

_AS_JSON = ("history", "tools", "metadata", "tool_turns", "message")


def _schema(text: str = "", integer: str = "", real: str = "", flag: str = "") -> pa.Schema:
    kinds = ((text, pa.string()), (integer, pa.int64()), (real, pa.float64()), (flag, pa.bool_()))
    return pa.schema([(name, kind) for names, kind in kinds for name in names.split()])


_SCHEMAS = {
    "samples": _schema(
        "sample_id source split unit language format topic question answer id group " + " ".join(_AS_JSON),
        flag="language_detected",
    ).append(pa.field("choices", pa.list_(pa.string()))),
    "omissions": _schema("source file place kind reason sample_id"),
    "shard_index": _schema("key split", "start stop bytes question_bytes"),
    "funnel_curves": _schema("split", "epoch", "loss cosine"),
    "lengths": _schema("sample_id", "tokens", "", "after_text"),
    "turns": _schema("sample_id", "tokens", "share", "after_text"),
    "assignments": _schema("sample_id", "cluster"),
    "routes": _schema("sample_id", "cluster", "confidence distance", "fallback"),
    "choices": _schema("setting value reason", "", "score", "chosen"),
    "points": _schema("sample_id", "", "x y"),
    "tags": _schema("sample_id topic tagger failure detail"),
    "verdicts": _schema("sample_id failure reason", "", "score"),
    "failures": _schema("failure", "count"),
    "latency": _schema("method engine stage", "prompt_tokens repeat", "milliseconds"),
    "adapters": _schema(
        "", "first_block steps train_rows validation_rows kept_step", "train_loss validation_loss", "levelled"
    ),
    "adapter_curves": _schema("split", "step", "loss"),
    "compute": _schema("part", "steps", "seconds"),
    "generated": _schema("sample_id answer", real="logprob"),
    "bundle_routes": _schema("sample_id expert", "", "confidence distance", "fallback"),
    "routed_answers": _schema("sample_id expert answer", real="logprob"),
    "confidences": _schema("sample_id", "", "probability answer_confidence", "correct fallback"),
    "coverage": _schema(real="target_accuracy threshold share accuracy"),
    "answers": _schema("sample_id expert answer scorer failure reason", "", "score"),
    "scores": _schema("source scorer", "n failed", "score ci_low ci_high"),
}


def write_table(folder: Path, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
    pq.write_table(
        pa.Table.from_pylist(list(rows), _SCHEMAS[name]), folder / f"{name}.parquet", compression="zstd"
    )


def read_table(artifact: Artifact, name: str) -> list[dict[str, Any]]:
    return artifact.table(f"{name}.parquet").to_pylist()


def write_samples(folder: Path, samples: Iterable[StudySample]) -> None:
    rows = (
        vars(s) | {name: json.dumps(getattr(s, name), ensure_ascii=False) for name in _AS_JSON}
        for s in samples
    )
    write_table(folder, "samples", rows)


def read_samples(artifact: Artifact) -> list[StudySample]:
    return to_samples(artifact.table("samples.parquet"))


def to_samples(table: pa.Table) -> list[StudySample]:
    return [
        StudySample(**row | {name: json.loads(row[name]) for name in _AS_JSON if name in row})
        for row in table.to_pylist()
    ]


def write_vectors(
    folder: Path, sample_ids: Sequence[str], vectors: np.ndarray, name: str = "vectors"
) -> None:
    column = pa.FixedSizeListArray.from_arrays(vectors.astype(np.float32).ravel(), vectors.shape[1])
    table = pa.table({"sample_id": sample_ids, "vector": column})
    pq.write_table(table, folder / f"{name}.parquet", use_dictionary=False)


def read_vectors(artifact: Artifact, sample_ids: Sequence[str], name: str = "vectors") -> np.ndarray:
    """The vectors of these samples, in this order."""
    table = artifact.table(f"{name}.parquet")
    rows = {sample_id: row for row, sample_id in enumerate(table["sample_id"].to_pylist())}
    vectors = table["vector"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)
    return vectors[[rows[sample_id] for sample_id in sample_ids]]
