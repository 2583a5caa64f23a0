"""Error rates and power of the tuning protocols on made-up surfaces, for docs/calibration.md. No model is trained.

usage: python benchmarks/surfaces.py [SURFACE...] [--experiments N] [--studies N] [--first N]

A surface is a loss as a function of the tuned values, in units of the noise of one run. A placebo has the baseline's
surface, with each range multiplied by a factor from 0.1 to 10. Each set of seeds tunes a baseline and two placebos,
whose three pairs are three experiments. With no surface named, the page is rewritten.
"""

import argparse
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import numpy as np
from common import publish, table
from numpy.typing import NDArray

from jbench.execution.evaluator import Evaluator, Results, Runs
from jbench.experiment.design import Design, tune
from jbench.spec.arm import Arm
from jbench.spec.axes import as_choices, log_range

SEEDS = (8, 16, 64)
COUNTED = 100  # the sets of seeds on which the runs at 8 seeds are counted
Array = NDArray[Any]
RATE = {"lr": log_range(1e-4, 1e-1)}
TWO_RANGES = RATE | {"other": log_range(1e-4, 1e-1)}
MOMENTA = RATE | {"other": as_choices([0.0, 1.0, 2.0, 3.0])}


@dataclass(frozen=True)
class Surface:
    """`loss(x, y)` takes decades from the optimum, or a choice as `y`. `gain` is planted to measure the power."""

    loss: Callable[[Array, Array], Array]
    space: dict[str, Any] = field(default_factory=lambda: RATE)
    gain: float = 1.0
    wilder_above: bool = False  # whether the noise grows with the rate, to three times its size a decade up


def lopsided(x: Array) -> Array:
    """A decade too low costs 1, and a decade too high costs 4.4."""
    return np.where(x < 0, np.hypot(x, 0.6) - 0.6, x**2 + 5 * np.maximum(x - 0.7, 0)) / 0.566


SURFACES = {
    "lopsided": Surface(lambda x, y: 20 * lopsided(x), wilder_above=True, gain=1.2),
    "shallow, 1": Surface(lambda x, y: x**2),
    "shallow, 2.5": Surface(lambda x, y: 2.5 * x**2),
    "shallow, 8": Surface(lambda x, y: 8 * x**2),
    "nearly noiseless": Surface(lambda x, y: 3000 * lopsided(x), wilder_above=True, gain=20),
    "a cliff": Surface(lambda x, y: np.where(x > 0.2, np.nan, 10 * x**2), gain=1.2),
    "two coupled ranges": Surface(lambda x, y: 20 * (x + y) ** 2 + 4 * y**2, TWO_RANGES),
    "a list in both arms": Surface(lambda x, y: 20 * (x + 0.15 * y) ** 2 + 0.4 * (y - 1.2) ** 2, MOMENTA),
    "a plateau in the second range": Surface(lambda x, y: 20 * x**2 + 8 * np.maximum(x + y, 0) ** 2, TWO_RANGES),
    "shallow and lopsided, 3": Surface(lambda x, y: 3 * lopsided(x), wilder_above=True, gain=1.2),
    "shallow and lopsided, 1": Surface(lambda x, y: lopsided(x), wilder_above=True, gain=1.2),
}


class MadeUp(Evaluator):
    """A run's noise is its own, and nine tenths of its variance is common to its validation and test scores."""

    def __init__(self, surface: Surface, optimum: Array, rng: np.random.Generator) -> None:
        super().__init__()
        self.surface, self.optimum, self.rng = surface, optimum, rng

    def evaluate(self, arm: Arm, runs: Runs) -> Results:
        self.trained += len(runs)
        x = np.log10([setting["lr"] for setting, _ in runs]) - self.optimum[0]
        y = np.array([setting.get("other", 0.0) for setting, _ in runs])
        if "other" in arm.ranges:
            y = np.log10(y) - self.optimum[1]
        # No protocol asks for a run twice, so each can draw its noise afresh.
        common, *own = self.rng.standard_normal((3, len(runs)))
        if self.surface.wilder_above:
            common *= 1 + 2 * np.maximum(x, 0)
        seed_effect = 3 * np.sin([float(seed) for _, seed in runs])
        loss = self.surface.loss(x, y) + seed_effect + common
        return Results.without_curves(loss + own[0] / 3, loss + own[1] / 3)


