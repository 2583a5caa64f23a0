"""What the studies share: running a command for its JSON, and rewriting one marked part of a manual page."""

import json
import re
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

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
