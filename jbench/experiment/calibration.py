"""How often the protocol is wrong: real training on placebos, whose true effect is zero, and on planted effects."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jbench.errors import InvalidExperiment, JbenchError
from jbench.execution.evaluator import Evaluator
from jbench.experiment.design import Design, depends_on, needs_fresh_seeds, scored_afresh, tune
from jbench.experiment.entries import Entry
from jbench.experiment.outcomes import judge
from jbench.experiment.placebos import Placebo, placebos_of
from jbench.experiment.studied import Studied
from jbench.spec.arm import Arm
from jbench.spec.script import MAX_SEED
from jbench.stats.comparison import Comparison, penalised
from jbench.stats.overall import Cell, GridVerdict, judge_grid
from jbench.stats.rates import rate
from jbench.stats.verdicts import BETTER, LOOKS, UNDECIDED
from jbench.training.optimizers import adam

MAX_EXPERIMENTS = 10_000
MAX_IDEAS = 50
Progress = Callable[[int], None]


@dataclass(frozen=True)
class Subject:
    """What is calibrated on one track.

    Attributes:
        track: The track's name.
        evaluator: What trains on it.
        design: The protocol, and which sets of seeds to use.
        placebos: The kinds to run. The first is in every experiment, and carries the planted gains.
        decades: The factors that disguise a range lie up to this many decades from 1.
        scale: The track's.
    """

    track: str
    evaluator: Evaluator
    design: Design
    placebos: Sequence[Placebo]
    decades: float = 1.0
    scale: str = "linear"

    @classmethod
    def of(cls, entry: Entry, rate_only: bool) -> "Subject":
        """An entry's track, with the placebos of its baseline."""
        baseline = entry.arms["baseline"]
        placebos = placebos_of(baseline, entry.default_baseline)
        decades = 2.0 if baseline is adam else 1.0  # Plain Adam also has to find an optimum far outside its range.
        return cls(
            entry.track.name,
            entry.evaluator,
            entry.design,
            placebos[:1] if rate_only else placebos,
            decades,
            entry.track.scale,
        )


class Scored(NamedTuple):
    """The test scores of both arms and of the constant predictor, by seed."""

    baseline: NDArray[Any]
    placebo: NDArray[Any]
    constant: NDArray[Any]

    def block(self, start: int, n: int) -> "Scored":
        return Scored(*(scores[start : start + n] for scores in self))


def calibrate(
    subject: Subject, experiments: int, seeds: Sequence[int], effects: Sequence[float], progress: Progress | None = None
) -> dict[str, Any]:
    """False-positive rates, power and coverage on one track.

    Each experiment has seeds and pilots of its own. An effect is planted by improving the first placebo's scores by
    that share, so that its true size is known.

    Args:
        subject: The track, the protocol and the placebos.
        experiments: How many to run.
        seeds: The numbers of seeds at which to judge. With 64 among them, `--seeds auto` is measured too.
        effects: The gains to plant, in percent.
        progress: Called with the number of experiments done.

    Returns:
        JSON, with a row in `placebos` for each kind and number of seeds, and in `planted` for each gain.
    """
    counts = _checked_counts([subject], experiments, seeds)
    if not all(0 < effect < 100 for effect in effects):
        raise JbenchError("A planted gain lies between 0 and 100 percent.")
    scored: dict[tuple[str, int], list[list[Scored]]] = defaultdict(list)
    for number in range(experiments):
        experiment = _Experiment(subject, number, experiments)
        factor = 10 ** np.random.default_rng(experiment.design.seed).uniform(-subject.decades, subject.decades)
        for placebo in subject.placebos:
            if placebo.is_due(number):
                for n, blocks in experiment.blocks(*placebo.arms(factor), counts).items():
                    scored[placebo.name, n].append(blocks)
        if progress:
            progress(number + 1)

    design = subject.design
    rules = [replace(design, seeds=n) for n in counts]
    if not design.tuner.is_biased and max(LOOKS) in counts:
        rules.append(replace(design, seeds="auto"))
    result = _heading([subject], experiments)
    for rule in rules:
        by_placebo = {name: each for (name, n), each in scored.items() if n == max(rule.looks)}
        for name, each in by_placebo.items():
            verdicts = np.array([[_decide(block, rule, subject).verdict for block in row] for row in each])
            rates = {"false_positive": rate(verdicts != UNDECIDED), "false_better": rate(verdicts == BETTER)}
            result["placebos"].append({"placebo": name, "seeds": rule.seeds, "experiments": len(each), **rates})
        carrier = by_placebo[subject.placebos[0].name]
        result["planted"] += [_planted(carrier, effect, rule, subject) for effect in effects]
    return result


