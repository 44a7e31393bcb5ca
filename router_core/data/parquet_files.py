"""Read rows from Parquet files."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from router_core.data.cells import without_nulls
from router_core.data.rows import MAX_CHARACTERS, TOO_LONG, Row, within_limits
from router_core.data.unpacking import Allowance
from router_core.errors import InputError

_BATCH_ROWS, _BATCH_BYTES = 4096, 10**8  # while measuring
_VALUE_BYTES = 8  # of an item in a list


def measure_parquet(file: IO[bytes], allowance: Allowance) -> None:
    """The stated sizes are not enough, because a long text that every row repeats is stored only once."""
    import pyarrow.parquet as pq

    with _parquet_errors():
        table = pq.ParquetFile(file)
        for number in range(table.num_row_groups):
            group = table.metadata.row_group(number)
            if group.total_byte_size > 4 * MAX_CHARACTERS * max(group.num_rows, 1):
                raise InputError(f"a row {TOO_LONG}")
            chunks = [*map(group.column, range(group.num_columns))]
            stated = sum(chunk.total_uncompressed_size + _VALUE_BYTES * chunk.num_values for chunk in chunks)
            allowance.spend(stated, items=group.num_rows * len(table.schema_arrow))
            texts = [chunk for chunk in chunks if chunk.physical_type.endswith("BYTE_ARRAY")]
            repeating = [c for c in texts if c.has_dictionary_page or "DELTA_BYTE_ARRAY" in c.encodings]
            size = 0
            for batch in _batches(file, table.metadata, number, repeating) if repeating else ():
                # What is stored has been spent already.
                before, size = size, size + sum(map(_unpacked_bytes, batch.columns))
                allowance.spend(max(size, stated) - max(before, stated))


def _batches(file: IO[bytes], metadata: Any, group: int, chunks: list[Any]) -> Iterator[Any]:
    """Some columns of a row group. Texts stay in their dictionary, or else few are read at once."""
    import pyarrow.parquet as pq

    # Arrow never reads JSON columns or delta encodings as a dictionary.
    columns = {column.path for column in metadata.schema if column.logical_type.type != "JSON"}
    kept = [
        chunk.path_in_schema
        for chunk in chunks
        if chunk.physical_type == "BYTE_ARRAY" and chunk.path_in_schema in columns
        if not any("DELTA" in name for name in chunk.encodings)
    ]
    longest = sum(chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema not in kept)
    rows = min(_BATCH_ROWS, _BATCH_BYTES // (longest + 1) + 1)
    table = pq.ParquetFile(file, metadata=metadata, read_dictionary=kept)
    return table.iter_batches(rows, [group], [chunk.path_in_schema for chunk in chunks], use_threads=False)


def _unpacked_bytes(array: Any) -> int:
    import pyarrow as pa
    import pyarrow.compute as pc

    if isinstance(array, pa.DictionaryArray):
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if isinstance(array, pa.StructArray):
        return sum(map(_unpacked_bytes, array.flatten()))
    return _unpacked_bytes(array.values) if pa.types.is_nested(array.type) else array.nbytes


def parquet_rows(file: IO[bytes]) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with _parquet_errors():
        table = pq.ParquetFile(file)
        # Read these types as text: Python has no nanoseconds, and prints a float32 0.1 with 17 digits.
        schema = pa.schema(
            column.with_type(pa.string())
            if pa.types.is_timestamp(column.type)
            or pa.types.is_date(column.type)
            or column.type == pa.float32()
            else column
            for column in table.schema_arrow
        )
        batches = (batch.cast(schema) for batch in table.iter_batches(16))
        rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
        for number, row in enumerate(rows, 1):
            within_limits(row, place := f"row {number}")
            yield Row(place, {column: without_nulls(value) for column, value in row.items()})


@contextmanager
def _parquet_errors() -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"not a Parquet file that can be read ({error})") from None
