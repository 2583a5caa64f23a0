"""How often the protocol is wrong: real training on placebos, whose true effect is zero, and on planted effects."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import optax
from numpy.typing import NDArray
from scipy.special import betaincinv

from jbench.axes import log_range
from jbench.comparison import Comparison
from jbench.errors import InvalidExperiment, JbenchError
from jbench.optimizers import adam
from jbench.protocol import Design, enter, judge
from jbench.specs import Arm, Recipe, arm
from jbench.sweeps import Runner
from jbench.verdicts import BETTER, LOOKS, WORSE

MAX_EXPERIMENTS = 10_000
Scored = tuple[NDArray[Any], NDArray[Any], NDArray[Any]]  # The baseline's, the placebo's and the constant's scores.


@arm(lr=log_range(1e-4, 1e-1), factor=[1.0], gain=[1.0])
def disguised(model: Any, lr: float, factor: float, gain: float) -> Recipe:
    """Adam with its learning rate multiplied by constants: no idea at all."""
    return Recipe(model, optax.adam(lr * factor * gain))


@arm(lr=log_range(1e-4, 1e-1))
def reseeded(model: Any, lr: float) -> Recipe:
    return Recipe(model, optax.adam(lr), reseed=1)


@arm(lr=log_range(1e-4, 1e-1), decay=log_range(1e-2, 10), factor=[1.0])
def decayed(model: Any, lr: float, decay: float, factor: float) -> Recipe:
    return Recipe(model, optax.adamw(lr, weight_decay=decay * factor))


def placebos(experiment: int, factor: float) -> dict[str, tuple[Arm, Arm]]:
    """An experiment's baselines and placebos by name. The first kind is in all of them, and the others take turns."""
    scaled = disguised.over(factor=[factor])
    kinds = {
        "learning rate in disguise": (True, adam, scaled),
        "other random streams": (experiment % 4 == 0, adam, reseeded),
        "a second range hides the learning rate": (experiment % 4 == 1, adam, scaled.over(gain=log_range(0.1, 10))),
        "weight decay in disguise": (experiment % 16 == 2, decayed, decayed.over(factor=[factor])),  # 6 times the runs
    }
    return {name: (baseline, placebo) for name, (due, baseline, placebo) in kinds.items() if due}


def calibrate(
    runner: Runner,
    experiments: int,
    seeds: Sequence[int],
    effects: Sequence[float],
    design: Design,
    progress: Callable[[int], None] = lambda done: None,
    rate_only: bool = False,
) -> dict[str, Any]:
    """False-positive rates, power and coverage at each number of seeds. `effects` are gains in percent.

    Each experiment has seeds and pilots of its own. Under `studies`, its smaller numbers of seeds are the first of its
    largest. An effect is planted by improving a placebo's scores by that share, so that its true size is known.
    """
    if not 1 <= experiments <= MAX_EXPERIMENTS or not all(0 < effect < 100 for effect in effects) or not seeds:
        raise JbenchError(f"Calibration takes 1 to {MAX_EXPERIMENTS:,} experiments, and effects between 0 and 100%.")
    counts = sorted({int(replace(design, seeds=n).seeds) for n in seeds})
    scored: dict[tuple[str, int], list[Scored]] = defaultdict(list)
    for i in range(experiments):
        own = replace(design, seed=(design.seed * MAX_EXPERIMENTS + i) % 2**32)
        factor = 10 ** np.random.default_rng(own.seed).uniform(-2, 2)
        pairs = dict(list(placebos(i, factor).items())[: 1 if rate_only else None])
        for name, n, scores in _experiment(runner, own, pairs, counts):
            scored[name, n].append(scores)
        progress(i + 1)
    lower, rules = runner.track.lower_is_better, [replace(design, seeds=n) for n in counts]
    if design.protocol == "studies" and max(LOOKS) in counts:
        rules.append(replace(design, seeds="auto"))
    result: dict[str, Any] = {"track": runner.track.name, "protocol": design.protocol, "experiments": experiments}
    result |= {"runs_trained": runner.trained, "placebos": [], "planted": []}
    for rule in rules:
        cells = {name: each for (name, n), each in scored.items() if n == max(rule.looks)}
        for name, each in cells.items():
            verdicts = [_decide(scores, rule, lower).verdict for scores in each]
            rates = {"false_positive": (BETTER, WORSE), "false_better": (BETTER,)}
            row = {key: rate([verdict in wrong for verdict in verdicts]) for key, wrong in rates.items()}
            result["placebos"].append({"placebo": name, "seeds": rule.seeds, **row})
        result["planted"] += [_planted(next(iter(cells.values())), effect, rule, lower) for effect in effects]
    return result


def rate(events: Sequence[bool]) -> dict[str, Any]:
    """A share with its exact 95% interval (Clopper and Pearson)."""
    hits, n = int(sum(events)), len(events)
    low = float(betaincinv(hits, n - hits + 1, 0.025)) if hits else 0.0
    high = float(betaincinv(hits + 1, n - hits, 0.975)) if hits < n else 1.0
    return {"rate": hits / n, "low": low, "high": high, "hits": hits, "of": n}


def _experiment(
    runner: Runner, design: Design, pairs: dict[str, tuple[Arm, Arm]], counts: list[int]
) -> Iterator[tuple[str, int, Scored]]:
    # A classic idea chooses its setting on all its seeds, so its smaller experiments are not the first of a larger.
    for sizes in [counts] if design.protocol == "studies" else [[n] for n in counts]:
        most, baselines = max(sizes), {}
        constant = runner.constant(adam, [(adam.middle(), seed) for seed in design.evaluation_seeds(most)])
        for name, (baseline, placebo) in pairs.items():
            if baseline not in baselines:
                baselines[baseline] = enter(runner, baseline, design, most, placebo, "baseline").test
            scores = enter(runner, placebo, design, most, baseline, "idea").test
            if np.isnan(baselines[baseline]).all():
                raise InvalidExperiment("The baseline diverges on every seed of this track. Check its data and loss.")
            yield from ((name, n, (baselines[baseline][:n], scores[:n], constant[:n])) for n in sizes)


def _decide(scores: Scored, rule: Design, lower_is_better: bool) -> Comparison:
    for n, alpha in rule.looks.items():
        comparison = judge(scores[0][:n], scores[1][:n], scores[2][:n], lower_is_better, alpha=alpha)[1]
        if comparison.settled:
            break
    return comparison


def _planted(scored: list[Scored], effect: float, rule: Design, lower_is_better: bool) -> dict[str, Any]:
    share = effect / 100 * (-1 if lower_is_better else 1)
    truth = share * np.nanmean(np.abs([baseline for baseline, _, _ in scored]))
    found = [_decide((a, b + share * np.abs(b), constant), rule, lower_is_better) for a, b, constant in scored]
    covered = [each.ci_low is None or each.ci_high is None or each.ci_low <= truth <= each.ci_high for each in found]
    return {
        "effect_pct": effect,
        "seeds": rule.seeds,
        "power": rate([each.verdict == BETTER for each in found]),
        "coverage": rate(covered),
        "mean_seeds": float(np.mean([each.n_pairs for each in found])),
    }
