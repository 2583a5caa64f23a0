"""A table file as rows of cells under a header: delimited text, JSON lines, Parquet or a spreadsheet."""

import bz2
import csv
import gzip
import io
import json
import lzma
import sys
import zipfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Number
from pathlib import Path
from typing import Any

import clevercsv
import pandas as pd
import pyarrow.parquet

from jbench.data.charsets import decoded
from jbench.data.notation import fold, read_numbers
from jbench.data.rows import HEADER_LINES, Line, Rows, find_rows
from jbench.errors import JbenchError, unknown

MAX_BYTES = 2**30
MAX_ROWS = 2_000_000
MAX_COLUMNS = 5_000
MAX_CELLS = 50_000_000
_SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods")
_JSON = (".jsonl", ".ndjson", ".json")
_NO_TABLES = (".pkl", ".pickle", ".npy", ".npz", ".tar", ".tgz")


@dataclass
class Table:
    """A table's cells by line number, as stripped text or as the numbers or dates of a typed column.

    `numbers` has, for a column of text, the cells that the file stored as numbers, and that so have no decimal mark.
    """

    name: str
    cells: pd.DataFrame
    delimiter: str | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    numbers: dict[str, pd.Series] = field(default_factory=dict)

    def find(self, column: str) -> str:
        """The header's spelling of a column, whatever its letter case or spacing."""
        column = str(column)
        if column in self.cells:
            return column
        matches = [name for name in self.cells if fold(name) == fold(column)]
        if len(matches) != 1:
            raise JbenchError(f"{self.name}: {unknown('column', column, self.cells)}")
        return matches[0]


def check_file(path: Path) -> None:
    """Refuse a file that is missing, empty or too large."""
    if not path.is_file():
        raise JbenchError(f"There is no file {path}. Check the path.")
    if not 0 < path.stat().st_size <= MAX_BYTES:
        raise JbenchError(f"{path.name} has {path.stat().st_size:,} bytes. A data file has from 1 byte to 1 GiB.")


def unpacked_name(path: Path) -> Path:
    """`path` without an ending such as `.gz`."""
    return path.with_suffix("") if path.suffix.lower() in _UNPACKERS else path


def read_table(path: Path, expected: Sequence[str] = (), sheet: str | None = None, header: int | None = None) -> Table:
    """The rows of a file that are data, without titles, comments and totals.

    `expected` are columns that the header may name, which tells it from a title, and its sheet from the others.
    `header` is its line number where the user gave one, or 0 to name the columns 1, 2, 3.
    """
    check_file(path)
    suffix = unpacked_name(path).suffix.lower()
    if suffix in _NO_TABLES:
        raise JbenchError(f"{path.name} cannot be read as a table. Save it as CSV, JSON lines, Parquet or xlsx.")
    try:
        if suffix in (".parquet", ".pq"):
            about = pyarrow.parquet.read_metadata(path)
            _check_size(path.name, about.num_rows, about.num_columns)
            return table_of_frame(pd.read_parquet(path), path.name)
        if suffix in _SPREADSHEETS:
            return _read_sheet(path, expected, sheet, header)
        text = read_text(path)
        if suffix in _JSON or text.lstrip().startswith(('{"', '[{"')):
            return _read_json(path.name, text)
        return _read_delimited(path.name, text, expected, header)
    except JbenchError:
        raise
    except Exception as error:  # Each reader has its own errors for a damaged file.
        raise JbenchError(f"{path.name} cannot be read: {error}. Save it again as CSV, Parquet or xlsx.") from error


def table_of_frame(frame: pd.DataFrame, name: str) -> Table:
    """A DataFrame as a table whose rows are numbered from 1. Its index is a column only if it has a name."""
    _check_size(name, *frame.shape)
    if frame.empty:
        raise JbenchError(f"{name} has no rows.")
    frame = frame.reset_index(drop=all(level is None or level in frame for level in frame.index.names))
    frame = frame.set_axis(map(str, frame.columns), axis=1).set_axis(range(1, len(frame) + 1))
    _check_names(name, list(frame))
    table = Table(name, frame)
    for title, column in frame.items():
        if column.dtype.kind == "m":
            frame[title] = column.dt.total_seconds()
        elif column.dtype.kind not in "iufM":
            frame[title] = column.astype("string").fillna("").str.strip()
            table.numbers[title] = _stored_numbers(column)
    return table


