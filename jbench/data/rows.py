"""Which line of a file is the header, and which lines are data and not titles, comments or totals."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from jbench.data.notation import MISSING_NUMBER, fold, present, read_numbers
from jbench.errors import JbenchError

HEADER_LINES = 50  # The header stands among this many first lines.
_SAMPLE_ROWS = 200
_TOTAL = re.compile(r"(grand |sub-?)?totals?|sum|summe|gesamt", re.IGNORECASE)
_SUMMARY = re.compile(
    rf"({_TOTAL.pattern}|mean|average|avg|median|std|stdev|sd|min|max|count|sem|(25|50|75)%)"
    r"\.?( ?[(\[@±].*| (of|over|across) .*)?",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
_RULE = re.compile(r"(:-|---)[-: ]*")  # Under the header of a Markdown table.


class Line(NamedTuple):
    """A line's number in its file, and its cells without the spaces round them."""

    number: int
    cells: list[str]

    @property
    def filled(self) -> int:
        """The count of cells that are not empty."""
        return len(self.cells) - self.cells.count("")

    @property
    def label(self) -> str:
        """The first cell that is not empty."""
        return next(cell for cell in self.cells if cell).strip(" :")

    def names(self, columns: Sequence[str]) -> bool:
        """Whether a cell is the name of one of these columns."""
        return not set(map(fold, self.cells)).isdisjoint(map(fold, columns))


class Rows(NamedTuple):
    """A file's column names, its data as text by line number and position, and what was left out or is in doubt."""

    header: list[str]
    cells: pd.DataFrame
    notes: list[str]
    warnings: list[str]


def find_rows(
    name: str, lines: list[Line], expected: Sequence[str], header_line: int | None = None, row_names: bool = False
) -> Rows:
    """The table among a file's lines. `expected` and `header_line` are as for `read_table`.

    `row_names` says that R may have written the file, with row names that have no cell in the header.
    """
    blank = [line.number for line in lines if len(line.cells) > 1 and not line.filled]
    lines = [line for line in lines if line.filled]
    at = _header_position(name, lines, expected, header_line)
    if header_line == 0:
        head, body = Line(0, [str(i + 1) for i in range(len(lines[at].cells))]), lines[at:]
    else:
        head, body = lines[at], lines[at + 1 :]
    notes = [f"Left out {at} line(s) above the header."] if at else []
    if blank := [number for number in blank if number > lines[at].number]:
        notes.append(f"Left out {len(blank)} row(s) of empty cells, from line {blank[0]}.")

    data = [line for line in body if not _is_aside(line, head, first=line is body[0])]
    header = [unicodedata.normalize("NFC", cell) for cell in head.cells]
    if _has_row_names(header, data, row_names):
        data = [Line(line.number, line.cells[1:]) for line in data]
        notes.append("Left out the row names, which have no cell in the header.")
    if len(data) > 1 and _names_the_index(data[0], data[1]):
        header[0] = data.pop(0).cells[0]
    width = len(header)
    padded = [cells if len(cells) == width else (cells + [""] * width)[:width] for _, cells in data]
    cells = pd.DataFrame(padded, index=[line.number for line in data], columns=range(width), dtype="string")
    if header_line is None and _is_data(head, cells.head(_SAMPLE_ROWS), expected):
        raise JbenchError(
            f"{name} has no header: line {head.number} looks like the rows below it. Add a line of column names. "
            f"With --data, '--header none' numbers the columns, and '--header {head.number}' takes that line for names."
        )

    footer, warnings = _footer(data, cells)
    cells, data = cells.drop(footer), [line for line in data if line.number not in footer]
    if left_out := sorted({line.number for line in body} - set(cells.index)):
        notes.append(f"Left out {len(left_out)} line(s) of comments, totals or headers, from line {left_out[0]}.")
    if not data:
        raise JbenchError(f"{name} has a header and no rows.")
    named = max(position for position, title in enumerate(header, 1) if title)
    for line in data:
        if len(line.cells) < named or any(line.cells[width:]):
            raise JbenchError(
                f"{name}, line {line.number}: {len(line.cells)} cells under a header of {width}. "
                "Complete the line, or quote the cells that contain the separator."
            )
    return Rows(header, cells, notes, warnings)


