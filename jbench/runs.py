"""The entry points that train with no protocol. They also take a track by its name."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import jax
from jax import Array

from jbench.errors import JbenchError
from jbench.execution import sweeps
from jbench.execution.compilation import compilation_cache
from jbench.execution.plans import Plan, plan_of
from jbench.plugins import loading
from jbench.spec.arm import Arm
from jbench.spec.track import Track
from jbench.training.loop import Fit
from jbench.training.trainer import Trainer


def trainer(track: Track | str, arm: Arm, setting: Mapping[str, Any], *, precision: str | None = None) -> Trainer:
    """One run as the pure functions `init(key)`, `advance(state, steps)` and `finish(state)`, for a loop of your own.

    Args:
        track: A track, or its name.
        arm: What to train.
        setting: A value for each of the arm's axes. An axis with one value may be left out. Floats may be traced.
        precision: "float32", "tensorfloat32", or "bfloat16" for mixed precision. By default the track's, or float32.

    Returns:
        The `Trainer`. It takes the very steps that `fit`, `sweep` and `benchmark` take.

    Examples:
        >>> import jbench as jb
        >>> run = jb.trainer("tabular", jb.adam, {"lr": 0.03})
        >>> int(run.advance(run.init(0), 10).step)
        10
    """
    return Trainer(_jax_track(track, precision), arm, setting)


def fit(track: Track | str, arm: Arm, hp: Mapping[str, Any], key: Array | int, *, precision: str | None = None) -> Fit:
    """Train one run, as a pure function: `jit`, `vmap` and `grad` go through it.

    Like `jax.jit`, it traces a track and an arm once, and does not see later changes to globals that a model reads.

    Args:
        track: A track, or its name.
        arm: What to train.
        hp: The setting: a value for each of the arm's axes. An axis with one value may be left out.
        key: A JAX key, or a seed. The seed `n` is `jax.random.key(n)`. For its data, see `Trainer.data`.
        precision: As for `trainer`.

    Returns:
        The `Fit`, with the trained weights, the scores and the curves.

    Examples:
        >>> import jbench as jb
        >>> jb.fit("tabular", jb.adam, {"lr": 0.03}, 0).train_curve.shape
        (12,)
    """
    return trainer(track, arm, hp, precision=precision).fit(key)


def sweep(
    track: Track | str,
    arm: Arm,
    settings: Sequence[Mapping[str, Any]],
    seeds: Sequence[int],
    *,
    precision: str | None = None,
    chunk: int | None = None,
    plan: Plan | None = None,
) -> sweeps.Scores:
    """Train every setting on every seed, on the fast path, with no stored results.

    Like `jax.jit`, it traces a track and an arm once, and does not see later changes to globals that they read.

    Args:
        track: A track, or its name.
        arm: What to train.
        settings: Each is a value for each of the arm's axes.
        seeds: Whole numbers. Two arms that get the same seed get the same data, weights and batches.
        precision: As for `trainer`.
        chunk: The runs that one device trains at once.
        plan: Overrides for how the runs are laid out on the machine.

    Returns:
        `Scores`, whose arrays lead with `[settings, seeds]`.

    Examples:
        >>> import jbench as jb
        >>> jb.sweep("tabular", jb.adam, [{"lr": 0.003}, {"lr": 0.03}], range(8)).test.shape
        (2, 8)
    """
    with compilation_cache():
        settings_of_jax = (jax.config.values[name] for name in ("jax_enable_x64", "jax_default_matmul_precision"))
        evaluator = _sweeper(_jax_track(track, precision), plan_of(plan, chunk), *settings_of_jax)
        return sweeps.sweep(evaluator, arm, settings, seeds)


def _jax_track(track: Track | str, precision: str | None) -> Track:
    is_file = not isinstance(track, str) or loading.is_python_file(loading.split_name(track)[0])
    loaded = loading.load_any_track(track) if is_file else _installed_track(track)
    if not isinstance(loaded, Track):
        raise JbenchError(f"{loaded.name} is a script's track, and this trains JAX tracks. Use jbench.benchmark.")
    return loaded if precision is None else _at_precision(loaded, precision)


# One name gives one track, so that its programs are found again. A file may have been edited.
_installed_track = lru_cache(8)(loading.load_any_track)


@lru_cache(maxsize=16)
def _at_precision(track: Track, precision: str) -> Track:
    return replace(track, precision=precision)


@lru_cache(maxsize=8)
def _sweeper(track: Track, plan: Plan, *settings_of_jax: Any) -> sweeps.JaxEvaluator:
    return sweeps.JaxEvaluator(track, plan)
