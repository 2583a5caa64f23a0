"""What a table's cells mean: numbers, dates, categories, or nothing. Where that is ambiguous, an error."""

import re
import warnings
from collections import Counter
from collections.abc import Collection
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.tseries.api import guess_datetime_format

from jbench.data.notation import CURRENCY, MISSING, fold, present, read_numbers
from jbench.data.tables import Table
from jbench.errors import JbenchError

EXACT_INTEGERS = 2**53  # Up to here, float64 holds every whole number.
_FEW_VALUES = 20  # More values than this, all written with digits, are measurements and not labels.
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = (
    rf"(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d{{4}}-\d\d|\d\d?[-/.]\d\d?[-/.](?:\d\d){{1,2}}"
    rf"|\d\d?[- ]{_MONTH}[- ,]+\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})(?:[ t].*)?"
)
_BOUND = r"[<>≤≥~≈]=?|ca\.|approx\.|about"
_CURRENCY_CODE = (
    "usd|eur|gbp|chf|jpy|cny|rmb|inr|cad|aud|nzd|sek|nok|dkk|pln|czk|huf|brl|mxn|zar|krw|rub|sgd|hkd|aed|idr|"
    rf"rs\.?|kr\.?|[a-z]{{0,2}}{CURRENCY}"
)
_FIGURE = r"[-+−]?(?:\d{1,3}(?:[., ]\d{3})+|\d+)(?:[.,]\d+)?(?:e[-+]\d+)?"
# A number with something round it: <0.6, USD 12, pH 7.4, tensor(0.5), 12 mg/dl, 5k, 3.1*, 0.5 ± 0.1.
_QUANTITY = (
    rf"^(?P<before>{_BOUND}|{_CURRENCY_CODE}|(?:[^\W\d]{{1,4}} |[\w.]*[(\[]|=\")(?=[-+]?\d+[.,]\d))?\s?"
    rf"(?P<number>{_FIGURE})(?!st$|nd$|rd$|th$)"
    r"(?P<after>\s?(?:(?:[^\W\d]|[°‰%*+†'\"\]])[^\d]{0,15}[23]?|±.*|\(.*\))|(?:, \w+=.*)?\))?$"
)


class Column(NamedTuple):
    """A column of the kind "number", "date" (in days since 1970) or "category" (indices into `levels`). Gaps are NaN.

    `merged` are spellings that share their level with another. `quantity` is a cell such as "10 mg", where categories
    look like numbers and may not be meant as categories.
    """

    name: str
    kind: str
    values: NDArray[np.float64]
    levels: tuple[str, ...] = ()
    merged: tuple[str, ...] = ()
    quantity: str = ""