def _header_position(name: str, lines: list[Line], expected: Sequence[str], header_line: int | None) -> int:
    if header_line:
        numbers = [line.number for line in lines]
        if header_line not in numbers:
            raise JbenchError(f"{name} has no column names in line {header_line}. Check --header.")
        return numbers.index(header_line)
    usual = Counter(line.filled for line in lines[:_SAMPLE_ROWS] if line.filled > 1).most_common(1)
    wide = [i for i, line in enumerate(lines[:HEADER_LINES]) if usual and line.filled > max(1, usual[0][0] / 2)]
    if not wide:
        raise JbenchError(
            f"{name} has no header of two or more columns. Separate them with commas, semicolons or tabs."
        )
    if header_line == 0:
        return wide[0]
    # Above an index of several levels, most of a header's cells can be empty.
    candidates = [*wide, wide[0] - 1] if wide[0] and lines[wide[0] - 1].cells[0] == "" else wide
    naming = (i for i in candidates if lines[i].names(expected) and not any(map(_NUMBER.fullmatch, lines[i].cells)))
    at = next(naming, wide[0])
    if at > 5 and any(line.filled >= lines[at].filled > 2 for line in lines[:at]):
        raise JbenchError(f"{name} has data above its header in line {lines[at].number}. Keep one table in a file.")
    return at


def _is_aside(line: Line, head: Line, first: bool) -> bool:
    """Whether a line is a comment, Markdown's markup, or the header again."""
    comment = line.cells == ["#"] or (line.cells[0].startswith(("# ", "##")) and line.filled < head.filled)
    markdown = line.cells[0].startswith("```") or (first and bool(_RULE.fullmatch("".join(line.cells))))
    return comment or markdown or (head.number > 0 and line.cells == head.cells)


def _has_row_names(header: list[str], data: list[Line], possible: bool) -> bool:
    """Whether each line starts with a name of its own, and so has one cell more than the header."""
    if any(len(line.cells) != len(header) + 1 for line in data) or not any(line.cells[-1] for line in data):
        return False
    names = [line.cells[0] for line in data]
    if names == [str(i + 1) for i in range(len(names))]:
        return True
    measured = any(_NUMBER.fullmatch(name) and not name.isdigit() for name in names)
    return possible and not measured and len(set(names)) == len(names)


def _names_the_index(line: Line, below: Line) -> bool:
    """Under a header of several lines, pandas gives the index's name a line of its own."""
    return line.filled == 1 and line.cells[0].isidentifier() and below.cells[0].isdigit()


def _is_data(head: Line, sample: pd.DataFrame, expected: Sequence[str]) -> bool:
    """Whether the supposed header is just another row."""
    numbers: list[tuple[float, pd.Series]] = []
    words: dict[int, str] = {}
    for position, title in enumerate(head.cells):
        below = present(sample[position])
        if _NUMBER.fullmatch(title):
            values = read_numbers(pd.Series([title, *below], dtype="string")).bfill(axis=1)["."]
            numbers.append((values.iloc[0], values.iloc[1:]))
        elif title.lower() not in MISSING_NUMBER:
            if sum(bool(_NUMBER.fullmatch(cell)) for cell in below) > len(below) / 2:
                return False  # A word above numbers is a name.
            words[position] = title
    if numbers and not words and not head.names(expected):
        return True
    steps = np.diff([title for title, _ in numbers])
    if len(steps) and steps[0] > 0 and np.allclose(steps, steps[0]) and (len(steps) > 1 or steps[0] == 1):
        return False  # Names such as 0, 1, 2, or years, or wavelengths.
    new_words = [title for position, title in words.items() if not (sample[position] == title).any()]
    recurring = len(words) - len(new_words)
    could_be_names = head.names(expected) and not numbers  # As a column "y" holds y and n.
    if recurring == len(words) > 0 or (recurring > len(words) / 2 and not could_be_names):
        return True
    if Line(0, new_words).names(expected):
        return False
    return sum(_lies_among(title, below) for title, below in numbers) > len(numbers) / 2


