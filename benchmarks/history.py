"""How often `jbench history` calls a commit real, on made-up scores, with its early stopping. It takes some minutes.

    python benchmarks/history.py

The decisions are those of `jbench.stats.history`, which the command uses. A run's score is its commit's level, plus
luck that all commits share on that seed, plus noise of its own.
"""

import numpy as np
from common import publish, table

from jbench.stats.history import judge_steps
from jbench.stats.rates import rate
from jbench.stats.verdicts import ALPHA, LOOKS

HISTORIES, COMMITS, SEEDS = 1000, 20, max(LOOKS)
GAINS = (0.5, 1, 2, 4)  # In standard deviations of a run's own noise.
SHAPE = COMMITS + 1, SEEDS
NOISES = {
    "normal": lambda rng: rng.normal(size=SHAPE),
    "heavy tails (t with 3 degrees of freedom)": lambda rng: rng.standard_t(3, SHAPE),
    "skewed (log-normal)": lambda rng: rng.lognormal(size=SHAPE),
    "normal, its size varying tenfold between commits": lambda rng: (
        rng.normal(size=SHAPE) * 10 ** rng.uniform(-0.5, 0.5, (COMMITS + 1, 1))
    ),
}


def judge(scores, looks=LOOKS):
    """Each commit's verdict, the total's, and the runs that they took."""
    used = np.zeros(len(scores), int)

    def of(numbers):
        def scores_of(versions, n):
            used[numbers[versions]] = np.maximum(used[numbers[versions]], n)
            return {i: scores[numbers[i], :n] for i in versions}

        return scores_of

    steps = judge_steps(of(np.arange(len(scores))), len(scores), True, looks)
    total = judge_steps(of(np.array([0, COMMITS])), 2, True, looks, futile={})[1]
    return np.array([step.practical_verdict for step in steps.values()]), total.practical_verdict, used.sum()


def share(events):
    found = rate(events)
    return f"{found['rate']:.1%} ({found['low']:.1%} to {found['high']:.1%})"


def without_effect():
    rows = []
    for number, (name, noise) in enumerate(NOISES.items()):
        rngs = (np.random.default_rng([number, history]) for history in range(HISTORIES))
        commits, totals, runs = zip(*(judge(100 + rng.normal(size=SEEDS) + noise(rng)) for rng in rngs), strict=True)
        real = (np.array(commits) != "inconclusive").any(axis=1), np.array(totals) != "inconclusive"
        rows.append([name, *map(share, real), f"{np.mean(runs):.0f}"])
    publish("history-calibration.md", "false", table(["noise", "any commit real", "the total real", "runs"], rows))


def with_effects():
    rows = []
    for name, looks in (
        ("`--seeds auto`", LOOKS),
        (f"`--seeds {SEEDS}`", {SEEDS: ALPHA}),
        ("`--seeds 16`", {16: ALPHA}),
    ):
        found, false, runs = [], [], []
        for history in range(HISTORIES):
            rng = np.random.default_rng([len(NOISES), history])
            real, gains = rng.choice(COMMITS, len(GAINS), replace=False), np.zeros(COMMITS)
            gains[real] = GAINS
            levels = 100 - np.cumsum([0, *gains])[:, None]
            verdicts, _, used = judge(levels + rng.normal(size=SEEDS) + rng.normal(size=SHAPE), looks)
            found.append(verdicts[real] == "helps")
            false.append((np.delete(verdicts, real) != "inconclusive").any())
            runs.append(used)
        rows.append([name, *(f"{each:.0%}" for each in np.mean(found, 0)), share(false), f"{np.mean(runs):,.0f}"])
    header = ["seeds", *(f"finds {gain:g} σ" for gain in GAINS), "any other commit real", "runs"]
    publish("history-calibration.md", "power", table(header, rows))


if __name__ == "__main__":
    without_effect()
    with_effects()
