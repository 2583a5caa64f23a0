"""Whether an idea is sound, from a handful of runs, and what a full experiment will take."""

import time
from collections.abc import Callable, Generator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from jbench.core import search as core
from jbench.execution.evaluator import Evaluator, Once, Results
from jbench.experiment.entries import Entry, Task, code_hash
from jbench.experiment.grid import Grid
from jbench.experiment.studies import TRIALS
from jbench.spec.arm import Arm
from jbench.spec.axes import Setting, describe
from jbench.spec.idea import AnyTrack
from jbench.spec.track import Track
from jbench.tracebacks import explain

_TRIAL_FLOPS = 2e10
_FEWEST_STEPS = 20  # Enough to leave a warm-up, during which arms may train alike.

# Makes a new evaluator, which has seen no run and reads no stored one.
Fresh = Callable[[AnyTrack], Evaluator]


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["pass", "warn", "fail"]
    detail: str


@dataclass(frozen=True)
class Estimate:
    """What the experiment takes. A script has no `compilations`, and none of the rest, which is the candidate's."""

    seeds: int
    runs: int
    seconds: float
    compilations: int | None = None
    runs_per_second: float | None = None
    flops_per_second: float | None = None
    peak_memory_bytes: int | None = None


@dataclass(frozen=True)
class Checked:
    """`ok` says that no check failed. There is no `estimate` where the idea does not train."""

    ok: bool
    checks: list[Check]
    estimate: Estimate | None


Checks = Generator[Check, None, Estimate | None]


def check(entry: Entry, fresh: Fresh) -> Checked:
    """Try the entry's arms. An error in the user's code is a failed check."""
    checks, estimate = list[Check](), None
    of_recipes = entry.evaluator.trains_recipes
    with ExitStack() as stack:

        def closed_later(track: AnyTrack) -> Evaluator:
            evaluator = fresh(track)
            stack.callback(evaluator.close)
            return evaluator

        steps = _recipe_checks(entry, closed_later) if of_recipes else _black_box_checks(entry, closed_later)
        try:
            while True:
                checks.append(next(steps))
        except StopIteration as end:
            estimate = end.value
        except Exception as error:
            name = "runs" if not of_recipes else "training" if checks else "shapes"
            checks.append(Check(name, "fail", explain(error)))
    return Checked(all(each.status != "fail" for each in checks), checks, estimate)


