"""The whole protocol in one call."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jbench.conducting import Filing, conduct
from jbench.errors import JbenchError
from jbench.execution.evaluator import Progress
from jbench.execution.plans import Plan, plan_of
from jbench.execution.resources import Resources
from jbench.plugins.command_lines import several
from jbench.plugins.experiments import Experiment
from jbench.reporting.report import Report
from jbench.spec.arm import Arm
from jbench.spec.idea import AnyTrack, Idea
from jbench.spec.script import ScriptTrack


def benchmark(
    idea: Idea | Arm | str | Path | Sequence[Idea | Arm | str | Path],
    seeds: int | str | None = None,
    seed: int = 0,
    *,
    baseline: Arm | str | None = None,
    lower_is_better: bool | None = None,
    scale: str | None = None,
    track: AnyTrack | str | Sequence[AnyTrack | str] | None = None,
    suite: str | Path | None = None,
    over: Mapping[Any, Sequence[Any]] | None = None,
    speedup: bool = False,
    strong: bool = False,
    strong_idea: bool = False,
    epochs: int | None = None,
    steps: int | None = None,
    protocol: str | None = None,
    margin: float | None = None,
    precision: str | None = None,
    chunk: int | None = None,
    plan: Plan | None = None,
    checkpoint: float = 60.0,
    jobs: int | None = None,
    executor: Any = None,
    time_limit: float | None = None,
    max_runs: int | None = None,
    cache: bool = True,
    out: str | Path | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Tune each idea and its baseline alike, train them on paired seeds, and test the difference.

    Args:
        idea: An `Idea`, a built-in name, a `.py` file or "optax:NAME", or a list of them. A pure arm or a script
            may stand by itself, with its `baseline`.
        seeds: The number of paired seeds, or "auto" to stop when the answer is clear. By default the track's own,
            or else 16 under the protocol "studies" and 8 under the others.
        seed: Each value gives a disjoint set of seeds.
        baseline: The arm to beat, or the name of an idea whose candidate that is, in place of each idea's own.
        lower_is_better: For an arm with no track: False for a return or an accuracy. By default True.
        scale: For an arm with no track: "log" compares geometric means.
        track: One or several tracks, in place of each idea's own.
        suite: A built-in set of tracks, or a folder of track files.
        over: The conditions to repeat the experiment in. It maps "budget" (multiples of the track's),
            "track.OPTION" or an axis that all arms have to a list of values. Names that move together share a
            key, as in `{("track.width", "track.depth"): [(64, 2), (128, 4)]}`.
        speedup: Also find how much training the baseline needs to match the idea.
        strong: Search the baseline's schedule, momentum and weight decay too, and train it past early training.
        strong_idea: As `strong`, and give the idea the same search.
        epochs: The budget in epochs, in place of the track's.
        steps: The budget in steps, in place of the track's.
        protocol: How arms are tuned: "independent", "lean", "studies" or "classic". By default the first for pure
            arms, and else the track's own.
        margin: A gain in percent that the experiment should find or rule out.
        precision: "float32", which is the default, "tensorfloat32", or "bfloat16" for mixed precision.
        chunk: The runs that one device trains at once.
        plan: Overrides for how JAX runs are laid out on the machine.
        checkpoint: The seconds between two saves of a long JAX run.
        jobs: The runs of a script at once.
        executor: Where a script's runs go: a `concurrent.futures` or submitit executor, or a Dask client.
        time_limit: The seconds after which a script's run has failed.
        max_runs: The most runs to train. With `seeds="auto"`, the last look that they allow gives the verdict.
        cache: With False, results and programs are neither reused nor stored.
        out: A folder for `report.json` and `report.html`.
        force: Overwrite a different experiment's report in `out`.
        progress: Called with a stage's name, the runs done and the runs in all.

    Returns:
        The `Report`. Where the baseline is no better than a constant, its verdicts are None.

    Examples:
        >>> import jbench as jb
        >>> jb.benchmark("optax:sgd", seeds=8, track="tabular").practical_verdict
        'harms'
    """
    ideas = several(idea)
    if plain := [each for each in (*ideas, baseline) if callable(each) and not isinstance(each, Arm)]:
        name = getattr(plain[0], "__name__", "train")
        raise JbenchError(f"{name} is a plain function. Declare it with its axes, as in jbench.pure({name}, lr=...).")
    if any(isinstance(each, Arm) for each in ideas):
        task = ScriptTrack("the task", True if lower_is_better is None else lower_is_better, scale=scale or "linear")
        ideas = [_as_idea(each, task, track) if isinstance(each, Arm) else each for each in ideas]
    if (lower_is_better, scale) != (None, None) and (track or not all(isinstance(each, Arm) for each in several(idea))):
        raise JbenchError("lower_is_better and scale belong to the track here. Set them there.")
    resources = Resources(
        cache=cache,
        plan=plan_of(plan, chunk),
        checkpoint=checkpoint,
        jobs=jobs,
        executor=executor,
        time_limit=time_limit,
        max_runs=max_runs,
    )
    experiment = Experiment(
        ideas=ideas,
        tracks=several(track),
        baseline=baseline,
        suite=str(suite) if suite else None,
        over=over or {},
        speedup=speedup,
        strong=strong,
        strong_idea=strong_idea,
        epochs=epochs,
        steps=steps,
        seeds=seeds,
        seed=seed,
        protocol=protocol,
        margin=margin,
        precision=precision,
        resources=resources,
    )
    return conduct(experiment, Filing(Path(out).absolute(), force=force) if out else None, progress)[0]


def _as_idea(arm: Arm, task: ScriptTrack, track: Any) -> Idea:
    if arm.has_recipe and not track:
        raise JbenchError(f"{arm.name} is an arm, and needs a track. Pass jbench.Idea(track, {arm.name}).")
    return Idea(task, arm)