def _lies_among(value: float, others: pd.Series) -> bool:
    spread = others.max() - others.min()
    return bool(others.min() - spread <= value <= others.max() + spread)


def _footer(data: list[Line], cells: pd.DataFrame) -> tuple[list[int], list[str]]:
    """The numbers of the last lines that are remarks or summaries, and a warning for each line in doubt."""
    labels = Counter(line.label for line in data)
    start = len(data)
    while start and labels[data[start - 1].label] == 1:
        if not (_is_remark(data[start - 1]) or _SUMMARY.fullmatch(data[start - 1].label)):
            break
        start -= 1
    footer, warnings = [], []
    if total := next((line for line in data[:start] if _TOTAL.fullmatch(line.label)), None):
        warnings.append(f"Line {total.number} is named {total.label!r}, and was kept. Remove rows that sum up others.")
    for position, line in enumerate(data[start:], start):
        if _is_remark(line):
            footer.append(line.number)
            continue
        is_summary, certain = _summarises(line.label, cells.iloc[position], cells.iloc[:position].drop(footer))
        if is_summary:
            footer.append(line.number)
        if is_summary and not certain:
            warnings.append(
                f"Line {line.number}, named {line.label!r}, was left out as a summary, though not all its numbers fit "
                "the rows above. If it is data, move it up."
            )
        if not is_summary and not line.label.endswith("%"):
            warnings.append(
                f"Line {line.number}, named {line.label!r}, was kept as data: its numbers do not sum up the rows "
                "above. If it is a summary, remove it."
            )
    return footer, warnings


def _is_remark(line: Line) -> bool:
    return line.filled == 1 and (len(line.label.split()) > 2 or ":" in line.label)


def _summarises(label: str, row: pd.Series, above: pd.DataFrame) -> tuple[bool, bool]:
    """Whether a row with a name such as "Max" sums up the rows above, and whether that is certain."""
    matches, outside = [], []
    for position, cell in present(row).items():
        column = present(above[position])
        if not len(column) or column.str.match(r"\W{0,2}\d").mean() <= 0.5:
            continue
        values = read_numbers(pd.Series([cell, *column], dtype="string"))
        if cell == label.lower() and cell.endswith("%") and not column.str.endswith("%").any():
            return True, True  # A quartile, as pandas' `describe` names it.
        if values.iloc[0].isna().all() and (cell.strip(" :") == label.lower() or values.notna().any(axis=None)):
            return True, True  # A word, or a figure such as 0.5 ± 0.1, among numbers or dates.
        most = max(2, values.count().max())
        readings = [each for _, each in values.items() if each.count() == most and not np.isnan(each.iloc[0])]
        if readings:
            matches.append(any(_is_statistic(label, cell, each.iloc[0], each.iloc[1:]) for each in readings))
            outside.append(not all(_lies_among(each.iloc[0], each.iloc[1:]) for each in readings))
    if matches and all(matches):
        return True, True
    has_new_gaps = ((row == "") & (above != "").all()).any()
    mostly = len(matches) / 2
    return bool(has_new_gaps or sum(matches) > mostly or sum(outside) > mostly), False


def _is_statistic(label: str, cell: str, value: float, column: pd.Series) -> bool:
    if label.lower().startswith(("min", "max")):
        statistics = [column.agg(label.lower()[:3])]
    else:
        statistics = [*column.agg(["sum", "mean", "std", "sem", "count"]), column.std(ddof=0)]
        statistics += list(column.quantile([0.25, 0.5, 0.75]))
    decimals = re.search(r"[.,](\d+)\D*$", cell)
    rounding = 0.51 * 10.0 ** -len(decimals[1] if decimals else "")
    return bool(np.isclose(value, statistics, rtol=1e-3, atol=rounding).any())