def _recipe_checks(entry: Entry, fresh: Fresh) -> Checks:
    arms, evaluator, track = entry.arms, entry.evaluator, entry.evaluator.track
    candidate = arms["idea"]
    first = code_hash(entry)
    facts = evaluator.arm_facts(candidate, candidate.middle())
    yield Check("shapes", "pass", f"every arm and probe traces; the candidate has {facts.parameters:,} parameters")
    for warning in [*evaluator.task_facts().warnings, *entry.warnings]:
        yield Check("track", "warn", warning)
    for warning in facts.warnings:
        yield Check("recipe", "warn", warning)
    if first != code_hash(replace(entry, task=Task(fresh(track)))):
        yield Check("purity", "fail", "two traces differ. Draw from a JAX key, not from NumPy, the clock or a counter")
    elif not facts.can_be_stored:
        yield Check("purity", "warn", "it calls back into Python, so its results cannot be stored")
    else:
        yield Check("purity", "pass", "two traces give the same program")

    shortened = _shortened(track, share=_TRIAL_FLOPS / (facts.flops or _TRIAL_FLOPS))
    short = evaluator if shortened is track else fresh(shortened)
    began = time.perf_counter()
    tried = {
        role: short.evaluate(arm, [(setting, 0) for setting in _trials(arm, arms["baseline"])])
        for role, arm in arms.items()
    }
    one_compilation = (time.perf_counter() - began) / len({_program(arm, arm.middle()) for arm in arms.values()})
    if broken := [role for role, results in tried.items() if np.isnan(results.test).all()]:
        advice = "Look for sqrt, log or a division at 0"
        yield Check("gradients", "fail", f"the {broken[0]} arm turns NaN even at the low end of its ranges. {advice}")
        return None
    yield Check("gradients", "pass", f"they stay finite for {short.task_facts().steps:,} steps")
    yield from _differences(arms, tried)
    for warning in short.arm_facts(candidate, candidate.middle()).warnings:
        if warning not in facts.warnings:  # Only training shows it.
            yield Check("recipe", "warn", warning)

    runs = _expected_runs(entry)
    seconds = {}
    for role, arm in arms.items():
        full, tested = (each.arm_facts(arm, arm.middle()) for each in (evaluator, short))
        at_once = (tested.chunk or 1) * evaluator.chunks_at_once
        if short.width(arm, arm.middle()):  # An accelerator's speed is that of the batches that it will be given.
            at_once = min(entry.design.looks) * (core.TRIALS if entry.design.protocol == "independent" else 1)
        timed = short.evaluate(arm, [(arm.middle(), i // TRIALS) for i in range(at_once)])
        seconds[role] = float(timed.seconds.mean()) * (full.flops or 1) / (tested.flops or 1)
    compilations = len({_program(arm, setting) for arm in arms.values() for setting in arm.combinations()})
    if entry.idea.probes:
        compilations += 1
    return Estimate(
        seeds=min(entry.design.looks),
        runs=sum(runs.values()),
        seconds=sum(runs[role] * seconds[role] for role in arms) + one_compilation * compilations,
        compilations=compilations,
        runs_per_second=1 / seconds["idea"],
        flops_per_second=facts.flops and facts.flops / seconds["idea"],
        peak_memory_bytes=short.task_facts().peak_memory_bytes,
    )


def _differences(arms: dict[str, Arm], tried: dict[str, Results]) -> Generator[Check, None, None]:
    """What should train differently does, and what should train alike does too."""
    others = [role for role in ("baseline", "off") if role in tried and _alike(tried["idea"], tried[role], 1e-6)]
    if others:
        yield Check("effect", "fail", f"the candidate changes nothing: it trains exactly like the {others[0]} arm")
    else:
        yield Check("effect", "pass", "the candidate trains differently from the baseline")
    for role, results in tried.items():
        if arms[role].ranges and np.array_equal(*results.train_curve) and np.ptp(results.test) == 0:
            names = " and ".join(arms[role].ranges)
            yield Check("tuning", "warn", f"the {role} arm trains alike at two values of {names}. Does it use them?")
    if "off" in tried and _alike(tried["off"], tried["baseline"], 1e-3):
        yield Check("off", "pass", "switched off, the candidate equals the baseline")
    elif "off" in tried:
        yield Check(
            "off", "warn", "switched off, it does not equal the baseline. The report will split the two effects"
        )


def _black_box_checks(entry: Entry, fresh: Fresh) -> Checks:
    """Three runs of the candidate and three of the baseline: one seed twice, and another seed."""
    evaluator, again = entry.evaluator, fresh(entry.track)
    Grid([entry]).prepare()
    seeds, firsts, seconds = entry.design.evaluation_seeds(2), dict[str, Once](), dict[str, float]()
    for role, called in (("idea", "the candidate"), ("baseline", "the baseline")):
        arm = entry.arms[role]
        for setting in _trials(arm, entry.arms["baseline"]):
            first = evaluator.once(arm, setting, seeds[0])
            if first.result and np.isfinite([first.result["validation"], first.result["test"]]).all():
                break
        else:
            yield Check("runs", "fail", f"{called} failed. {first.failure}")
            return None
        repeated, other = (again.once(arm, setting, seed) for seed in seeds)
        scores = f"validation {first.result['validation']:.4g} and test {first.result['test']:.4g}"
        yield Check("runs", "pass", f"{called} gives {scores}, in {first.seconds:.3g} s")
        if not other.result:
            yield Check("runs", "warn", f"{called} failed on another seed. {other.failure}")
        yield from _randomness(called, first, repeated, other)
        for warning in again.arm_facts(arm, setting).warnings if evaluator.sources(arm) is None else ():
            yield Check("function", "warn", warning)
        # A process's first run may be mostly compilation.
        firsts[role], seconds[role] = first, min(each.seconds or 0 for each in (first, repeated, other) if each.result)
        if watched := evaluator.sources(arm):
            names = ", ".join(path.name for path in watched)
            yield Check("files", "pass", f"{called} trains again after an edit to: {names}")
        elif watched is not None:
            yield Check("files", "warn", f"jbench sees none of the code of {called}. List it in files=[...]")
    if firsts["idea"].result == firsts["baseline"].result:
        yield Check("effect", "fail", "the candidate changes nothing: it gives exactly the baseline's result")
    else:
        yield Check("effect", "pass", "the candidate's result differs from the baseline's")
    runs = _expected_runs(entry)
    in_all = sum(count * seconds.get(role, seconds["idea"]) for role, count in runs.items())
    estimate = Estimate(min(entry.design.looks), sum(runs.values()), in_all / evaluator.parallel_runs)
    if peak := evaluator.task_facts().peak_memory_bytes:
        return replace(estimate, runs_per_second=1 / seconds["idea"], peak_memory_bytes=peak)
    return estimate


def _randomness(called: str, first: Once, repeated: Once, other: Once) -> Generator[Check, None, None]:
    if repeated.result != first.result:
        second = f"{repeated.result['test']:.6g}" if repeated.result else "no result"
        yield Check(
            "repeats",
            "warn",
            f"{called} does not repeat itself: one seed gave {first.result['test']:.6g}, then {second}. "
            "A verdict is still valid, but may need more seeds, and verify --rerun may fail",
        )
        yield Check("seed", "warn", f"since {called} does not repeat itself, whether it uses its seed is unknown")
        return
    yield Check("repeats", "pass", f"{called} gives the same result twice on one seed")
    if other.result == first.result:
        yield Check("seed", "fail", f"{called} ignores its seed: two seeds give the very same result")
    else:
        yield Check("seed", "pass", f"{called} gives another result on another seed")


def _shortened(track: Track, share: float) -> Track:
    if share >= 1:
        return track
    if track.steps:
        return replace(track, steps=min(track.steps, max(int(share * track.steps), _FEWEST_STEPS)))
    return replace(track, epochs=max(int(share * (track.epochs or 1)), 1))


def _trials(arm: Arm, baseline: Arm) -> list[Setting]:
    """The middle and the low end of the ranges, taking the baseline's where it has them, so that arms compare."""
    ranges = {name: baseline.ranges.get(name, axis) for name, axis in arm.ranges.items()}
    middle = arm.middle() | {name: (axis.low * axis.high) ** 0.5 for name, axis in ranges.items()}
    return [middle, middle | {name: axis.low for name, axis in ranges.items()}]


def _program(arm: Arm, setting: Setting) -> tuple[object, str]:
    """Settings that differ only in traced values share a compiled program."""
    return arm.build, repr(describe(arm.split(setting)[1]))


def _expected_runs(entry: Entry) -> dict[str, int]:
    runs = {each.role: each.expected_runs for each in Grid([entry]).arms()}
    if entry.idea.probes:
        runs["idea"] += min(entry.design.looks)
    return runs


def _alike(a: Results, b: Results, tolerance: float) -> bool:
    names = ("validation", "test", "train_curve")
    return all(np.allclose(getattr(a, name), getattr(b, name), tolerance, 0, equal_nan=True) for name in names)
