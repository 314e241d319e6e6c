"""The rows of Parquet and Arrow files, as the records that JSON Lines would hold."""

import json
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from longctx.data.fields import check_columns
from longctx.errors import DataError

_BATCH_BYTES = 1 << 20
_BATCH_ROWS = 256


def read_parquet(path: Path, text_field: str | None) -> Iterator[tuple[int, Any]]:
    """Yield each row with its number."""
    import pyarrow.parquet

    def batches(source: Any) -> Iterator[Any]:
        # By default, pyarrow reads whole row groups ahead, and a file may be a single one.
        file = pyarrow.parquet.ParquetFile(source, pre_buffer=False, buffer_size=_BATCH_BYTES)
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            rows = min(_BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1) + 1, _BATCH_ROWS)
            yield from file.iter_batches(rows, row_groups=[index], use_threads=False)

    return _rows_of(path, text_field, batches, "a Parquet file")


def read_arrow(path: Path, text_field: str | None) -> Iterator[tuple[int, Any]]:
    """Yield each row with its number, from a stream, as `datasets` saves it, or from a Feather file."""
    import pyarrow.ipc

    def batches(source: Any) -> Iterator[Any]:
        if source.read_at(6, 0) == b"ARROW1":
            file = pyarrow.ipc.open_file(source)
            return map(file.get_batch, range(file.num_record_batches))
        source.seek(0)
        return iter(pyarrow.ipc.open_stream(source))

    return _rows_of(path, text_field, batches, "an Arrow stream or file")


def _rows_of(
    path: Path, text_field: str | None, batches: Callable[[Any], Iterator[Any]], kind: str
) -> Iterator[tuple[int, Any]]:
    import pyarrow

    def rows(batch: Any) -> Iterator[Any]:
        check_columns(names := batch.schema.names, text_field, path)
        for start in range(0, len(batch), _BATCH_ROWS):
            columns = map(_values, batch.slice(start, _BATCH_ROWS).columns)
            yield from (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))

    try:
        with pyarrow.OSFile(str(path)) as source:
            yield from enumerate(chain.from_iterable(map(rows, batches(source))), 1)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise DataError(f"{path} is not {kind}, or is damaged ({cause}). Fetch or save it again.") from error


def _values(column: Any) -> list[Any]:
    """Convert a column. A value that Python cannot hold, such as a date after 9999, is an error only if it is used."""
    try:
        return [_as_in_json(value, column.type) for value in column.to_pylist()]
    except (ValueError, OverflowError, LookupError, NotImplementedError, RecursionError):
        if len(column) == 1:
            return [column.type]  # which a reader of the field refuses by name
        return [_values(column.slice(index, 1))[0] for index in range(len(column))]


def _as_in_json(value: Any, kind: Any) -> Any:
    if isinstance(value, str):  # `datasets` stores a field whose type varies as JSON
        return json.loads(value) if getattr(kind, "extension_name", "") == "arrow.json" else value
    if not kind.num_fields:
        return value
    if isinstance(value, dict):  # each struct has null for the fields that only the others have
        return {name: _as_in_json(item, kind.field(name).type) for name, item in value.items() if item is not None}
    if isinstance(value, list) and not (value and isinstance(value[0], int | float)):
        return [_as_in_json(item, kind.field(0).type) for item in value]
    return value
