"""Where runs go and what they may use, which changes no score, and the evaluator that follows from that."""

from dataclasses import dataclass, field
from functools import singledispatch
from typing import Any

from jbench.errors import JbenchError
from jbench.execution.evaluator import Evaluator, Progress, RunCap
from jbench.execution.plans import Plan
from jbench.execution.store import ResultStore
from jbench.spec.arm import Arm
from jbench.spec.idea import AnyTrack
from jbench.spec.script import Script, ScriptTrack
from jbench.spec.track import Track


@dataclass(frozen=True, kw_only=True)
class Resources:
    """`plan` and `checkpoint` are for JAX tracks. `jobs`, `executor` and `time_limit` are for scripts."""

    cache: bool = True
    plan: Plan = field(default_factory=Plan)
    checkpoint: float = 60.0
    jobs: int | None = None
    executor: Any = None
    time_limit: float | None = None
    max_runs: int | None = None

    def store(self) -> ResultStore | None:
        return ResultStore() if self.cache else None

    def cap(self) -> RunCap | None:
        """A new count of the runs that are left, for all the evaluators of one command."""
        return None if self.max_runs is None else RunCap(self.max_runs)

    def refuse_jobs(self, subject: str) -> None:
        """For evaluators of traced programs. `subject` says what they train."""
        for name in ("jobs", "executor", "time_limit"):
            if getattr(self, name) is not None:
                raise JbenchError(
                    f"--{name.replace('_', '-')} is for scripts, and {subject}, which uses every core "
                    "and device by itself. To change that, see --threads and --distributed."
                )


@singledispatch
def evaluator_for(arm: Arm, track: AnyTrack, resources: Resources, progress: Progress | None = None) -> Evaluator:
    """The evaluator that trains this kind of arm on this track. Close it when the experiment ends.

    A new kind of arm is one file: a subclass of `Arm`, an `Evaluator`, and a function under `@evaluator_for.register`.
    """
    from jbench.execution.sweeps import JaxEvaluator

    if not isinstance(track, Track):
        raise JbenchError(
            f"{track.name} is a ScriptTrack, and {arm.name} is no script. "
            "Make the candidate and the baseline with jbench.pure, jbench.script or jbench.command."
        )
    resources.refuse_jobs(f"{track.name} is a JAX track")
    return JaxEvaluator(track, resources.plan, resources.store(), progress, checkpoint=resources.checkpoint)


@evaluator_for.register(Script)
def _for_scripts(arm: Script, track: AnyTrack, resources: Resources, progress: Progress | None = None) -> Evaluator:
    from jbench.execution.scripts.evaluator import ScriptEvaluator

    if track.precision:
        raise JbenchError(f"--precision is for JAX tracks, and {arm.name} is a script. Set it in the script's code.")
    if resources.plan != Plan():
        raise JbenchError("--plan, --chunk and --threads are for JAX tracks. For a script, use --jobs.")
    where = {"jobs": resources.jobs, "executor": resources.executor, "time_limit": resources.time_limit}
    return ScriptEvaluator(script_track(track, arm), resources.store(), progress, **where)


def script_track(track: AnyTrack, arm: Arm) -> ScriptTrack:
    """The track of an arm that brings its own training."""
    if not isinstance(track, ScriptTrack):
        raise JbenchError(
            f"{arm.name} brings its own training, so its track is a jbench.ScriptTrack, not {track.name}."
        )
    return track
