"""Reads the numbers of a Parquet file with pyarrow, for the core to judge."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from whynan import _core
from whynan._check.storage import open_file

_VALUES_PER_BATCH = 1 << 20
_READ_BUFFER_BYTES = 1 << 16
_ITEM_BYTES = 8  # Of a double, and of a row number.


def scan(scanning: _core.Scanning) -> None:
    """Check the columns of numbers, also those within lists and structs."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    # pyarrow would take a path with a colon for a URI.
    with open_file(scanning) as stream:
        file = pq.ParquetFile(stream, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False)
        # The field that each column of numbers is in, and its own name.
        leaves = [
            (field.name, name)
            for field in file.schema_arrow
            for name, _, _ in _numbers_in(field.name, pa.nulls(0, field.type), None)
        ]
        columns = _core.ColumnScan(scanning, [name for _, name in leaves])
        _feed(file, leaves, range(len(leaves)), columns)
        _feed(file, leaves, columns.judge(), columns)
        columns.report(scanning, file.metadata.num_rows)


def _feed(
    file: Any, leaves: list[tuple[str, str]], wanted: Sequence[int], columns: _core.ColumnScan
) -> None:
    if not wanted:
        return
    indices = {leaves[index]: index for index in wanted}
    fields = list(dict.fromkeys(field for field, _ in indices))
    first_row = 0
    for batch in file.iter_batches(_batch_rows(file.metadata), columns=fields, use_threads=False):
        for field, column in zip(batch.schema.names, batch.columns):
            for name, values, rows in _numbers_in(field, column, None):
                index = indices.get((field, name))
                if index is not None and len(values) > 0:
                    row_view = None if rows is None else _view(rows, "q")
                    columns.add(index, _view(values, "d"), first_row, row_view)
        first_row += batch.num_rows


def _batch_rows(metadata: Any) -> int:
    """One row may hold a whole embedding or image."""
    if metadata.num_row_groups == 0:
        return 1
    group = metadata.row_group(0)
    values = sum(group.column(index).num_values for index in range(group.num_columns))
    return max(1, _VALUES_PER_BATCH * group.num_rows // max(1, values))


def _numbers_in(name: str, column: Any, rows: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield a name, doubles with NaN for null, and the row of each, or None if it is its index."""
    import pyarrow as pa

    kind, types = column.type, pa.types
    if isinstance(kind, pa.BaseExtensionType):
        yield from _numbers_in(name, column.storage, rows)
    elif types.is_dictionary(kind):
        yield from _numbers_in(name, column.dictionary_decode(), rows)
    elif types.is_struct(kind):
        for field, child in zip(kind, column.flatten()):
            yield from _numbers_in(f"{name}.{field.name}", child, rows)
    elif types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        yield from _numbers_in_lists(name, column, rows)
    elif types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind):
        yield name, column.cast(pa.float64(), safe=False).fill_null(math.nan), rows


def _numbers_in_lists(name: str, lists: Any, rows: Any) -> Iterator[tuple[str, Any, Any]]:
    import pyarrow as pa
    import pyarrow.compute as pc

    if lists.null_count > 0:
        # A list that is null counts as one missing value.
        kind = pa.large_list(lists.type.value_type)
        lists = lists.cast(kind).fill_null(pa.scalar([None], kind))
    parents = pc.list_parent_indices(lists).cast(pa.int64())
    yield from _numbers_in(name, lists.flatten(), parents if rows is None else rows.take(parents))


def _view(values: Any, code: Literal["d", "q"]) -> Any:
    """The values of an Arrow array without nulls, with no need for NumPy."""
    data = memoryview(values.buffers()[1]).cast("B")
    return data[values.offset * _ITEM_BYTES : (values.offset + len(values)) * _ITEM_BYTES].cast(
        code
    )
