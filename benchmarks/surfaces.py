"""Error rates and power of the tuning protocols on made-up surfaces, for docs/calibration.md. No model is trained.

usage: python benchmarks/surfaces.py [SURFACE...] [--independent N] [--lean N] [--studies N]

A surface is a loss as a function of the tuned values, in units of the noise of one run. A placebo has the baseline's
surface, with each range multiplied by a factor from 0.1 to 10. `independent` is `core.experiment` under `vmap`. For the
others, each set of seeds tunes a baseline and two placebos in the engine, whose three pairs are three experiments.
The rows that were measured are replaced in the page. A count of 0 leaves a protocol out.
"""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from common import publish, published_rows, significant, table
from numpy.typing import NDArray

from jbench import core
from jbench.core.search import Search
from jbench.execution.evaluator import Evaluator, Results, Runs
from jbench.experiment.design import Design, scored_afresh, tune
from jbench.experiment.fairness import FLAT
from jbench.spec.arm import Arm
from jbench.spec.axes import as_axes

SEEDS = (8, 16, 64)
COUNTED = 100  # the sets of seeds on which the runs at 8 seeds, and the warnings, are counted
AT_ONCE = 100  # experiments under one vmap
Array = NDArray[Any]
RATE = {"lr": core.log_range(1e-4, 1e-1)}
TWO_RANGES = RATE | {"other": core.log_range(1e-4, 1e-1)}
MOMENTA = RATE | {"other": [0.0, 1.0, 2.0, 3.0]}


@dataclass(frozen=True)
class Surface:
    """`loss(x, y, xp)` takes decades from the optimum, or a choice as `y`. `gain` is planted to measure the power."""

    loss: Callable[[Any, Any, Any], Any]
    space: dict[str, Any] = field(default_factory=lambda: RATE)
    gain: float = 1.0
    baseline_space: dict[str, Any] | None = None
    wilder_above: bool = False  # whether the noise grows with the rate, to three times its size a decade up
    heavy_tails: bool = False
    failing: float = 0.0  # the chance that a run diverges
    failing_seeds: float = 0.0  # the share of seeds on which every run diverges
    one_score: bool = False
    noisier: float = 1.0  # the placebo's noise, over the baseline's


def lopsided(x: Any, xp: Any) -> Any:
    """A decade too low costs 1, and a decade too high costs 4.4."""
    return xp.where(x < 0, xp.hypot(x, 0.6) - 0.6, x**2 + 5 * xp.maximum(x - 0.7, 0)) / 0.566


def bowl(x: Any, y: Any, xp: Any) -> Any:
    return 8 * x**2


SURFACES = {
    "lopsided": Surface(lambda x, y, xp: 20 * lopsided(x, xp), wilder_above=True, gain=1.2),
    "shallow, 0.3": Surface(lambda x, y, xp: 0.3 * x**2),
    "shallow, 1": Surface(lambda x, y, xp: x**2),
    "shallow, 2.5": Surface(lambda x, y, xp: 2.5 * x**2),
    "shallow, 8": Surface(bowl),
    "nearly noiseless": Surface(lambda x, y, xp: 3000 * lopsided(x, xp), wilder_above=True, gain=20),
    "a cliff": Surface(lambda x, y, xp: xp.where(x > 0.2, xp.nan, 10 * x**2), gain=1.2),
    "a narrow window": Surface(lambda x, y, xp: xp.minimum(200 * x**2, 20), gain=1.5),
    "heavy tails": Surface(bowl, heavy_tails=True, gain=1.5),
    "chance divergence": Surface(bowl, failing=0.3),
    "one score": Surface(bowl, one_score=True, gain=1.5),
    "one score, twice the noise": Surface(bowl, one_score=True, noisier=2.0, gain=2.5),
    "one score, failing seeds": Surface(bowl, one_score=True, failing_seeds=0.1, gain=1.5),
    "two coupled ranges": Surface(lambda x, y, xp: 20 * (x + y) ** 2 + 4 * y**2, TWO_RANGES),
    "a list in both arms": Surface(lambda x, y, xp: 20 * (x + 0.15 * y) ** 2 + 0.4 * (y - 1.2) ** 2, MOMENTA),
    "a plateau in the second range": Surface(lambda x, y, xp: 20 * x**2 + 8 * xp.maximum(x + y, 0) ** 2, TWO_RANGES),
    "a range in one arm": Surface(lambda x, y, xp: 8 * (x + y) ** 2, TWO_RANGES, baseline_space=RATE),
    "a list in one arm": Surface(bowl, MOMENTA, baseline_space=RATE),
    "shallow and lopsided, 3": Surface(lambda x, y, xp: 3 * lopsided(x, xp), wilder_above=True, gain=1.2),
    "shallow and lopsided, 1": Surface(lambda x, y, xp: lopsided(x, xp), wilder_above=True, gain=1.2),
}