class Reader:
    """Reads columns of one table. A column that could use either decimal mark follows the table's other columns.

    `decimal` is that mark where the user gave it, and `categories` are columns to take so, to the letter.
    """

    def __init__(self, table: Table, decimal: str | None = None, categories: Collection[str] = ()) -> None:
        if decimal not in (None, ".", ","):
            raise JbenchError(f"--decimal is '.' or ',', not {decimal!r}.")
        self.table, self.decimal, self.categories = table, decimal, {table.find(name) for name in categories}

    def column(self, name: str, numbers_only: bool = False) -> Column:
        """A column as what most of its cells are. With `numbers_only`, any cell that is no number is an error."""
        cells = self.table.cells[name]
        if name in self.categories:
            return self.categorical(name)
        if cells.dtype.kind == "M":
            return Column(name, "date", _days(cells))
        if cells.dtype.kind in "iuf":
            values = cells.to_numpy(float, na_value=np.nan)
        else:
            stored, text = self._stored_and_text(name)
            distinct = text.drop_duplicates()
            readings = read_numbers(distinct)
            words = distinct[np.isnan(readings.to_numpy()).all(axis=1)]
            n_stored = np.sum(~np.isnan(stored))
            half = (n_stored + len(text)) / 2
            if len(words) and not numbers_only:
                if text.isin(distinct[distinct.str.fullmatch(_DATE)]).sum() > half:
                    return Column(name, "date", _days(self._dates(name, present(cells)).reindex(cells.index)))
                if text.isin(words).sum() >= half:
                    return self._categories_unless_measured(name, words)
            if len(words):
                raise self._not_a_number(name, words, numbers_only)
            scale = self._scale(name, distinct, beside_plain=n_stored > 0)
            numbers = readings[self._mark(name, distinct, readings)].to_numpy() / scale
            values = stored.copy()
            values[cells.index.get_indexer(text.index)] = numbers[text.factorize()[0]]
        return Column(name, "number", values if numbers_only else _without_offset(values, cells))

    def categorical(self, name: str) -> Column:
        """Levels are numbered as they first appear, so that another spelling of them changes nothing.

        A column that the user named as categories is taken to the letter, and only an empty cell is missing.
        """
        cells = self.table.cells[name].astype("string").fillna("")
        exact = name in self.categories
        codes, spellings = pd.factorize(cells)
        spellings = pd.Series(spellings)
        known = spellings[spellings != ""] if exact else spellings[present(spellings, MISSING).index]
        folded = known if exact else known.map(fold)
        level_of, levels = pd.factorize(folded)
        counts = Counter(folded)
        merged = tuple(spelling for spelling, level in zip(known, folded, strict=True) if counts[level] > 1)
        values = pd.Series(level_of, known.index).reindex(spellings.index).to_numpy(float)[codes]
        return Column(name, "category", values, tuple(levels), merged)

    def _stored_and_text(self, name: str, rows: int | None = None) -> tuple[NDArray[np.float64], pd.Series]:
        """The numbers that the file stored as such, else NaN, and the other cells that are present, in lower case."""
        cells = self.table.cells[name].iloc[:rows]
        if name not in self.table.numbers:
            return np.full(len(cells), np.nan), present(cells)
        stored = self.table.numbers[name].reindex(cells.index).to_numpy(float)
        return stored, present(cells[np.isnan(stored)])

    def _categories_unless_measured(self, name: str, words: pd.Series) -> Column:
        """Mostly words: categories, unless the different values are mostly numbers, which would lose their order."""
        column = self.categorical(name)
        sample = present(self.table.cells[name]).drop_duplicates().head(2000)
        parts = sample.astype(object).str.extract(_QUANTITY).fillna("")
        quantities = parts[~sample.isin(words) | (parts.number != "")]
        if len(quantities) <= len(sample) / 2:
            is_code = len(sample) > _FEW_VALUES and sample.str.match(r"\W?\d").mean() > 0.5
            return column._replace(quantity=words.iloc[0]) if is_code else column
        units = set(quantities.before + quantities.after) - {""}
        fractions = quantities.number.str.contains("[.,]").sum()
        plain_fractions = sample[~sample.isin(words)].str.contains("[.,]").sum()
        # Seats such as 12A and hexadecimal codes have many "units", with no space and no fractions.
        few_units = len(units) <= (8 if all(unit.startswith(" ") for unit in units) else 3)
        if plain_fractions > 4 or fractions > _FEW_VALUES / 2 or (len(quantities) > _FEW_VALUES and few_units):
            raise self._not_a_number(name, words, numbers_only=False)
        return column._replace(quantity=words.iloc[0]) if len(quantities) > 2 else column

    def _not_a_number(self, name: str, words: pd.Series, numbers_only: bool) -> JbenchError:
        parts = re.match(_QUANTITY, self.table.cells[name][words.index[0]], re.IGNORECASE)
        unit = (parts["before"] or parts["after"] or "").strip() if parts else ""
        if re.fullmatch(r"([^\W\d]|°)[^(\[]*", unit) and not re.fullmatch(_BOUND, unit.lower()):
            problem = f"has a unit, {unit!r}. Write the numbers alone"
        else:
            problem = "is not a number. " + ("Correct it" if numbers_only else "Correct or empty it")
        way_out = "." if numbers_only else f", or pass --categories {name!r}."
        return self._error(name, words.index[0], problem + way_out)

    def _scale(self, name: str, text: pd.Series, beside_plain: bool) -> int:
        """100 for percentages, else 1. All of a column's numbers need the same unit."""
        if not re.search(f"%|{CURRENCY}", text.str.cat()):
            return 1
        percent = text.str.endswith("%")
        if percent.any() and (beside_plain or not percent.all()):
            raise self._error(name, percent.idxmax(), "is a percentage among plain numbers. Write them all alike.")
        signs = text[text.str.contains(CURRENCY)].str.extract(f"({CURRENCY})")[0].drop_duplicates()
        if len(signs) > 1:
            raise self._error(name, signs.index[1], f"is in another currency than {signs.iloc[0]}. Convert it.")
        return 100 if percent.any() else 1

    def _mark(self, name: str, text: pd.Series, readings: pd.DataFrame) -> str:
        marks = [mark for mark in ([self.decimal] if self.decimal else ".,") if not readings[mark].hasnans]
        if not marks:
            fits = readings.notna()
            likeliest = self.decimal or fits.sum().idxmax()
            raise self._error(
                name, fits[likeliest].idxmin(), f"does not use the decimal mark {likeliest!r}. Correct it."
            )
        if len(marks) == 1 or readings["."].equals(readings[","]):
            return marks[0]
        only_dots = not text.str.contains(",").any()
        # Between commas, another column's "64,64" is as likely a list as a decimal.
        doubtful = only_dots and self.table.delimiter == "," and self._evident_marks == [","]
        if len(self._evident_marks) == 1 and not doubtful:
            return self._evident_marks[0]
        if self.table.delimiter != ";" and only_dots and not doubtful:
            return "."
        differs = readings["."] != readings[","]
        raise self._error(name, differs.idxmax(), "could be a decimal or thousands. Pass --decimal . or --decimal ,")

    @cached_property
    def _evident_marks(self) -> list[str]:
        """The decimal marks that some column leaves no doubt about."""
        names = [name for name, cells in self.table.cells.items() if cells.dtype.kind not in "iufM"]
        fits = [read_numbers(self._stored_and_text(name, rows=2000)[1]).notna().all() for name in names]
        return sorted({each.idxmax() for each in fits if each.sum() == 1})

    def _dates(self, name: str, lowered: pd.Series) -> pd.Series:
        text = self.table.cells[name][lowered.index]
        first = text.iloc[0]
        if re.match(r"\d{4}-", first):
            formats = ["ISO8601"]
        elif short := re.fullmatch(r"\d\d?([-/.])\d\d?\1\d\d", first):
            formats = [short[1].join(order) for order in (("%d", "%m", "%y"), ("%m", "%d", "%y"))]
        else:
            with warnings.catch_warnings(action="ignore"):
                orders = (False,) if re.match(r"\d{4}", first) else (False, True)
                formats = [guess_datetime_format(first, dayfirst=dayfirst) or "mixed" for dayfirst in orders]
        readings = [pd.to_datetime(text, format=each, errors="coerce", utc=True) for each in formats]
        whole = [dates for dates in readings if dates.notna().all()]
        if not whole:
            best = max(readings, key=lambda dates: dates.count())
            raise self._error(name, best.isna().idxmax(), "is not a date like the others. Write dates as 2024-12-31.")
        if (differs := whole[0] != whole[-1]).any():
            raise self._error(name, differs.idxmax(), "could be day first or month first. Write dates as 2024-12-31.")
        return whole[0]

    def _error(self, name: str, line: Any, problem: str) -> JbenchError:
        cell = self.table.cells[name][line]
        shown = cell if len(cell) <= 80 else f"{cell[:80]}..."
        return JbenchError(f"{self.table.name}, line {line}, column {name!r}: {shown!r} {problem}")


def _without_offset(values: NDArray[np.float64], cells: pd.Series) -> NDArray[np.float64]:
    """Whole numbers that are too large for float64, counted from their smallest. Standardising undoes that."""
    known = ~np.isnan(values)
    if not (np.abs(values) >= EXACT_INTEGERS).any() or cells.dtype.kind == "f":
        return values
    digits = cells[known].astype("string")
    if not digits.str.fullmatch(r"-?[0-9]{1,40}").all():
        return values
    whole = np.array([int(cell) for cell in digits], object)
    return pd.Series(whole - whole.min(), digits.index, float).reindex(cells.index).to_numpy()


def _days(dates: pd.Series) -> NDArray[np.float64]:
    since = pd.to_datetime(dates, utc=True) - pd.Timestamp(0, tz="UTC")
    return (since / pd.Timedelta(days=1)).to_numpy(float, na_value=np.nan)