def calibrate_grid(
    subjects: Sequence[Subject], ideas: int, experiments: int, seeds: Sequence[int], progress: Progress | None = None
) -> dict[str, Any]:
    """How often a grid of placebos makes any false claim of each kind.

    Args:
        subjects: The tracks. On each, every idea is the first kind of placebo, with a factor of its own.
        ideas: How many placebos are judged together.
        experiments: How many grids to run.
        seeds: The numbers of seeds at which to judge.
        progress: Called with the number of grids done.

    Returns:
        JSON, with a row in `claims` for each kind of claim and number of seeds.
    """
    counts = _checked_counts(subjects, experiments, seeds)
    if not 1 <= ideas <= MAX_IDEAS:
        raise JbenchError(f"A grid takes 1 to {MAX_IDEAS} placebos, not {ideas}.")
    false: dict[tuple[str, int], list[bool]] = defaultdict(list)
    for number in range(experiments):
        cells: dict[int, dict[str, list[Cell]]] = {n: defaultdict(list) for n in counts}
        for place, subject in enumerate(subjects):
            experiment, lower_is_better = _Experiment(subject, number, experiments), subject.evaluator.lower_is_better
            rng = np.random.default_rng([experiment.design.seed, place])
            for idea, exponent in enumerate(rng.uniform(-subject.decades, subject.decades, ideas), start=1):
                for n, (first, *_) in experiment.blocks(*subject.placebos[0].arms(10**exponent), counts).items():
                    baseline, placebo = penalised(first[:2], first.constant, lower_is_better)
                    cells[n][f"placebo {idea}"].append(
                        Cell(subject.track, {}, baseline, placebo, lower_is_better, scale=subject.scale)
                    )
        for n in counts:
            for claim, made in _claims(judge_grid(cells[n])).items():
                false[claim, n].append(made)
        if progress:
            progress(number + 1)
    rows = [{"claim": claim, "seeds": n, "false_positive": rate(each)} for (claim, n), each in false.items()]
    return _heading(subjects, experiments) | {"ideas": ideas, "claims": rows}


def usual_seeds(design: Design) -> int:
    """The seeds at which to judge, where none are asked for."""
    return 16 if design.tuner.is_biased else int(design.seeds)


class _Experiment:
    """One set of seeds on one track, on which a baseline is tuned once for all its placebos."""

    def __init__(self, subject: Subject, number: int, experiments: int) -> None:
        self.evaluator = subject.evaluator
        self.design = replace(subject.design, seed=_seed_of(subject, number, experiments))
        self._baselines: dict[Hashable, Studied] = {}

    def blocks(self, baseline: Arm, placebo: Arm, counts: Sequence[int]) -> dict[int, list[Scored]]:
        """For each number of seeds, the scores of as many experiments of that size as these runs hold."""
        if self.design.tuner.is_biased:  # The idea chooses on all its seeds, so fewer seeds are no part of more.
            return {n: [self._scored(baseline, placebo, n)] for n in counts}
        most = max(counts)
        scored = self._scored(baseline, placebo, most)
        if not self.design.tuner.seeds_are_alike:
            return {n: [scored.block(0, n)] for n in counts}
        return {n: [scored.block(start, n) for start in range(0, most - n + 1, n)] for n in counts}

    def _scored(self, baseline: Arm, placebo: Arm, n: int) -> Scored:
        key = (baseline, depends_on(baseline, placebo), n)
        if key not in self._baselines:
            self._baselines[key] = tune(self.evaluator, baseline, self.design, n, placebo, "baseline")
        studied = self._baselines[key]
        if np.isnan(studied.results.test).all():
            raise InvalidExperiment("The baseline diverges on every seed of this track. Check its data and loss.")
        constant = self.evaluator.constant(baseline, [(studied.tuning.centre, seed) for seed in studied.seeds])
        disguised = tune(self.evaluator, placebo, self.design, n, baseline, "idea")
        if needs_fresh_seeds(self.evaluator, (baseline, placebo)):
            studied, disguised = (scored_afresh(self.evaluator, each) for each in (studied, disguised))
        return Scored(studied.results.test, disguised.results.test, constant)


