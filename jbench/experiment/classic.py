"""The `classic` protocol: one setting for all seeds, from a fixed grid, by test score. It is biased."""

from itertools import product

import numpy as np

from jbench.execution.evaluator import Evaluator, Results
from jbench.experiment.pilot import Tried, Tuning, rank
from jbench.experiment.protocol import Protocol, Search
from jbench.experiment.studied import Studied

GRID = (1e-3, 3e-3, 1e-2)
_BASELINE_CHOOSES_ON = 4  # seeds


class Classic(Protocol):
    is_biased, seeds_are_alike = True, False
    method = (
        "Each arm's one setting was chosen from a fixed grid by test score, the baseline's on the first 4 seeds and "
        "the idea's on all, which biases the comparison."
    )

    def tune(self, evaluator: Evaluator, search: Search, so_far: Studied | None) -> Studied:
        arm, seeds = search.arm, search.seeds
        axes = {name: GRID if name in arm.ranges else arm.choices[name].values for name in arm.space}
        grid = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
        choosing = _BASELINE_CHOOSES_ON if search.is_baseline else len(seeds)
        tried = evaluator.evaluate(arm, list(product(grid, seeds[:choosing])))
        tests = tried.test.reshape(len(grid), choosing)
        best = min(range(len(grid)), key=lambda i: rank(evaluator.losses(tests[i])))
        rest = [evaluator.evaluate(arm, [(grid[best], seed) for seed in seeds[choosing:]])] if seeds[choosing:] else []
        every = Results.concatenate([tried, *rest])
        return Studied(
            arm=arm,
            tuning=Tuning(grid[best], list(map(Tried, grid, tests))),
            seeds=list(seeds),
            picks=[grid[best]] * len(seeds),
            results=Results.concatenate([tried[best * choosing : (best + 1) * choosing], *rest]),
            tried=grid,
            trials=len(grid),
            diverged_runs=int(np.isnan(every.test).sum()),
            seconds=float(every.seconds.sum()),
        )
