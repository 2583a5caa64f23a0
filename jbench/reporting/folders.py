"""A run's folder: `report.json` and the page drawn from it."""

import hashlib
import json
import os
import re
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from jbench import __version__
from jbench.errors import JbenchError
from jbench.files import write_atomically
from jbench.reporting.findings import VERSION, Row
from jbench.reporting.report import Report
from jbench.reporting.reruns import repeats

ROOT = Path("jbench-runs")
FILES = ["report.json", "report.html"]


@dataclass(frozen=True, kw_only=True)
class Identity:
    """What tells one experiment from another.

    For each idea in each condition, `rows` has a hash, `names` the idea's and the track's name, and `seeds` a count.
    """

    rows: list[str]
    names: list[tuple[str, str]]
    seed: int
    seeds: list[int] | Literal["auto"]
    speedup: bool

    @property
    def folder_name(self) -> str:
        ideas, tracks = (slug("+".join(dict.fromkeys(names))) for names in zip(*self.names, strict=True))
        asked = (self.rows, self.seeds, self.speedup)
        return f"{ideas}-{tracks}-{hashlib.sha256(repr(asked).encode()).hexdigest()[:8]}"


def slug(name: str) -> str:
    """A name as part of a path."""
    return re.sub(r"[^\w.]+", "-", name).strip("-.")[:60] or "unnamed"


def claim(folder: Path, identity: Identity, force: bool, finished: Report | None = None) -> None:
    """Refuse a folder that cannot be written, or whose report this run would not repeat or extend."""
    _claim(folder, force or not (folder / FILES[0]).exists() or _superseded(folder, identity, finished))


def screen_identity(asked: Any, files: list[str]) -> str:
    """A hash of what a screen was asked, and of the contents of those names in it that are files."""
    contents = [hashlib.sha256(path.read_bytes()).hexdigest() for path in map(Path, files) if path.is_file()]
    return hashlib.sha256(json.dumps([asked, contents]).encode()).hexdigest()


def claim_by_hash(path: Path, experiment: str, force: bool) -> None:
    """For the file of a screen or a history, which holds the hash of what was asked."""
    _claim(path.parent, force or not path.exists() or experiment.encode() in path.read_bytes())


def write(folder: Path, report: Report) -> None:
    from jbench.reporting.rendering.pages import report_page  # Matplotlib is slow to import.

    report.save(folder / FILES[0])
    write_atomically(folder / FILES[1], report_page(report))


def _claim(folder: Path, free: bool) -> None:
    if not free:
        raise JbenchError(
            f"{folder} holds the report of a different experiment. Choose another --out, or pass --force."
        )
    # The nearest folder that exists is tried, so that an experiment that fails leaves no empty one.
    probe = next(each for each in (folder, *folder.absolute().parents) if os.path.exists(each)) / f".{uuid.uuid4().hex}"
    write_atomically(probe, "", durable=False)
    probe.unlink(missing_ok=True)


def _superseded(folder: Path, identity: Identity, finished: Report | None) -> bool:
    try:
        older = Report.load(folder)
        before = older.findings
    except JbenchError:
        return False
    if older.version == 1:
        return False
    hashes = [row.details.reproduce.experiment for row in before.rows]
    if set(hashes) <= set(identity.rows):
        return all(
            _covered(row, identity, identity.rows.index(each)) for row, each in zip(before.rows, hashes, strict=True)
        )
    if older.version == VERSION and before.whole.reproduce.versions.get("jbench") == __version__:
        return False
    # Another release hashed the same code differently, so the names decide at first, and in the end the scores.
    return (
        [(row.result.idea, row.result.track) for row in before.rows] == identity.names
        and before.whole.reproduce.seed == identity.seed
        and all(_covered(row, identity, i) for i, row in enumerate(before.rows))
        and (finished is None or repeats(older, finished))
    )


def _covered(row: Row, identity: Identity, position: int) -> bool:
    """Whether the new run has all that this row has: as many seeds, and its speed-up."""
    if row.result.speedup and not identity.speedup:
        return False
    if identity.seeds == "auto":
        return row.details.reproduce.seeds_asked == "auto"
    return identity.seeds[position] >= row.details.n_seeds