def _check_size(name: str, rows: int, columns: int) -> None:
    if rows > MAX_ROWS or columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise JbenchError(
            f"{name} has about {rows:,} rows and {columns:,} columns. The limits are {MAX_ROWS:,} rows, "
            f"{MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells. Take a sample."
        )


def _check_names(name: str, columns: list[str]) -> None:
    if twice := [title for title, times in Counter(columns).items() if times > 1]:
        raise JbenchError(f"{name} has two columns named {twice[0]!r} in its header. Rename one.")


def _stored_numbers(cells: pd.Series) -> pd.Series:
    cells = cells.dropna().astype(object)
    is_number = [isinstance(cell, Number) and not isinstance(cell, bool | complex) for cell in cells]
    return cells.loc[is_number].astype(float)


def _table_of_rows(name: str, rows: Rows, delimiter: str | None = None, stored: pd.DataFrame | None = None) -> Table:
    """`stored` has a spreadsheet's own values, by line number and position."""
    used = [position for position, title in enumerate(rows.header) if title or (rows.cells[position] != "").any()]
    titles = {position: rows.header[position] or f"unnamed {position + 1}" for position in used}
    _check_names(name, list(titles.values()))
    _check_size(name, len(rows.cells), len(titles))
    table = Table(name, rows.cells[used].rename(columns=titles), delimiter, rows.notes, rows.warnings)
    if stored is not None:
        table.numbers = {title: _stored_numbers(stored[position]) for position, title in titles.items()}
    return table


def _read_sheet(path: Path, expected: Sequence[str], sheet: str | None, header: int | None) -> Table:
    with pd.ExcelFile(path, engine="calamine") as book:
        sheets = pd.read_excel(book, sheet_name=None, header=None, dtype=object, na_filter=False)
        sheets = {name: frame.set_axis(range(1, len(frame) + 1)) for name, frame in sheets.items() if frame.size}
        if not sheets:
            raise JbenchError(f"{path.name} has only empty sheets.")
        if sheet is not None and sheet not in sheets:
            raise unknown("sheet", sheet, sheets)
        tops = {name: _sheet_lines(frame.head(HEADER_LINES)) for name, frame in sheets.items()}
        fitting = [name for name, lines in tops.items() if any(line.names(expected) for line in lines)]
        names = [sheet] if sheet else fitting or list(sheets)
        if len(names) > 1:
            raise JbenchError(f"{path.name} has the sheets {', '.join(names)}. Choose one with --sheet.")
        stored, merged = sheets[names[0]], book.book.get_sheet_by_name(names[0]).merged_cell_ranges or []
    _check_size(path.name, *stored.shape)
    rows = find_rows(path.name, _sheet_lines(stored), expected, header)
    # A merged cell's value stands in its first corner alone. Merged titles and headers are no data.
    merged = [(first, last) for first, last in merged if first[0] + 1 in rows.cells.index and first[1] in stored]
    if merged:
        values = stored.to_numpy(copy=True)
        for (top, left), (bottom, right) in merged:
            values[top : bottom + 1, left : right + 1] = values[top, left]
        stored = pd.DataFrame(values, index=stored.index, dtype=object)
        rows = rows._replace(cells=stored.loc[rows.cells.index].map(str).map(str.strip).astype("string"))
        rows.notes.append(f"Filled {len(merged)} range(s) of merged cells with their value.")
    return _table_of_rows(path.name, rows, stored=stored)


def _sheet_lines(frame: pd.DataFrame) -> list[Line]:
    return [Line(number, [str(cell).strip() for cell in cells]) for number, cells in enumerate(frame.to_numpy(), 1)]


def _open_zip(path: Path, mode: str) -> Any:
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
        if len(members) != 1:
            raise JbenchError(f"{path.name} holds {len(members)} files. Unpack it, and name the one to read.")
        return archive.open(members[0])


_UNPACKERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zip": _open_zip}


