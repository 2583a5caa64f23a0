"""A table's columns as inputs and a target, with an account of what was read and what was left out."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jbench.data.columns import Column, Reader
from jbench.data.encoding import MAX_LEVELS, OneHot, encode
from jbench.data.notation import fold
from jbench.data.repeats import first_equal_rows
from jbench.data.tables import Table
from jbench.errors import JbenchError, Serious

MAX_INPUTS = 50_000
SPLIT_NAMES = {"train": 0, "training": 0, "validation": 1, "valid": 1, "val": 1, "dev": 1, "test": 2, "testing": 2}
_ID_NAME = re.compile(r"(?i:(^|[\s_.-])(id|uuid|index|idx|row|key|no|nr)\.?$|^unnamed|^#$)|[a-z]I[dD]$")
# An index that pandas or R saved without a name, and the names that they give it when they read it back.
_INDEX_NAME = re.compile(r"(?i)unnamed( \d|: \d(\.\d+)*)|level_0|__index_level_\d+__|\.\.\.1")
_TIME_NAME = re.compile(r"\b(year|yr|jahr|age|quarter|month|week|day|hour|minute|second|time|period|season)s?\b")


class SplitBy(NamedTuple):
    """The flag that decides the splits ("split", "group" or "time"), and the column or array that it names."""

    flag: str
    name: str


@dataclass
class Features:
    """What a file holds to learn from: the inputs as they are stored, which may hold NaN, and the target.

    `splitting` has each row's split, group or time, if one is given, and `originals` the first row that equals it.
    """

    x: NDArray[Any]
    y: Column
    splitting: NDArray[Any] | None
    originals: NDArray[np.intp]
    one_hot: OneHot | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def without_repeats(self) -> "Features":
        """Only the first of each set of equal rows."""
        first = self.originals == np.arange(len(self.x))
        return replace(
            self,
            x=self.x[first],
            y=self.y._replace(values=self.y.values[first]),
            splitting=None if self.splitting is None else self.splitting[first],
            originals=np.arange(first.sum()),
            notes=[*self.notes, f"Left out {np.sum(~first):,} repeated row(s), as asked."],
        )


def of_table(
    table: Table,
    target: str,
    by: SplitBy | None,
    *,
    drop: Sequence[str] = (),
    keep: Sequence[str] = (),
    categories: Sequence[str] = (),
    decimal: str | None = None,
) -> Features:
    """A table's inputs and target. The arguments are those of `data_track`."""
    target, dropped, kept = table.find(target), list(map(table.find, drop)), set(map(table.find, keep))
    reserved = {target, *dropped, *([table.find(by.name)] if by else [])}
    if clash := sorted(kept & reserved):
        raise JbenchError(f"--keep names {clash[0]!r}, which is dropped, the target, or decides the splits.")
    _leave_out_rows_without_target(Reader(table, decimal, categories), target)
    while True:
        reader = Reader(table, decimal, categories)
        y = _finite(reader.column(target), table)
        candidates = [_finite(reader.column(name), table) for name in table.cells if name not in reserved]
        if not _ends_in_totals([y, *candidates]):
            break
        table.notes.append(f"Left out line {table.cells.index[-1]}, which holds the totals of the rows above.")
        table.cells = table.cells.iloc[:-1]
    splitting = _splitting(reader, by) if by else None

    inputs, warnings = [], list(table.warnings)
    left_out = [f"{name!r} (as asked)" for name in dropped]
    index_names = set(takewhile(_INDEX_NAME.fullmatch, table.cells))
    for column in candidates:
        if len(np.unique(column.values)) == 1:
            left_out.append(f"{column.name!r} ({'empty' if np.isnan(column.values[0]) else 'constant'})")
        elif column.name not in kept and _identifies(column, is_index=column.name in index_names):
            way_out = f"If it is data, pass --keep {column.name!r}."
            if column.quantity:
                way_out = f"If values such as {column.quantity[:40]!r} are measurements, write them as plain numbers."
            warnings.append(f"The column {column.name!r} looks like an ID or a row number, and was left out. {way_out}")
        else:
            inputs.append(column)
    if not inputs:
        raise JbenchError(
            f"{table.name} has no column to predict {target!r} from: all are constant, IDs or dropped. "
            "--keep COLUMN keeps one that looks like an ID."
        )
    x, one_hot = encode(inputs)
    if len(one_hot.column) > MAX_INPUTS:
        raise JbenchError(
            f"{table.name} makes {len(one_hot.column):,} inputs for each row, and the limit is {MAX_INPUTS:,}. "
            "Leave out columns of many categories with --drop."
        )
    originals = first_equal_rows(np.stack([column.values for column in (*inputs, y)], 1))
    notes = _account(table, inputs, left_out)
    return Features(x, y, splitting, originals, one_hot, notes, warnings + _doubts(inputs, y))


def _leave_out_rows_without_target(reader: Reader, target: str) -> None:
    table = reader.table
    known = ~np.isnan(reader.column(target).values)
    if not known.any():
        raise JbenchError(f"{table.name}: the column {target!r} is empty. Choose another --target.")
    if known.all():
        return
    table.notes.append(f"Left out {np.sum(~known)} row(s) without a target, from line {table.cells.index[~known][0]}.")
    if words := [repr(cell) for cell in table.cells[target][~known].unique() if isinstance(cell, str) and cell]:
        hint = f"If {', '.join(words)} is a class and not a gap, pass --categories {target!r}."
        if table.cells[target][known].nunique() == 1:
            raise JbenchError(f"{table.name}: the target {target!r} has one value only. {hint}")
        table.notes.append(hint)
    table.cells = table.cells[known]


