"""From the lines of a CSV or TSV file to its cells: the delimiter, the quoting, and headers."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Final, NamedTuple

from longctx.data.fields import KNOWN_FIELDS, check_columns, field_name, record_fields, warn_once
from longctx.data.json_records import MAX_RECORD_CHARS
from longctx.errors import DataError
from longctx.files import open_text

_DELIMITERS = ",;\t|"
_HEADER_CHARS, _HEADER_LINES = 1 << 16, 10
_HIDDEN_CR = "\ud800"  # no decoded text holds this
_QUOTED_CELL = r'"(?:[^"]|"")*+"'
_WELL_QUOTED_ROW = re.compile(rf'(?:{_QUOTED_CELL}|[^"\t]*+)(?:\t(?:{_QUOTED_CELL}|[^"\t]*+))*+')


class Header(NamedTuple):
    names: list[str]
    delimiter: str
    spaced: bool  # whether a space follows each delimiter
    skipped: int  # the lines before it
    ends_in_lf: bool


def read_header(path: Path, usual_delimiter: str, text_field: str | None) -> Header:
    """The first row or, if that names no field, the one below a title."""
    csv.field_size_limit(MAX_RECORD_CHARS)
    with open_text(path) as file:
        file.reconfigure(newline="")
        skipped, line = next(((number, line) for number, line in enumerate(file) if line.strip()), (0, ""))
        delimiters = usual_delimiter + _DELIMITERS
        if hint := re.fullmatch(r"(?i)sep=([^\r\n\" ])[\r\n]*", line):  # Excel's
            skipped, line, delimiters = skipped + 1, file.readline(), hint[1]
        lines = [line, *islice(io.StringIO(file.read(_HEADER_CHARS), newline=""), _HEADER_LINES)]

    fields, widest = record_fields(text_field), 0
    for start in range(len(lines)):
        header = _header_at(lines[start:], skipped + start, delimiters, fields)
        names = [field_name(name) for name in header.names if name.strip()]
        # A title is narrower than the header, and a row of data that has a cell `text` is not.
        if not fields.isdisjoint(names) and len(names) > widest and not (start and any(map(str.isdigit, names))):
            if start:
                warn_once(
                    str(path.absolute()), f"{path}:{header.skipped + 1} is the header. The lines above are left out."
                )
            return header
        widest = max(widest, len(names))
    return _header_at(lines, skipped, delimiters, fields)


def _header_at(lines: list[str], skipped: int, delimiters: str, fields: frozenset[str]) -> Header:
    """The delimiter is the one that gives the most known names, since other names may hold any of them."""

    def split_at(delimiter: str) -> Header:
        def names(spaced: bool) -> list[str]:
            return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced), [])

        spaced = {name[:1] for name in names(False)[1:]} == {" "}
        return Header(names(spaced), delimiter, spaced, skipped, re.search(r"(?<!\r)\n", lines[0]) is not None)

    known = fields | KNOWN_FIELDS
    return max(
        map(split_at, delimiters), key=lambda each: (sum(field_name(n) in known for n in each.names), len(each.names))
    )


def read_rows(
    path: Path, header: Header, text_field: str | None, *, quoted: bool
) -> Iterator[tuple[int, dict[str, str] | None]]:
    """Yield each row with the line on which it starts, or None for the header of a file that was joined to this one."""
    rows = _cells(path, header, quoted)
    _, names = next(rows, (0, []))
    check_columns(names, text_field, path)
    fields = record_fields(text_field)
    for line, cells in rows:
        if not any(map(str.strip, cells)) and not len(cells) == len(names) == 1:  # a spreadsheet's spare row
            continue
        if header.delimiter.join(cells).lstrip("\ufeff").lower() == f"sep={header.delimiter}":
            continue
        if _is_header(cells, names, fields):
            check_columns(names := list(map(_unwrapped, cells)), text_field, path)
            yield line, None
        elif len(cells) == len(names):
            yield line, {name: cell for name, cell in zip(names, cells, strict=True) if name.strip() or cell}
        else:
            raise DataError(
                f"{path}:{line}: the row has {len(cells)} cells and the header {len(names)}. "
                "Put a cell in double quotes if it holds the separator or a line break."
            )


def _is_header(cells: list[str], names: list[str], fields: frozenset[str]) -> bool:
    """Whether the row repeats the header's names, in any order, or holds nothing but names of fields."""
    found = {field_name(_unwrapped(cell)) for cell in cells if len(cell) < _HEADER_CHARS}
    if found.isdisjoint(fields):
        return False
    before = set(map(field_name, names))
    return found == before or (len(found - {""}) == len(cells) > 1 and found <= before | KNOWN_FIELDS)


def _unwrapped(cell: str) -> str:
    """Files that are joined with `cat` keep their byte-order marks, behind which a quote is not seen as one."""
    return cell[1:].strip('"') if cell.startswith("\ufeff") else cell


def _lines(path: Path, header: Header) -> Iterator[str]:
    with open_text(path) as file:
        if header.ends_in_lf:  # then a carriage return is the text's own, and pandas may not have quoted it
            file.reconfigure(newline="\n")
        for line in islice(file, header.skipped, None):
            yield re.sub(r"\r(?!\n)", _HIDDEN_CR, line) if "\r" in line else line


def _cells(path: Path, header: Header, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    quoting: Final = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        _lines(path, header), delimiter=header.delimiter, skipinitialspace=header.spaced, quoting=quoting, strict=True
    )
    line = header.skipped + 1
    try:
        for cells in reader:
            yield line, [cell.replace(_HIDDEN_CR, "\r") for cell in cells]
            line = header.skipped + reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{path}:{line}: a cell's quotes do not match ({error}). Put the whole cell in double quotes, and "
            "double those inside it. To read the file as text, name it .txt."
        ) from error


def tsv_is_quoted(path: Path, header: Header) -> bool:
    """Spreadsheets and pandas put some cells of a TSV file in quotes. For other writers, a quote is just text."""
    inside, well_quoted, meant, first_span = False, True, False, 0
    for number, line in enumerate(_lines(path, header), header.skipped + 1):
        if not line.strip():
            meant |= inside
        elif line.count("\t") != len(header.names) - 1:
            return True
        elif well_quoted and (inside or '"' in line):
            row = '"' * inside + line.rstrip("\r\n")
            inside = row.count('"') % 2 == 1
            well_quoted = _WELL_QUOTED_ROW.fullmatch(row + '"' * inside) is not None
            if well_quoted and (number == header.skipped + 1 or re.search(r'[^\t"]""|""[^\t"]', row)):
                return True  # only a writer that quotes would quote the header, or double a quote
            first_span = first_span or number * inside
    if well_quoted and not inside and first_span and not meant:
        raise DataError(
            f"{path}:{first_span}: a quote opens here and closes on a later line, and each of those lines could also "
            "be a row. If they are one row, put the header's names in double quotes. If not, save the file as CSV, "
            "Parquet or JSON Lines."
        )
    return well_quoted and not inside
