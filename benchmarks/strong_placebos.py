"""How often a placebo is significant under `--strong`, for docs/guides/baselines.md. About 15 minutes of one core.

Each experiment has searches of its own, and then gives several verdicts, each with its own pilots and seeds.
"""

import argparse
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from common import publish, table
from jbench.tracks import power_plant

import jbench as jb
from jbench.execution.sweeps import JaxEvaluator
from jbench.experiment.design import Design, tune
from jbench.experiment.search import FIRST_SEED
from jbench.experiment.strong import search_idea, strengthen
from jbench.stats.rates import rate

EXPERIMENTS, VERDICTS, SEEDS = 50, 4, 8
ROWS = 1536


@jb.arm(lr=jb.log_range(1e-4, 1e-1), factor=[1.0])
def disguised(model: Any, optimizer: Any, factor: float) -> jb.Recipe:
    return jb.Recipe(model, optax.chain(optimizer, optax.scale(factor)))


@jb.arm(lr=jb.log_range(1e-4, 1e-1))
def reseeded(model: Any, optimizer: Any) -> jb.Recipe:
    return jb.Recipe(model, optimizer, reseed=1)


def small_track() -> jb.Track:
    """A part of `power_plant` under a small network, since the study takes some 40,000 runs."""
    x, y = (jnp.asarray(each[:ROWS, 0]) for each in power_plant.TABLE.arrays)

    def data(key: jax.Array) -> jb.Splits:
        order = jax.random.permutation(key, ROWS)
        return jb.Splits.cut(x[order], y[order], ROWS // 3, ROWS // 3)

    return replace(power_plant.make(width=16, depth=1), data=data, epochs=8, batch_size=32, baseline=None)


def verdicts(evaluator: JaxEvaluator, baseline: jb.Arm, placebo: jb.Arm, experiment: int) -> list[int]:
    """For each verdict, 1 if the placebo was called better, -1 if worse, and else 0."""
    found = []
    for i in range(VERDICTS):
        design = Design(SEEDS, seed=1 + experiment * VERDICTS + i, protocol="lean")
        theirs = tune(evaluator, baseline, design, SEEDS, placebo, "baseline").results.test
        own = tune(evaluator, placebo, design, SEEDS, baseline, "idea").results.test
        significant = jb.compare(theirs, own).p_value < 0.05
        found.append(int(np.sign(theirs.mean() - own.mean())) if significant else 0)
    return found


def share(events: Any) -> str:
    found = rate(events)
    return f"{found['hits']} of {found['of']}: {found['rate']:.1%} ({found['low']:.1%} to {found['high']:.1%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experiments", type=int, default=EXPERIMENTS)
    evaluator, one, both, apart = JaxEvaluator(small_track()), [], [], 0
    for experiment in range(parser.parse_args().experiments):
        first_seed = FIRST_SEED + 200 * experiment
        factor = 10 ** np.random.default_rng(experiment).uniform(-1, 1)
        placebo = reseeded if experiment % 2 else disguised.over(factor=[factor])
        strong = strengthen(evaluator, None, fixed_budget=True, first_seed=first_seed)
        one.append(verdicts(evaluator, strong.baseline, inheriting(placebo, strong.searched), experiment))
        again = search_idea(evaluator, placebo, replace(strong, baseline=jb.adamw), first_seed=first_seed)
        if again.searched == again.idea_searched == strong.searched:
            both.append(one[-1])
        else:
            baseline = jb.adamw.over(**again.searched)
            both.append(verdicts(evaluator, baseline, inheriting(placebo, again.idea_searched), experiment))
        apart += again.idea_searched != again.searched
        print(experiment, placebo.name, one[-1], both[-1], apart, evaluator.trained, flush=True)
    rows = [
        [flag, share(np.array(found) != 0), share(np.array(found) == 1)]
        for flag, found in (("`--strong`", one), ("`--strong-idea`", both))
    ]
    text = table(["", "significant (95% interval)", "called better"], rows)
    note = f"With both arms searched, they ended at different settings in {apart} of {len(both)} experiments."
    publish("guides/baselines.md", "placebos", f"{text}\n\n{note}")


def inheriting(placebo: jb.Arm, searched: Any) -> jb.Arm:
    """With the settings as the placebo's own axes, one traced program serves all experiments."""
    return placebo.over(**searched).inheriting(jb.adamw)


if __name__ == "__main__":
    main()