def differences(surface: Surface, protocol: str, experiments: int, first: int) -> tuple[Array, Array]:
    """One arm's scores less another's, as `[experiments, seeds]`, and counts of a placebo's runs at 8 seeds."""
    arm = Arm(lambda model, **setting: None, surface.space)  # type: ignore[arg-type,return-value]
    found, runs = [], []
    for seed in range(first, first + math.ceil(experiments / 3)):
        rng = np.random.default_rng(seed)
        design, optimum = Design(seed=seed, protocol=protocol), rng.uniform(-3, -2, 2)
        optima = [optimum, optimum + rng.uniform(-1, 1, 2), optimum + rng.uniform(-1, 1, 2)]
        scores = [tune(MadeUp(surface, each, rng), arm, design, SEEDS[-1], arm, "idea").results.test for each in optima]
        for pair in map(np.array, combinations(scores, 2)):
            pair[np.isnan(pair)] = np.nanmax(pair)
            found.append(pair[1] - pair[0])
        if len(runs) < COUNTED:
            counted = MadeUp(surface, optima[1], rng)
            tune(counted, arm, design, SEEDS[0], arm, "idea")
            runs.append(counted.trained)
    return np.array(found[:experiments]), np.array(runs)


def significant(differences: Array) -> Array:
    """The two-sided sign-flip test of each row at 5%: exact for 8 seeds, and from 4,000 flips beyond."""
    n = differences.shape[1]
    if n <= 8:
        signs = 1.0 - 2 * ((np.arange(2**n)[:, None] >> np.arange(n)) & 1)
    else:
        signs = np.vstack([np.ones(n), np.random.default_rng(n).choice([-1.0, 1.0], (3999, n))])
    sums = (np.abs(rows @ signs.T) for rows in np.array_split(differences, 20))
    return np.concatenate([np.mean(each >= each[:, :1] * (1 - 1e-12), axis=1) < 0.05 for each in sums])


def measure(name: str, protocol: str, experiments: int, first: int) -> list[object]:
    surface, started = SURFACES[name], time.process_time()
    found, runs = differences(surface, protocol, experiments, first)
    placebo = [100 * significant(found[:, :n]).mean() for n in SEEDS]
    planted = [found[:, :n] - surface.gain for n in SEEDS[:2]]
    power = [100 * np.mean(significant(each) & (each.sum(1) < 0)) for each in planted]
    row = [
        name,
        f"`{protocol}`",
        f"{experiments:,}",
        " / ".join(f"{each:.1f}" for each in placebo),
        " / ".join(f"{each:.0f}" for each in power),
        f"{runs.mean():.0f} ({runs.max()})",
    ]
    print(*row, f"{time.process_time() - started:.0f} core-seconds", sep=" | ", flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("surfaces", nargs="*")
    parser.add_argument("--experiments", type=int, default=4000, help="under lean")
    parser.add_argument("--studies", type=int, default=1500, help="the experiments under studies")
    parser.add_argument("--first", type=int, default=0, help="the first set of seeds")
    asked = parser.parse_args()
    rows = [
        measure(name, protocol, count, asked.first)
        for name in asked.surfaces or SURFACES
        for protocol, count in (("lean", asked.experiments), ("studies", asked.studies))
        if count
    ]
    if not asked.surfaces:
        header = ["surface", "protocol", "experiments", "placebo significant, % at 8 / 16 / 64 seeds"]
        header += ["gain found, % at 8 / 16 seeds", "runs an arm at 8 seeds (most)"]
        publish("calibration.md", "surfaces", table(header, rows))


if __name__ == "__main__":
    main()