def _checked_counts(subjects: Sequence[Subject], experiments: int, seeds: Sequence[int]) -> list[int]:
    if not 1 <= experiments <= MAX_EXPERIMENTS or not seeds:
        raise JbenchError(f"Calibration takes 1 to {MAX_EXPERIMENTS:,} experiments, and at least one number of seeds.")
    for subject in filter(_is_script, subjects):
        after_last = replace(subject.design, seed=_seed_of(subject, experiments, experiments))
        if subject.design.seed * experiments > MAX_SEED or after_last.evaluation_seeds(1)[0] > MAX_SEED:
            raise JbenchError(
                f"A script's seeds must fit 31 bits, which is room for {MAX_SEED // 1_000_000:,} experiments over all "
                "values of --seed. Lower --experiments or --seed."
            )
    return sorted({int(replace(subjects[0].design, seeds=n).seeds) for n in seeds})


def _is_script(subject: Subject) -> bool:
    return not subject.placebos[0].arms(1.0)[0].has_recipe


def _seed_of(subject: Subject, number: int, experiments: int) -> int:
    """A script has too few seeds to leave gaps between the values of `--seed`."""
    stride = experiments if _is_script(subject) else MAX_EXPERIMENTS
    return (subject.design.seed * stride + number) % 2**32


def _heading(subjects: Sequence[Subject], experiments: int) -> dict[str, Any]:
    return {
        "track": ", ".join(subject.track for subject in subjects),
        "protocol": ", ".join(dict.fromkeys(subject.design.protocol for subject in subjects)),
        "experiments": experiments,
        "runs_trained": sum(subject.evaluator.trained for subject in subjects),
        "placebos": [],
        "planted": [],
    }


def _claims(verdict: GridVerdict) -> dict[str, bool]:
    """Whether any idea got each kind of claim that this grid can make."""
    decided, rows = ("helps", "harms"), verdict.overall
    claims = {
        "on these tracks": any(row.practical_verdict in decided for row in rows),
        "on one of the tracks": any(row.helps_in or row.harms_in for row in rows),
    }
    if across := [row.across_tracks for row in rows if row.across_tracks]:
        claims["on tracks like these"] = any(each.practical_verdict in decided for each in across)
    if len(rows) > 1:
        claims["the best idea"] = verdict.best is not None
    return claims


def _decide(scored: Scored, rule: Design, subject: Subject) -> Comparison:
    for n, alpha in rule.looks.items():
        baseline, placebo, constant = scored.block(0, n)
        comparison = judge(baseline, placebo, constant, subject.evaluator.lower_is_better, subject.scale, alpha=alpha)[
            1
        ]
        if comparison.settled:
            break
    return comparison


def _planted(scored: list[list[Scored]], effect: float, rule: Design, subject: Subject) -> dict[str, Any]:
    share = -effect / 100 if subject.evaluator.lower_is_better else effect / 100
    in_units = share * np.nanmean(np.abs([block.baseline for row in scored for block in row]))
    if subject.scale == "log":
        in_units = np.log1p(share)

    def improved(block: Scored) -> Scored:
        return block._replace(placebo=block.placebo + share * np.abs(block.placebo))

    found = [[_decide(improved(block), rule, subject) for block in row] for row in scored]

    def covered(truth: float, ends: Callable[[Comparison], tuple[Any, Any]]) -> dict[str, Any]:
        return rate([[None in (low, high) or low <= truth <= high for low, high in map(ends, row)] for row in found])

    return {
        "effect_pct": effect,
        "seeds": rule.seeds,
        "power": rate([[each.verdict == BETTER for each in row] for row in found]),
        "coverage": covered(in_units, attrgetter("ci_low", "ci_high")),
        "coverage_pct": covered(100 * share, attrgetter("ci_low_pct", "ci_high_pct")),
        "mean_seeds": float(np.mean([each.n_pairs for row in found for each in row])),
    }
