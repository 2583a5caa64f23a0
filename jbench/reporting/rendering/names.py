"""Long names in little room."""

from collections.abc import Iterable
from os.path import commonprefix

from jbench.reporting.rendering.text import printable


def shortened(text: object, most: int = 36) -> str:
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-(most // 2 - 1) :]}"


def distinct(names: Iterable[str], most: int) -> dict[str, str]:
    """A short form of each name that no other of them has."""
    short = {name: shortened(name, most) for name in names}
    for alike in _collisions(short):  # They differ in the middle, so that is the part to show.
        start = len(commonprefix(alike))
        start = max(0, start - most // 4)
        for name in alike:
            shown = f"…{name[start:]}" if start else name
            short[name] = printable(shown if len(shown) <= most else f"{shown[: most - 1]}…")
    for alike in _collisions(short):
        for number, name in enumerate(alike, 1):
            short[name] = f"{short[name]} ({number})"
    return short


def _collisions(short: dict[str, str]) -> list[list[str]]:
    groups: dict[str, list[str]] = {}
    for name, form in short.items():
        groups.setdefault(form, []).append(name)
    return [names for names in groups.values() if len(names) > 1]
