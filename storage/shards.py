"""One layer's token states as Parquet shards. Each shard is an artifact, with one row per sample.

`question` and `answer` are lists with one item per token. An item is the token's vector as raw little-endian
bytes, because Parquet has no bfloat16. The file's metadata gives the dtype. `question_attention` holds the
attention that each token receives. It and `answer` are left out unless a run reads them.

`text` is what those tokens spell, and `after_text` says if they are not the start of their turn. The shards
of earlier releases lack both.

A shard with chats has a second file, with one row for each turn that decides a chat's route.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from router_core.backbone.batching import in_batches
from router_core.backbone.tokens import SampleStates, TokenStates
from router_core.data.sample import Split
from router_core.pooling.finder import Question
from storage.artifacts import Artifact
from storage.tables import read_table

STAGE, _FILE, _ATTENTION = "shards", "states.parquet", "question_attention"
# Empty files mark what a shard lacks, because those of the first release have everything.
_NO_ANSWERS, _NO_ATTENTION = "questions_only", "no_attention"
_TURNS, _ABOUT = "turns.parquet", ["sample_id", "text", "after_text", "share"]
_NO_STATES = TokenStates(torch.empty(0, 0), torch.empty(0))
_SHUFFLE_WINDOW = 4  # shards in memory at once
_DICTIONARY_BYTES = 2**30  # Parquet stops looking for repeats beyond this. A page must stay below 2 GB


def write_shard(
    folder: Path,
    sample_ids: Sequence[str],
    questions: Sequence[Question],
    answers: Sequence[TokenStates] | None,
    attention: bool = True,
) -> None:
    if answers is None:
        (folder / _NO_ANSWERS).touch()
    if not attention:
        (folder / _NO_ATTENTION).touch()
    _write(folder / _FILE, {"sample_id": pa.array(sample_ids)}, questions, answers, attention)


def write_turns(folder: Path, rows: Sequence[tuple[str, Question, float]], attention: bool) -> None:
    """Each row has a sample's id, the question in one of its turns, and that turn's share."""
    sample_ids, questions, shares = zip(*rows, strict=True)
    columns = {"sample_id": pa.array(sample_ids), "share": pa.array(shares)}
    _write(folder / _TURNS, columns, questions, None, attention)


def _write(
    path: Path,
    columns: dict[str, pa.Array],
    questions: Sequence[Question],
    answers: Sequence[TokenStates] | None,
    attention: bool,
) -> None:
    columns |= {name: pa.array([getattr(q, name) for q in questions]) for name in ("text", "after_text")}
    sides = {"question": [q.states for q in questions], **({"answer": answers} if answers else {})}
    for side, texts in sides.items():
        offsets = np.cumsum([0, *(len(text.states) for text in texts)])
        raw = torch.cat([text.states for text in texts]).view(torch.uint8).numpy()
        tokens = pa.Array.from_buffers(pa.binary(raw.shape[1]), len(raw), [None, pa.py_buffer(raw)])
        columns[side] = pa.ListArray.from_arrays(offsets, tokens)
        if attention and side == "question":
            received = torch.cat([text.received for text in texts]).numpy()
            columns[_ATTENTION] = pa.ListArray.from_arrays(offsets, received)
    table = pa.table(columns, metadata={"dtype": str(texts[0].states.dtype).removeprefix("torch.")})
    # States barely compress. But prompts that start alike, as with a chat template or the turns of one chat,
    # have the same states there, and a dictionary stores each of those once.
    pq.write_table(
        table,
        path,
        compression="none",
        use_dictionary=[f"{side}.list.element" for side in sides],
        dictionary_pagesize_limit=_DICTIONARY_BYTES,
        write_statistics=False,
    )


def has_answers(shard: Artifact) -> bool:
    return _NO_ANSWERS not in shard.manifest()["files"]


def has_attention(shard: Artifact) -> bool:
    return _NO_ATTENTION not in shard.manifest()["files"]


@dataclass(frozen=True)
class Shards:
    """Reads the shards that an index lists, a few at a time."""

    index: Artifact

    @cached_property
    def listed(self) -> list[dict[str, Any]]:
        return read_table(self.index, "shard_index")

    @property
    def width(self) -> int:
        return next(self.questions())[1][0].states.shape[1]

    def count(self, split: Split) -> int:
        return sum(shard["stop"] - shard["start"] for shard in self.listed if shard["split"] == split)

    def questions(self) -> Iterator[tuple[list[dict[str, Any]], list[TokenStates]]]:
        """Yield the rows and question states of each shard, for all splits."""
        for shard in self.listed:
            table = self._table(shard["key"], [*_ABOUT, "question", _ATTENTION])
            yield _rows(table), _texts(table, "question")

    def turns(self) -> Iterator[tuple[list[dict[str, Any]], list[TokenStates]]]:
        """Yield the rows and states that `write_turns` stored, for each shard that has some."""
        for shard in self.listed:
            if _TURNS in Artifact(self.index.workspace, STAGE, shard["key"]).manifest()["files"]:
                table = self._table(shard["key"], name=_TURNS)
                yield _rows(table), _texts(table, "question")

    def pairs(self, split: Split, shuffle: random.Random | None = None) -> Iterator[SampleStates]:
        """Each shard is already a random sample of its split, so shuffling a few at a time is enough."""
        keys = [shard["key"] for shard in self.listed if shard["split"] == split]
        if shuffle:
            shuffle.shuffle(keys)
        for window in in_batches(keys, _SHUFFLE_WINDOW):
            pairs: list[SampleStates] = []
            for table in map(self._table, window):
                answers = _texts(table, "answer") if "answer" in table.column_names else repeat(_NO_STATES)
                pairs += map(SampleStates, table["sample_id"].to_pylist(), _texts(table, "question"), answers)
            if shuffle:
                shuffle.shuffle(pairs)
            yield from pairs

    def _table(self, key: str, columns: list[str] | None = None, name: str = _FILE) -> pa.Table:
        content = Artifact(self.index.workspace, STAGE, key).verified(name)
        return pq.ParquetFile(pa.BufferReader(content)).read(columns)


def _rows(table: pa.Table) -> list[dict[str, Any]]:
    return table.select([name for name in _ABOUT if name in table.column_names]).to_pylist()


def _texts(table: pa.Table, side: str) -> list[TokenStates]:
    column = table[side].combine_chunks()
    tokens, lengths = column.flatten(), column.value_lengths().to_pylist()
    size = tokens.type.byte_width
    raw = np.frombuffer(tokens.buffers()[1], np.uint8, len(tokens) * size, tokens.offset * size)
    dtype = getattr(torch, table.schema.metadata[b"dtype"].decode())
    states = torch.tensor(raw).view(dtype).view(len(tokens), -1)
    received = torch.zeros(len(tokens))
    if side == "question" and _ATTENTION in table.column_names:
        received = torch.tensor(table[_ATTENTION].combine_chunks().flatten().to_numpy())
    return [TokenStates(*parts) for parts in zip(states.split(lengths), received.split(lengths), strict=True)]