def read_text(path: Path) -> str:
    with _UNPACKERS.get(path.suffix.lower(), open)(path, "rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise JbenchError(f"{path.name} unpacks to more than the limit of 1 GiB. Take a sample.")
    if (text := decoded(content)) is None:
        raise JbenchError(f"{path.name} is not text. Save it as CSV in UTF-8, or give it its true ending.")
    return text


def _read_json(name: str, text: str) -> Table:
    """An object for each row, on a line of its own or in one list. Nested keys become columns such as `a.b`."""
    is_list = text.lstrip().startswith("[")
    lines = [text] if is_list else io.StringIO(text, newline=None).readlines()
    _check_size(name, len(lines), 1)
    way_out = "jbench reads JSON lines, with an object for each row, or one list of such objects."
    records = {}
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                records[number] = json.loads(line)
        except json.JSONDecodeError as error:
            raise JbenchError(f"{name}, line {error.lineno if is_list else number}: {error.msg}. {way_out}") from error
    if is_list:
        records = dict(enumerate(records[1], 1))
    if len(records) < 2 or not all(isinstance(record, dict) for record in records.values()):
        raise JbenchError(f"{name} is not a table of several rows. {way_out}")
    _check_size(name, len(records), len(set().union(*records.values())))
    table = table_of_frame(pd.json_normalize(list(records.values())), name)
    line_of_row = dict(enumerate(records, 1))
    table.cells = table.cells.rename(index=line_of_row)
    table.numbers = {title: numbers.rename(index=line_of_row) for title, numbers in table.numbers.items()}
    return table


def _read_delimited(name: str, text: str, expected: Sequence[str], header: int | None) -> Table:
    raw = io.StringIO(text, newline=None).readlines()
    sample = [line for line in raw[:200] if line.strip() and not line.startswith("#")]
    sample = sample[: 2 + 50_000 // max(map(len, sample), default=1)]
    dialect = clevercsv.Sniffer().detect("".join(sample), delimiters=list(",;\t| "), method="consistency")
    delimiter = (dialect and dialect.delimiter) or ","
    options: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": True}
    if dialect and delimiter == " ":
        options["escapechar"] = dialect.escapechar or None  # R's `write.table` writes a quote as \".
    _check_size(name, len(raw) - 1, max(map(len, csv.reader(sample[:2], **options)), default=0))

    reader, lines, start = csv.reader(raw, **options), [], 0
    in_doubt: dict[int, bool] = {}  # For each row of several lines.
    try:
        for cells in reader:
            # Equal cells share one string, which keeps a table of categories small.
            line = Line(start + 1, [sys.intern(cell.strip()) for cell in cells])
            if reader.line_num > start + 1:
                in_doubt[line.number] = _could_be_rows(line.cells, raw[start : reader.line_num], options)
            if delimiter == " " and line.cells[:1] == ["#"]:  # `numpy.savetxt` writes its header as a comment.
                line = line._replace(cells=line.cells[1:] if line.names(expected) else [raw[start].strip()])
            lines.append(line)
            start = reader.line_num
    except csv.Error as error:
        raise JbenchError(
            f"{name}, line {start + 1}: a quote runs on over the rows below ({error}). Close or remove it."
        ) from error
    joined = [number for number, doubtful in in_doubt.items() if doubtful]
    if joined and len(joined) == len(in_doubt):
        raise JbenchError(f"{name}, line {joined[0]}: a quote runs on over whole rows below. Close or remove it.")
    # Between bare commas, a cell too many is more likely a decimal comma than R's row name.
    row_names = delimiter != "," or all(line.startswith('"') for line in sample)
    rows = find_rows(name, lines, expected, header, row_names)
    if joined:
        rows.warnings.append(f"The quote in line {joined[0]} spans lines that look like rows. They were read as one.")
    return _table_of_rows(name, rows, delimiter)


def _could_be_rows(cells: list[str], raw: list[str], options: dict[str, Any]) -> bool:
    """Whether the lines of one row are also whole rows, which two stray quotes may have joined.

    Raises `csv.Error` if its quotes do not close properly.
    """
    next(csv.reader([line.rstrip(" \n") + "\n" for line in raw], strict=True, **options))
    alone = [row for row in csv.reader(raw, quoting=csv.QUOTE_NONE, **options) if row]
    if any(len(row) != len(cells) for row in alone):
        return False
    text = pd.Series([cell.strip() for row in (cells, *alone) for cell in row], dtype="string")
    is_number = read_numbers(text).notna().any(axis=1).to_numpy().reshape(-1, len(cells))
    return bool(is_number[0].any() and is_number[:, is_number[0]].all())
