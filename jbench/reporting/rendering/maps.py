"""Who wins where: a tile for each idea in each condition, laid out so that any number of them fits a phone."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote

from jbench.reporting import headlines, wording
from jbench.reporting.findings import Findings, Row
from jbench.reporting.rendering.names import distinct
from jbench.stats.overall import Overall

_ABREAST = 18  # More columns than these go on in a block below.
_OVERALL = "\0overall"  # No condition has this name.


class Tile(NamedTuple):
    """`word` is a corrected verdict, "untrusted" or "none". `leans` is 1 for a gain and -1 for a harm."""

    word: str
    leans: int
    percent: float | None
    link: str | None = None

    @property
    def kind(self) -> str:
        return {1: "ahead", 0: "level", -1: "behind"}[self.leans] if self.word == "inconclusive" else self.word

    @property
    def text(self) -> str:
        """The percentage in about five characters."""
        if self.percent is None:
            return "n/a"
        size = abs(self.percent)
        return format(self.percent, "+.2f" if size < 1 else "+.1f" if size < 10 else "+.0f" if size < 1e4 else "+.0e")


class Heading(NamedTuple):
    name: str
    short: str
    is_overall: bool


class Block(NamedTuple):
    columns: list[Heading]
    lines: list[tuple[Heading, list[Tile | None]]]


def corrected_word(row: Row, overall: Overall | None) -> str:
    """A row's verdict after correction for the whole grid."""
    if row.result.voiding_warnings:
        return wording.UNTRUSTED
    if overall is None or row.result.practical_verdict is None:
        return "none"
    if row.result.condition in overall.helps_in:
        return "helps"
    return "harms" if row.result.condition in overall.harms_in else "inconclusive"


def of_grid(findings: Findings) -> list[Block]:
    overall = {each.idea: each for each in headlines.ranked(findings.overall)}
    rows, tiles = findings.rows, {}
    for i, row in enumerate(rows):
        found, word = row.result.comparison, corrected_word(row, overall.get(row.result.idea))
        leans = _leaning(found.delta_mean, found.lower_is_better)
        tiles[row.result.idea, row.result.condition] = Tile(word, leans, found.delta_pct, f"#row-{i}")
    conditions = list(dict.fromkeys(row.result.condition for row in rows))
    if len(conditions) > 1:
        conditions.insert(0, _OVERALL)
        for idea, each in overall.items():
            word = wording.overall_word(each, rows) or "none"
            tiles[idea, _OVERALL] = Tile(word, _leaning(each.delta_pct or 0, each.lower_is_better), each.delta_pct)
    return _blocks(tiles, list(dict.fromkeys([*overall, *(row.result.idea for row in rows)])), conditions)


def of_screen(rows: Sequence[Mapping[str, Any]]) -> list[Block]:
    tiles = {}
    for row in rows:
        if row["track"]:
            link = f"./{quote(row['report'])}/report.html" if row["report"] else None
            leans = _leaning(row["gain"], lower_is_better=False)
            tiles[row["idea"], row["track"]] = Tile(row["practical_verdict"] or "none", leans, row["delta_pct"], link)
    return _blocks(tiles, list(dict.fromkeys(idea for idea, _ in tiles)), list(dict.fromkeys(at for _, at in tiles)))


def _leaning(change: float, lower_is_better: bool) -> int:
    gain = -change if lower_is_better else change
    return (gain > 0) - (gain < 0)


def _blocks(tiles: Mapping[tuple[str, str], Tile], ideas: list[str], conditions: list[str]) -> list[Block]:
    """An idea has a line, unless the conditions far outnumber the ideas."""
    lines, columns = ideas, conditions
    if len(conditions) > 2 * len(ideas):
        lines, columns = conditions, ideas
        tiles = {(condition, idea): tile for (idea, condition), tile in tiles.items()}
    short = distinct(columns, 28) | distinct(lines, 56)

    def heading(name: str) -> Heading:
        return Heading("overall", "overall", True) if name == _OVERALL else Heading(name, short[name], False)

    width = math.ceil(len(columns) / math.ceil(len(columns) / _ABREAST))
    blocks = []
    for start in range(0, len(columns), width):
        own = columns[start : start + width]
        filled = [line for line in lines if any((line, column) in tiles for column in own)]
        body = [(heading(line), [tiles.get((line, column)) for column in own]) for line in filled]
        blocks.append(Block(list(map(heading, own)), body))
    return blocks
