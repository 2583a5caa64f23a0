"""The experiment: tune both arms, score them on paired seeds, test the difference, and probe the mechanism."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jbench import optimizers
from jbench.axes import describe
from jbench.comparison import Comparison, check_margin, compare, invalidity, penalised
from jbench.errors import InvalidExperiment, JbenchError, unknown
from jbench.jobs import Job
from jbench.permutation import MAX_PAIRS
from jbench.pilot import combinations, pilot
from jbench.specs import Arm, Idea
from jbench.studies import Studied, classic, shared_ranges, study
from jbench.sweeps import Runner
from jbench.verdicts import ALPHA, LOOKS, MIN_SEEDS

PILOT_SEEDS = 4
DEFAULT_SEEDS = {"studies": 16, "classic": 8}
OPPONENTS = {"baseline": "idea", "idea": "baseline", "off": "baseline"}
_BLOCK = 1_000_000


@dataclass(frozen=True)
class Design:
    """How an experiment is run. Each value of `seed` owns a million seeds; `preliminary` takes their upper half."""

    seeds: int | str = 16
    seed: int = 0
    protocol: str = "studies"
    margin: float | None = None
    preliminary: bool = False

    def __post_init__(self) -> None:
        if self.protocol not in DEFAULT_SEEDS:
            raise unknown("protocol", self.protocol, DEFAULT_SEEDS)
        if not (isinstance(self.seed, Integral) and 0 <= self.seed < 2**32):
            raise JbenchError(f"seed is a whole number from 0 to {2**32 - 1}, not {self.seed!r}.")
        check_margin(self.margin)
        if self.seeds == "auto":
            if self.protocol == "classic":
                raise JbenchError("Seeds 'auto' need the studies protocol. Give classic a number of seeds.")
        elif not (isinstance(self.seeds, Integral) and 1 <= int(self.seeds) <= MAX_PAIRS):
            raise JbenchError(
                f"seeds is 'auto' or a whole number from {MIN_SEEDS} to {MAX_PAIRS:,}, not {self.seeds!r}."
            )
        elif int(self.seeds) < MIN_SEEDS:
            raise InvalidExperiment(
                f"With {self.seeds} seeds p cannot fall below {ALPHA}. Use at least {MIN_SEEDS} seeds."
            )

    @property
    def looks(self) -> dict[int, float]:
        """The numbers of seeds at which the evidence is tested, each with its threshold."""
        return LOOKS if self.seeds == "auto" else {int(self.seeds): ALPHA}

    @property
    def pilot_seeds(self) -> range:
        return self.evaluation_seeds(_BLOCK // 2)[-PILOT_SEEDS:]

    def evaluation_seeds(self, n: int) -> range:
        first = int(self.seed) * _BLOCK + self.preliminary * _BLOCK // 2
        return range(first, first + n)


@dataclass
class Outcome:
    """`arms` and `scores` go by role: baseline, idea and perhaps off. In `scores` no diverged seed is left NaN."""

    arms: dict[str, Studied]
    scores: dict[str, NDArray[Any]]
    constant: NDArray[Any]
    comparison: Comparison
    looks: list[dict[str, Any]]
    invalid: str | None
    probes: list[dict[str, NDArray[Any]]] = field(default_factory=list)


def arms_of(idea: Idea, protocol: str) -> dict[str, Arm]:
    if protocol == "classic":
        original = idea.classic
        idea = replace(
            idea, candidate=original.candidate or idea.candidate, baseline=original.baseline or idea.baseline
        )
    off = idea.switched_off()
    return {"baseline": idea.baseline or optimizers.adam, "idea": idea.candidate, **({"off": off} if off else {})}


def code_hash(runner: Runner, idea: Idea, protocol: str, warm: Callable[[Job], None] = lambda job: None) -> str:
    """A hash of all that the experiment computes. It traces every program, so that mistakes show before training.

    `warm` is given each arm's first job as soon as it is traced, so that compiling it can overlap tracing the next.
    """
    arms, parts = arms_of(idea, protocol), list[Any]()
    for arm in arms.values():
        settings = combinations(arm)
        digests = [runner.job(runner.trainer(arm, setting), "scores").digest for setting in settings]
        warm(runner.job(runner.trainer(arm, settings[0]), "scores"))
        parts.append((arm.name, arm.ranges, list(map(describe, settings)), digests))
    if idea.probes:
        job = runner.job(runner.trainer(arms["idea"], arms["idea"].middle()), "probes", tuple(idea.probes))
        warm(job)
        parts.append((job.digest, [probe.bounds for probe in idea.probes]))
    return hashlib.sha256(repr((parts, runner.track.lower_is_better)).encode()).hexdigest()


def experiment(runner: Runner, idea: Idea, design: Design) -> Outcome:
    arms, studied, looks = arms_of(idea, design.protocol), dict[str, Studied](), []

    def extend(role: str, n: int) -> None:
        runner.stage = role
        studied[role] = enter(runner, arms[role], design, n, arms[OPPONENTS[role]], role, studied.get(role))

    for n, alpha in design.looks.items():
        extend("baseline", n)
        extend("idea", n)
        constant = runner.constant(
            arms["baseline"], [(studied["baseline"].tuning.centre, s) for s in studied["idea"].seeds]
        )
        tests = studied["baseline"].test, studied["idea"].test
        scores, comparison = judge(*tests, constant, runner.track.lower_is_better, design.margin, alpha)
        looks.append({"seeds": n, "alpha": alpha, "p_value": comparison.p_value})
        if comparison.settled:
            break
    invalid = invalidity(scores[0], constant, runner.track.lower_is_better)
    if invalid:
        comparison = replace(comparison, verdict=None, system_worked=False)
    outcome = Outcome(studied, dict(zip(studied, scores, strict=True)), constant, comparison, looks, invalid)
    if "off" in arms:
        extend("off", n)
        outcome.scores["off"] = penalised([*scores, studied["off"].test], constant, runner.track.lower_is_better)[2]
    if idea.probes:
        runner.stage = "probes"
        outcome.probes = runner.probe(arms["idea"], studied["idea"].runs, idea.probes)
    return outcome


def enter(
    runner: Runner, arm: Arm, design: Design, n: int, opponent: Arm, role: str, so_far: Studied | None = None
) -> Studied:
    """An arm's scores on the design's first `n` seeds, going on from those that it has."""
    seeds, ranges = design.evaluation_seeds(n), shared_ranges(arm, opponent)
    if design.protocol == "classic":
        return classic(runner, arm, seeds, choosing=PILOT_SEEDS if role == "baseline" else n)
    if so_far:
        return so_far.then(study(runner, arm, so_far.tuning, seeds[len(so_far.seeds) :], ranges))
    return study(runner, arm, pilot(runner, arm, design.pilot_seeds), seeds, ranges)


def judge(
    baseline: NDArray[Any],
    idea: NDArray[Any],
    constant: NDArray[Any],
    lower_is_better: bool,
    margin: float | None = None,
    alpha: float = ALPHA,
) -> tuple[list[NDArray[Any]], Comparison]:
    """Both arms' scores with the diverged ones charged, and their comparison."""
    scores = penalised([baseline, idea], constant, lower_is_better)
    if not np.isfinite(scores).all():
        raise InvalidExperiment("No run has a finite score, nor has a constant. Check the data and the loss for NaN.")
    return scores, compare(scores[0], scores[1], lower_is_better, margin=margin, alpha=alpha)
