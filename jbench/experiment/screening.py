"""Many ideas at once: a cheap first round, then confirmation on fresh seeds under Holm's correction.

The first round only decides what is worth confirming. Every verdict comes from the second, whose seeds it never saw,
so the chance of any false verdict in the whole screen stays below 5%.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from jbench.stats.flips import holm
from jbench.stats.verdicts import ALPHA, BETTER, PRACTICAL, UNDECIDED, WORSE, verdict_of

FIRST_SEEDS = 8
CONFIRMING_SEEDS = 32
_PROMISING_P = 0.4
Row = dict[str, Any]
# `attempt(row, seeds, preliminary)` gives `comparison` and `track` fields, or an `error`, or `skipped`.
Attempt = Callable[[Row, int, bool], Row]


def screen(entries: Sequence[Row], attempt: Attempt, seeds: int = CONFIRMING_SEEDS) -> dict[str, Any]:
    """`entries` have at least `idea` and `track`. The results are ranked: gains, the undecided, harms, failures."""
    rows, attempts, skipped = [], [], []

    def run(row: Row, n: int, preliminary: bool) -> Row | None:
        result = attempt(row, n, preliminary)
        if result.get("skipped"):
            skipped.append(row["idea"])
            return None
        comparison = result.get("comparison") or {}
        figures = ("delta_pct", "ci_low_pct", "ci_high_pct", "p_value", "idea_wins", "lower_is_better")
        row |= {"track": result.get("track", row["track"]), "round": "first" if preliminary else "confirmation"}
        row |= {"seeds": n, "error": result.get("error"), **{name: comparison.get(name) for name in figures}}
        row["gain"] = _gain(comparison)
        row |= {name: result.get(name) for name in ("report", "mechanism_ok", "warnings", "serious_warnings")}
        row |= {name: result.get(name) for name in ("metric", "baseline")}
        row["practical_verdict"] = None if row["error"] else PRACTICAL[UNDECIDED]
        attempts.append({name: row[name] for name in ("idea", "track", "round", "seeds", "error", *figures)})
        return row

    for entry in entries:
        if row := run({**entry, "p_holm": None}, FIRST_SEEDS, preliminary=True):
            rows.append(row)
    # A clear loss is confirmed too, so that "harms" means as much as "helps".
    promoted = [
        row for row in rows if not row["error"] and row["p_value"] < (_PROMISING_P if row["gain"] > 0 else ALPHA)
    ]
    seeds = max(seeds, seeds_to_pass(len(promoted)))
    for row in promoted:
        run(row, seeds, preliminary=False)
    for row, p in zip(promoted, holm([1.0 if row["error"] else row["p_value"] for row in promoted]), strict=True):
        if not row["error"]:
            row["p_holm"] = p
            row["practical_verdict"] = PRACTICAL[verdict_of(p, row["gain"], ALPHA)]
    rows.sort(key=_rank)
    return {
        "results": rows,
        "attempts": attempts,
        "skipped": sorted(set(skipped)),
        "confirming_seeds": seeds,
        "alpha": ALPHA,
    }


def _gain(comparison: Row) -> float:
    """Positive where the idea is ahead, and 0 where it failed."""
    if not comparison:
        return 0
    return -comparison["delta_mean"] if comparison["lower_is_better"] else comparison["delta_mean"]


def _rank(row: Row) -> tuple[int, float]:
    order = [PRACTICAL[verdict] for verdict in (BETTER, UNDECIDED, WORSE, None)]
    gain_in_percent = math.copysign(row["delta_pct"] or 0, row["gain"])
    return order.index(row["practical_verdict"]), -gain_in_percent


def seeds_to_pass(tests: int) -> int:
    """Seeds enough that an idea can lose one of them and still pass the strictest of Holm's thresholds."""
    n = FIRST_SEEDS
    while 2 * (n + 1) / 2**n >= ALPHA / max(tests, 1):
        n += 1
    return n
