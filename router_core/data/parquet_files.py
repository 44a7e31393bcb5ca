"""Read rows from Parquet files."""

from collections.abc import Iterator
from typing import IO, Any

from router_core.data.rows import MAX_CHARACTERS, TOO_LONG, Row, within_limits
from router_core.errors import InputError


def parquet_rows(file: IO[bytes]) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        table = pq.ParquetFile(file)
        for group in map(table.metadata.row_group, range(table.num_row_groups)):
            # Checked before decompressing.
            if group.total_byte_size > 4 * MAX_CHARACTERS * max(group.num_rows, 1):
                raise InputError(f"a row {TOO_LONG}")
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
            yield Row(place, {column: _without_nulls(value) for column, value in row.items()})
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"not a Parquet file that can be read ({error})") from None


def _without_nulls(value: Any) -> Any:
    """Drop null fields from structs.

    Parquet gives each struct the fields of all rows, so a call would get every other call's arguments.
    """
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
