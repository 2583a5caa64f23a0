"""What is on trial: a candidate, its track, and what it predicts."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from jbench.errors import JbenchError
from jbench.spec.arm import Arm
from jbench.spec.predictions import Probe
from jbench.spec.script import ScriptTrack
from jbench.spec.track import Track

AnyTrack = Track | ScriptTrack


class Classic(NamedTuple):
    """The arms of an idea's original report, with its exact grids. Used by the `classic` protocol alone.

    Attributes:
        candidate: Takes the place of the idea's candidate.
        baseline: Takes the place of its baseline.

    Examples:
        >>> import jbench as jb
        >>> idea = jb.Idea("tabular", jb.adamw, classic=jb.Classic(baseline=jb.adam.over(lr=[1e-3, 1e-2])))
    """

    candidate: Arm | None = None
    baseline: Arm | None = None


@dataclass(frozen=True, eq=False)
class Idea:
    """A candidate, the track to try it on, and what it predicts.

    Attributes:
        track: A track, or its name. `--track` replaces it.
        candidate: The arm that holds the idea.
        baseline: The arm to beat. By default the track's own, or else Adam at a constant rate.
        probes: Measurements of the mechanism, made on each seed's chosen model.
        off: The axis values that switch the idea off, for an ablation.
        parts: An ablation of several parts: each is an axis, with its value when off. The candidate is tuned again
            without each one, and `report.parts` says what each adds.
        name: What reports call it. By default its file's stem, or its candidate's name.
        description: A line for reports. By default the first of its file's docstring.
        classic: The arms and grids to use under the `classic` protocol.
        inherits_from_track: Give the candidate the optimizer and schedule of the track's baseline, even where it
            meets another baseline.

    Examples:
        >>> import jbench as jb
        >>> idea = jb.Idea("tabular", jb.adamw, off={"weight_decay": 0.0})
        >>> idea.switched_off().middle()["weight_decay"]
        0.0
    """

    track: str | AnyTrack
    candidate: Arm
    baseline: Arm | None = None
    probes: Sequence[Probe] = ()
    off: Mapping[str, Any] | None = None
    _: KW_ONLY
    parts: Mapping[str, Any] | None = None
    name: str = ""
    description: str = ""
    classic: Classic = field(default_factory=Classic)
    inherits_from_track: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.track, str | AnyTrack):
            raise JbenchError("An idea's track is a name, a jbench.Track or a jbench.ScriptTrack.")
        if not isinstance(self.candidate, Arm) or not isinstance(self.baseline, Arm | None):
            raise JbenchError("An idea's candidate and baseline are arms. Put @jbench.arm(...) above each function.")
        if not isinstance(self.probes, Sequence) or not all(isinstance(each, Probe) for each in self.probes):
            raise JbenchError("An idea's probes are a list of functions, each with @jbench.probe(...) above it.")
        if not isinstance(self.off, Mapping | None):
            raise JbenchError(
                f"off gives each axis its value when off, as in off={{'strength': 0.0}}, not {self.off!r}."
            )
        if not isinstance(self.parts, Mapping | None) or not all(isinstance(name, str) for name in self.parts or ()):
            raise JbenchError(
                f"parts gives each axis its value when off, as in parts={{'momentum': 0.0}}, not {self.parts!r}."
            )
        self.switched_off()
        self.without_each_part()

    def without_each_part(self) -> dict[str, Arm]:
        """By each part's name, the candidate with only that part off."""
        return {name: self.candidate.over(**{name: [value]}) for name, value in (self.parts or {}).items()}

    def switched_off(self) -> Arm | None:
        """The candidate with the idea off, where the idea says how."""
        return self.candidate.over(**{name: [value] for name, value in self.off.items()}) if self.off else None