def scores(surface: Surface, lr: Any, other: Any, optimum: Any, normals: Any, noise: float, xp: Any) -> tuple[Any, Any]:
    """A run's noise is its own, and nine tenths of its variance is common to its validation and test scores."""
    x, y = xp.log10(lr) - optimum[0], 0.0 if other is None else other
    if other is not None and surface.space is TWO_RANGES:
        y = xp.log10(other) - optimum[1]
    common = normals[0] * (1 + 2 * surface.wilder_above * xp.maximum(x, 0))
    if surface.heavy_tails:  # Student's t with 2 degrees of freedom, which has no variance.
        common = common / xp.sqrt((normals[3] ** 2 + normals[4] ** 2) / 2)
    loss = surface.loss(x, y, xp) + noise * common
    if surface.failing:
        loss = xp.where(normals[3] ** 2 + normals[4] ** 2 > -2 * math.log(surface.failing), xp.nan, loss)
    validation = loss + noise * normals[1] / 3
    return validation, validation if surface.one_score else loss + noise * normals[2] / 3


def of_the_core(surface: Surface, experiments: int) -> tuple[Array, str]:
    """The placebo's scores less the baseline's, as `[experiments, seeds]`, and its runs at 8 seeds."""

    def arm(optimum: Any, noise: float) -> Callable[..., Any]:
        def train(key: Any, lr: Any, other: Any = None) -> Any:
            setting = jax.lax.bitcast_convert_type(lr if other is None else lr + other, jnp.uint32)
            own = jax.random.fold_in(key, setting ^ jax.lax.bitcast_convert_type(optimum[0], jnp.uint32))
            normals = jax.random.normal(own, (5 if surface.heavy_tails or surface.failing else 3,))
            validation, test = scores(surface, lr, other, optimum, normals, noise, jnp)
            fails = jax.random.bernoulli(jax.random.fold_in(key, 1), surface.failing_seeds)
            seed_effect = jnp.where(fails, jnp.nan, 3 * jax.random.normal(key))
            both = {"validation": validation + seed_effect, "test": test + seed_effect}
            return both["validation"] if surface.one_score else both

        return train

    def one(key: Any) -> Any:
        place, move, seeds = jax.random.split(key, 3)
        optimum = jax.random.uniform(place, (2,), minval=-3, maxval=-2)
        placebo = arm(optimum + jax.random.uniform(move, (2,), minval=-1, maxval=1), surface.noisier)
        keys, space = jax.random.split(seeds, SEEDS[-1]), surface.baseline_space or surface.space
        result = core.experiment(arm(optimum, 1.0), placebo, space, keys, idea_space=surface.space)
        return jnp.stack([result.baseline.test, result.idea.test])

    keys = jax.random.split(jax.random.key(0), experiments)
    pairs = np.array(jax.jit(lambda keys: jax.lax.map(one, keys, batch_size=AT_ONCE))(keys))
    lengths = {name: len(axis) if isinstance(axis, list) else axis for name, axis in surface.space.items()}
    search = Search(lengths, shared=surface.baseline_space or surface.space)
    runs = SEEDS[0] * (sum(len(each.points) for each in search.rounds) + surface.one_score)
    return np.array(list(map(difference, pairs))), str(runs)


class MadeUp(Evaluator):
    def __init__(self, surface: Surface, optimum: Array, rng: np.random.Generator, noise: float = 1.0) -> None:
        super().__init__()
        self.surface, self.optimum, self.rng, self.noise = surface, optimum, rng, noise

    def evaluate(self, arm: Arm, runs: Runs) -> Results:
        self.trained += len(runs)
        lr, other = (np.array([each[name] for each, _ in runs]) if name in arm.space else None for name in TWO_RANGES)
        # No protocol asks for a run twice, so each can draw its noise afresh.
        normals = self.rng.standard_normal((5 if self.surface.heavy_tails or self.surface.failing else 3, len(runs)))
        validation, test = scores(self.surface, lr, other, self.optimum, normals, self.noise, np)
        seeds = np.array([float(seed) for _, seed in runs])
        fails = 1e4 * np.sin(seeds) % 1 < self.surface.failing_seeds
        seed_effect = np.where(fails, np.nan, 3 * np.sin(seeds))
        return Results.without_curves(validation + seed_effect, test + seed_effect)


