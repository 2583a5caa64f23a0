"""Placebos under the `independent` protocol with real training on `tabular`, for docs/calibration.md.

usage: python benchmarks/independent.py

No seed depends on another, so one pool of tuned arms gives many experiments: any two arms, on any block of seeds.
Each arm is Adam with its rate multiplied by a factor from 0.1 to 10. It takes about 750,000 runs, and resumes.
"""

from dataclasses import dataclass, replace
from itertools import combinations, product
from typing import Any

import numpy as np
from common import publish, significant, table

import jbench as jb
from jbench.execution.compilation import compilation_cache
from jbench.execution.store import ResultStore
from jbench.execution.sweeps import JaxEvaluator
from jbench.experiment.design import Design, tune
from jbench.experiment.placebos import disguised
from jbench.experiment.protocol import FRESH_SEEDS
from jbench.reporting.wording import share
from jbench.stats.rates import rate

ARMS, SEEDS = 16, 1024
WIDER_ARMS = 2  # Arms with a further axis take four or five times the runs.
COUNTS = (8, 16, 32, 64)
FURTHER = {"a range in one arm": jb.log_range(0.1, 10), "a list in one arm": [0.3, 1.0, 3.0]}


@dataclass(frozen=True, eq=False)
class Named(jb.Arm):
    """All share one program, and each has shifts of its own."""

    label: str = ""

    @property
    def name(self) -> str:
        return self.label


def tuned(evaluator: JaxEvaluator, number: int, seeds: int, **axes: Any) -> Any:
    factor = 10 ** np.random.default_rng(number).uniform(-1, 1)
    arm = Named(disguised.build, disguised.over(factor=[factor], **axes).space, f"placebo {number}")
    studied = tune(evaluator, arm, Design(protocol="independent"), seeds, jb.adam, "baseline")
    print(arm.name, evaluator.trained, flush=True)
    return studied


def row(case: str, pairs: Any) -> list[str]:
    """An interval takes the experiments on one block of seeds for a cluster."""
    differences = np.array([own - theirs for theirs, own in pairs])
    cells = []
    for n in COUNTS:
        found = significant(differences.reshape(-1, n)).reshape(len(differences), -1)
        cells.append(f"{share(rate(found.T))} of {found.size:,}")
    return [case, *cells]


def main() -> None:
    with compilation_cache():
        evaluator = JaxEvaluator(jb.load_track("tabular"), store=ResultStore())
        pool = [tuned(evaluator, number, SEEDS) for number in range(ARMS)]
        tests = [each.results.test.astype(float) for each in pool]
        fresh_runs = [replace(each, seed_offset=FRESH_SEEDS).runs for each in pool]
        afresh = [evaluator.evaluate(each.arm, runs).validation for each, runs in zip(pool, fresh_runs, strict=True)]
        rows = [row("learning rate in disguise", combinations(tests, 2)), row("one score", combinations(afresh, 2))]
        for place, (case, axis) in enumerate(FURTHER.items(), start=1):
            wider = [tuned(evaluator, 100 * place + i, SEEDS, gain=axis).results.test for i in range(WIDER_ARMS)]
            rows.append(row(case, product(tests, wider)))
    power = []
    for gain in (0.02, 0.05):
        planted = np.array([(1 - gain) * own - theirs for theirs, own in combinations(tests, 2)])
        blocks = [planted.reshape(-1, n) for n in COUNTS]
        power.append([f"{gain:.0%}", *(f"{np.mean(significant(each) & (each.sum(1) < 0)):.1%}" for each in blocks)])
    seeds = [f"{n} seeds" for n in COUNTS]
    text = table(["placebo called significant", *seeds], rows) + "\n\n" + table(["planted gain found", *seeds], power)
    publish("calibration.md", "independent", text)


if __name__ == "__main__":
    main()
