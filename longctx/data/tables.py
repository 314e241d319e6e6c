"""The rows of Parquet, Arrow, CSV and TSV files, as the records that JSON Lines would hold."""

import csv
import io
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from longctx.data.json_records import MAX_RECORD_CHARS
from longctx.errors import DataError
from longctx.files import open_text, parse_json

_BATCH_BYTES = 1 << 20
_BATCH_ROWS = 256
# A cell is text, so these hold JSON.
_LIST_COLUMNS = {"answers", "input_ids", "labels", "attention_mask", "raw_content_lines"}


def read_parquet(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each row with its number."""
    import pyarrow.parquet

    def batches(source: Any) -> Iterator[Any]:
        # By default, pyarrow reads whole row groups ahead, and a file may be a single one.
        file = pyarrow.parquet.ParquetFile(source, pre_buffer=False, buffer_size=_BATCH_BYTES)
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            rows = min(_BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1) + 1, _BATCH_ROWS)
            yield from file.iter_batches(rows, row_groups=[index], use_threads=False)

    return _rows_of(path, batches, "a Parquet file")


def read_arrow(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each row with its number, from a stream, as `datasets` saves it, or from a Feather file."""
    import pyarrow.ipc

    def batches(source: Any) -> Iterator[Any]:
        if source.read_at(6, 0) == b"ARROW1":
            file = pyarrow.ipc.open_file(source)
            return map(file.get_batch, range(file.num_record_batches))
        source.seek(0)
        return iter(pyarrow.ipc.open_stream(source))

    return _rows_of(path, batches, "an Arrow stream or file")


def _rows_of(path: Path, batches: Callable[[Any], Iterator[Any]], kind: str) -> Iterator[tuple[int, Any]]:
    import pyarrow

    def rows(batch: Any) -> Iterator[Any]:
        _check_distinct(batch.schema.names, path)
        for start in range(0, len(batch), _BATCH_ROWS):
            for row in batch.slice(start, _BATCH_ROWS).to_pylist():
                yield {name: _without_nulls(value) for name, value in row.items()}

    try:
        with pyarrow.OSFile(str(path)) as source:
            yield from enumerate(chain.from_iterable(map(rows, batches(source))), 1)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise DataError(f"{path} is not {kind}, or is damaged ({cause}). Fetch or save it again.") from error


def _without_nulls(value: Any) -> Any:
    """A column of structs has one type, so each struct has null for the fields that only the others have."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    return value


def csv_columns(path: Path, delimiters: str) -> list[str]:
    return next(_cells(path, delimiters), (0, []))[1]


def read_csv(path: Path, delimiters: str) -> Iterator[tuple[int, Any]]:
    """Yield each row below the header with the line on which it starts."""
    rows = _cells(path, delimiters)
    _, names = next(rows, (0, []))
    _check_distinct([name.strip().lower() for name in names if name.strip()], path)
    for line, cells in rows:
        if len(cells) != len(names):
            raise DataError(
                f"{path}:{line}: the row has {len(cells)} cells and the header {len(names)}. "
                "Put a cell in double quotes if it holds the separator or a line break."
            )
        row: dict[str, Any] = {name: cell for name, cell in zip(names, cells, strict=True) if name.strip() or cell}
        for name, cell in row.items():
            if name.strip().lower() in _LIST_COLUMNS and cell.startswith("["):
                row[name] = parse_json(cell, path, line)
        yield line, row


def _cells(path: Path, delimiters: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, split by whichever of the `delimiters` the header has."""
    csv.field_size_limit(MAX_RECORD_CHARS)
    with open_text(path) as file:
        skipped, header = next(((number, text) for number, text in enumerate(file) if text.strip()), (0, ""))
        delimiter, spaced = delimiters[0], False
        if header.lower().startswith("sep=") and len(header.rstrip("\n")) == len("sep=;"):  # Excel's hint
            skipped, header, delimiter = skipped + 1, "", header[len("sep=")]
        else:
            with suppress(csv.Error):  # a single column has none
                dialect = csv.Sniffer().sniff(header[:4096], delimiters)
                delimiter, spaced = dialect.delimiter, dialect.skipinitialspace
        reader = csv.reader(chain(io.StringIO(header), file), delimiter=delimiter, skipinitialspace=spaced, strict=True)
        line = skipped + 1
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    yield line, cells
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            raise DataError(
                f"{path}:{line}: a cell's quotes do not match ({error}). Put the whole cell in double quotes, and "
                "double those inside it. To read the file as text, name it .txt."
            ) from error


def _check_distinct(names: list[str], path: Path) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"{path} has two columns named {repeated[0]}. Rename or remove one.")
