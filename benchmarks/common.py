"""What the studies share: running a command for its JSON, and rewriting one marked part of a manual page."""

import json
import re
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parent.parent


def answer(*command: object, **options: Any) -> dict[str, Any]:
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True, **options)
    return json.loads(done.stdout)


def jbench(*arguments: object) -> dict[str, Any]:
    print("jbench", *arguments, file=sys.stderr)
    return answer(sys.executable, ROOT / "cli.py", *arguments, "--json")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def significant(differences: Any) -> Any:
    """The two-sided sign-flip test of each row at 5%: exact for 8 seeds, and from 4,000 flips beyond."""
    n = differences.shape[1]
    if n <= 8:
        signs = 1.0 - 2 * ((np.arange(2**n)[:, None] >> np.arange(n)) & 1)
    else:
        signs = np.vstack([np.ones(n), np.random.default_rng(n).choice([-1.0, 1.0], (3999, n))])
    sums = (np.abs(rows @ signs.T) for rows in np.array_split(differences, 20))
    return np.concatenate([np.mean(each >= each[:, :1] * (1 - 1e-12), axis=1) < 0.05 for each in sums])


def published_rows(page: str, part: str) -> list[list[str]]:
    """The rows of the table that is in that part of the page now."""
    text = (ROOT / "docs" / page).read_text().partition(f"<!-- {part} -->")[2].partition(f"<!-- /{part} -->")[0]
    return [line[2:-2].split(" | ") for line in text.strip().splitlines()[2:]]


def publish(page: str, part: str, text: str) -> None:
    """Print the text, and put it between `<!-- part -->` and `<!-- /part -->` in the page."""
    print(text, end="\n\n")
    path, marks = ROOT / "docs" / page, (f"<!-- {part} -->", f"<!-- /{part} -->")
    new, found = re.subn(
        ".*".join(map(re.escape, marks)), lambda _: f"\n{text}\n".join(marks), path.read_text(), flags=re.S
    )
    if not found:
        raise SystemExit(f"{path} has no part named {part}.")
    path.write_text(new)
