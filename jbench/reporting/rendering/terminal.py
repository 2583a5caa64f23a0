"""Lines, labelled fields and tables for a terminal."""

import shutil
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jbench.reporting.rendering.text import printable

Json = Mapping[str, Any]
_RED, _GREEN, _YELLOW = 31, 32, 33
_COLOURS = {"helps": _GREEN, "pass": _GREEN, "harms": _RED, "fail": _RED}


def coloured(word: str) -> str:
    """A verdict or a check's status, in bold and in its colour."""
    return f"\x1b[{_COLOURS.get(word.lower(), _YELLOW)}m\x1b[1m{word}\x1b[0m"


def headline(word: str | None, sentence: str, colour: bool = True) -> str:
    word = word or "no verdict"
    shown = coloured(word.upper()) if colour else word.upper()
    return f"{shown}: {printable(sentence)}"


def lines(*parts: str) -> str:
    return "\n".join(filter(None, parts))


def fields(fields: Iterable[tuple[str, str]], indent: int = 11) -> str:
    width = max(60, min(shutil.get_terminal_size((100, 24)).columns, 120))
    return lines(
        *(
            textwrap.fill(
                printable(text),
                width,
                initial_indent=f"{printable(name):{indent - 1}} ",
                subsequent_indent=" " * indent,
                break_long_words=False,
                break_on_hyphens=False,
            )
            for name, text in fields
        )
    )


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(map(printable, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