def of_the_engine(surface: Surface, protocol: str, experiments: int) -> tuple[Array, str]:
    """As `of_the_core`."""
    baseline, placebo = arms_of(surface)
    are_alike = surface.baseline_space is None and surface.noisier == 1
    found, runs = [], []
    for seed in range(math.ceil(experiments / (3 if are_alike else 2))):
        rng = np.random.default_rng(seed)
        design, optimum = Design(seed=seed, protocol=protocol), rng.uniform(-3, -2, 2)
        optima = [optimum, optimum + rng.uniform(-1, 1, 2), optimum + rng.uniform(-1, 1, 2)]
        sides = [(baseline, placebo, 1.0), *[(placebo, baseline, surface.noisier)] * 2]
        tests = []
        for at, (arm, opponent, noise) in zip(optima, sides, strict=True):
            evaluator = MadeUp(surface, at, rng, noise)
            studied = tune(evaluator, arm, design, SEEDS[-1], opponent, "idea")
            tests.append((scored_afresh(evaluator, studied) if surface.one_score else studied).results.test)
        found += [difference(np.array(pair)) for pair in combinations(tests, 2)][: 3 if are_alike else 2]
        if len(runs) < COUNTED:
            counted = MadeUp(surface, optima[1], rng, surface.noisier)
            tune(counted, placebo, design, SEEDS[0], baseline, "idea")
            runs.append(counted.trained + SEEDS[0] * surface.one_score)
    return np.array(found[:experiments]), f"{np.mean(runs):.0f} ({max(runs)})"


def arms_of(surface: Surface) -> list[Arm]:
    spaces = (surface.baseline_space or surface.space, surface.space)
    return [Arm(lambda model, **setting: None, as_axes(each)) for each in spaces]


def called_flat(surface: Surface, protocol: str) -> str:
    """How often a verdict from 8 seeds warns that the optimum is flat, in percent."""
    arms, warned = arms_of(surface), 0
    for seed in range(COUNTED):
        rng, design = np.random.default_rng(seed), Design(seed=seed, protocol=protocol)
        both = [
            tune(MadeUp(surface, rng.uniform(-3.5, -1.5, 2), rng), arm, design, SEEDS[0], opponent, "idea")
            for arm, opponent in (arms, arms[::-1])
        ]
        warned += any(each.tuning.spread > FLAT for each in both)
    return f"{100 * warned / COUNTED:.0f}"


def difference(pair: Array) -> Array:
    pair[np.isnan(pair)] = np.nanmax(pair)
    return pair[1] - pair[0]


def measure(name: str, protocol: str, experiments: int) -> list[str]:
    surface = SURFACES[name]
    if protocol == "independent":
        (found, runs), warned = of_the_core(surface, experiments), ""
    else:
        (found, runs), warned = of_the_engine(surface, protocol, experiments), called_flat(surface, protocol)

    def helps(differences: Array) -> float:
        return 100 * np.mean(significant(differences) & (differences.sum(1) < 0))

    # A noisier arm picks worse, and so may really lose. Only a "helps" is false then.
    false = [100 * significant(found[:, :n]).mean() if surface.noisier == 1 else helps(found[:, :n]) for n in SEEDS]
    power = [helps(found[:, :n] - surface.gain) for n in SEEDS[:2]]
    rates = " / ".join(f"{each:.1f}" for each in false), " / ".join(f"{each:.0f}" for each in power)
    print(name, protocol, *rates, runs, warned, sep=" | ", flush=True)
    return [name, f"`{protocol}`", f"{experiments:,}", *rates, runs, warned]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("surfaces", nargs="*")
    counts = {"independent": 2000, "lean": 2000, "studies": 1000}
    for protocol, count in counts.items():
        parser.add_argument(f"--{protocol}", type=int, default=count, help="experiments")
    asked = vars(parser.parse_args())
    chosen = [(name, each) for name in asked["surfaces"] or SURFACES for each in counts if asked[each]]
    measured = [measure(name, protocol, asked[protocol]) for name, protocol in chosen]
    rows = {(row[0], row[1].strip("`")): row for row in (*published_rows("calibration.md", "surfaces"), *measured)}
    header = ["surface", "protocol", "experiments", "placebo significant, % at 8 / 16 / 64 seeds"]
    header += ["gain found, % at 8 / 16 seeds", "runs an arm at 8 seeds (most)", "called flat, %"]
    in_order = [rows[name, each] for name in SURFACES for each in counts if (name, each) in rows]
    publish("calibration.md", "surfaces", table(header, in_order))


if __name__ == "__main__":
    main()