def _account(table: Table, inputs: list[Column], left_out: list[str]) -> list[str]:
    kinds = ", ".join(_counted(kind, inputs) for kind in dict.fromkeys(column.kind for column in inputs))
    gaps = sum(int(np.isnan(column.values).sum()) for column in inputs)
    shape = "{:,} rows and {} columns".format(*table.cells.shape)
    notes = [f"Read {shape} from {table.name}. Inputs: {kinds}; {gaps:,} missing cells.", *table.notes]
    for column in inputs:
        if len(column.levels) > MAX_LEVELS:
            notes.append(f"{column.name!r} has {len(column.levels)} levels: all but the commonest {MAX_LEVELS} merged.")
    if left_out:
        notes.append(f"Left out the columns {', '.join(left_out)}.")
    return notes


def _counted(kind: str, columns: list[Column]) -> str:
    names = [repr(column.name) for column in columns if column.kind == kind]
    return f"{len(names)} {kind} ({', '.join(names)})" if len(names) <= 4 else f"{len(names)} {kind}"


def _doubts(inputs: list[Column], y: Column) -> list[str]:
    warnings = []
    for column in (y, *inputs):
        if column.merged:
            spellings = ", ".join(repr(each)[1:-1] for each in sorted(column.merged, key=fold)[:2])
            warnings.append(
                f"In {column.name!r}, spellings such as {spellings} were read as one. "
                f"To keep them apart, pass --categories {column.name!r}."
            )
        if column.quantity:
            warnings.append(
                f"The column {column.name!r} holds values such as {column.quantity[:40]!r}, and was read as categories "
                f"with no order. Write numbers without words or units, or confirm it with --categories {column.name!r}."
            )
        if column is not y and _copies(column, y):
            warnings.append(Serious(f"The column {column.name!r} copies the target. Leave it out with --drop."))
    return warnings


def _finite(column: Column, table: Table) -> Column:
    if (infinite := np.isinf(column.values)).any():
        line = table.cells.index[infinite][0]
        raise JbenchError(f"{table.name}, line {line}, column {column.name!r}: an infinite value. Correct or empty it.")
    return column


def _splitting(reader: Reader, by: SplitBy) -> NDArray[Any]:
    table, name = reader.table, reader.table.find(by.name)
    column = reader.column(name) if by.flag == "time" else reader.categorical(name)
    if (missing := np.isnan(column.values)).any():
        raise JbenchError(
            f"{table.name}, line {table.cells.index[missing][0]}: {name!r} is empty, and --{by.flag} needs it."
        )
    if by.flag == "time" and column.kind == "category":
        raise JbenchError(f"{table.name}: {name!r} holds text, and --time needs numbers or dates such as 2024-12-31.")
    if by.flag != "split":
        return column.values
    if strange := [level for level in column.levels if level not in SPLIT_NAMES]:
        raise JbenchError(f"{table.name}: {name!r} holds {strange[0]!r}. --split needs train, validation or test.")
    return np.array([SPLIT_NAMES[level] for level in column.levels])[column.values.astype(int)]


def _ends_in_totals(columns: list[Column]) -> bool:
    """Whether most numbers in the last row are their column's sum, whatever the row is called."""

    def is_total(values: NDArray[np.float64]) -> bool:
        is_sum = np.isclose(values[-1], np.nansum(values[:-1]), rtol=1e-3, atol=0)
        return bool(is_sum and values[-1] != 0 and np.sum(np.abs(values) > 0) > 10)

    numbers = [each.values for each in columns if each.kind == "number" and not np.isnan(each.values[-1])]
    return sum(map(is_total, numbers)) > len(numbers) / 2


def _identifies(column: Column, is_index: bool) -> bool:
    """Whether the column names or numbers the rows, and says nothing about them."""
    values = column.values[~np.isnan(column.values)]
    distinct = len(np.unique(values))
    if column.kind == "category":
        return distinct > 0.9 * len(column.values)
    if column.kind == "date" or (values % 1).any():
        return False
    if is_index or column.name.startswith(("Unnamed: 0", "__index_level_")):
        return True
    mostly_distinct, counts_up = distinct >= 0.9 * len(column.values), np.diff(values) == 1
    if _ID_NAME.search(column.name):
        # The row numbers of tables that were stacked start again with each.
        is_range = column.name == "index" and values.min() == 0 and distinct > max(values.max(), len(values) / 10)
        return bool(mostly_distinct or (distinct >= 10 and (is_range or counts_up.mean() > 0.8)))
    is_time = _TIME_NAME.search(fold(column.name)) or 1500 <= values.min() <= values.max() <= 2200
    return bool(mostly_distinct and counts_up.all() and not is_time)


def _copies(column: Column, target: Column) -> bool:
    """Whether the column is the target under other labels, or in other units."""
    known = ~np.isnan(column.values)
    x, y = column.values[known], target.values[known]
    inputs, targets = len(np.unique(x)), len(np.unique(y))
    if len(x) < len(column.values) / 2 or inputs < 2 or targets < 2:
        return False
    if inputs == targets <= len(x) / 4 and len(np.unique([x, y], axis=1).T) == inputs:
        return True
    with np.errstate(all="ignore"):  # Values near float64's ends have no correlation to compute.
        return "category" not in (column.kind, target.kind) and bool(abs(np.corrcoef(x, y)[0, 1]) > 0.9999)
