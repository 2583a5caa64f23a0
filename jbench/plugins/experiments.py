"""An experiment as it is asked for. `benchmark` and the command line both build one, and all else reads it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from jbench.errors import JbenchError, choose
from jbench.execution.resources import Resources
from jbench.experiment.design import PROTOCOLS, Design
from jbench.plugins import loading
from jbench.spec.arm import Arm
from jbench.spec.idea import AnyTrack, Classic, Idea
from jbench.spec.track import check_precision
from jbench.training.optimizers import adam


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """The fields are the arguments of `benchmark`, and the flags of `jbench run`.

    Attributes:
        reading: What goes to `data_track` beside the file `data`.
        baseline: An arm, or the name of an idea whose candidate is that arm.
        set: Axes by "NAME" or "baseline.NAME", and the track's options by "track.NAME".
        over: The values of each condition.
        require: With "no-harm", the `margin` is a loss.
    """

    ideas: Sequence[Idea | str | Path] = ()
    tracks: Sequence[AnyTrack | str | Path] = ()
    data: str | None = None
    reading: Mapping[str, Any] = field(default_factory=dict)
    baseline: Arm | str | None = None
    set: Mapping[str, Any] = field(default_factory=dict)
    epochs: int | None = None
    seeds: int | str | None = None
    seed: int = 0
    protocol: str | None = None
    margin: float | None = None
    steps: int | None = None
    suite: str | None = None
    over: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    speedup: bool = False
    strong: bool = False
    strong_idea: bool = False
    require: str | None = None
    precision: str | None = None
    resources: Resources = field(default_factory=Resources)

    def __post_init__(self) -> None:
        self.design()  # A bad number of seeds is refused before anything loads.
        check_precision(self.precision)

    @property
    def is_strong(self) -> bool:
        return self.strong or self.strong_idea

    @property
    def has_own_budget(self) -> bool:
        return self.epochs is not None or self.steps is not None

    def named_tracks(self) -> list[AnyTrack | str]:
        """The tracks that were named, those of the suite first. With none, each idea has its own."""
        given = [str(each) if isinstance(each, Path) else each for each in self.tracks if each]
        return list(dict.fromkeys([*(loading.suite(self.suite) if self.suite else []), *given]))

    def design(self, protocol: str = "studies", seeds: int | None = None) -> Design:
        """What was asked for, and else this protocol and number of seeds, which the task prefers."""
        protocol = self.protocol or ("lean" if self.is_strong else protocol)
        usual = seeds or choose("protocol", protocol, PROTOCOLS).seeds
        design = Design(usual if self.seeds is None else self.seeds, self.seed, protocol, self.margin)
        return replace(design, margin=None, feared_loss=self.margin) if self.require == "no-harm" else design

    def apply(self, idea: Idea, track: AnyTrack, against: Arm | None) -> Idea:
        """The idea on this track, with its arms as `set` has them. `against` is the `baseline`, loaded."""
        classic = idea.classic if self.design().tuner.is_biased else Classic()
        candidate, baseline = classic.candidate or idea.candidate, against or classic.baseline or idea.baseline
        if axes := self._set_for("baseline"):
            baseline = (baseline or default_baseline(track, candidate)).over(**axes)
        if axes := self._set_for(""):
            candidate = candidate.over(**axes)
        return replace(idea, track=track, candidate=candidate, baseline=baseline, classic=Classic())

    def build_track(self, name: str | AnyTrack, options: Mapping[str, Any]) -> AnyTrack:
        """A track with these options, those of `set`, the budget and the precision. `data` takes its place."""
        options = self._set_for("track") | dict(options)
        if self.data is None and self.reading:
            also = ", or use --set track.metric=NAME" if "metric" in self.reading else ""
            flag = next(iter(self.reading)).replace("_", "-")
            raise JbenchError(f"--{flag} describes a data file. Add --data FILE{also}.")
        if self.data and (self.tracks or self.suite):
            raise JbenchError("--data and --track each name the track. Give one of them.")
        track = self._data_track(self.data, options) if self.data else loading.load_any_track(name, **options)
        track = replace(track, precision=self.precision) if self.precision else track
        return track.with_budget(self.epochs, self.steps) if self.has_own_budget else track

    def _data_track(self, path: str, options: dict[str, Any]) -> AnyTrack:
        from jbench.data.datasets import data_track

        try:
            return loading.with_options_named(data_track(path, **{**self.reading, **options}), options)
        except TypeError as error:
            if not (refused := [name for name in options if f"keyword argument {name!r}" in str(error)]):
                raise
            raise JbenchError(f"A track from this file has no option {refused[0]!r}. It has width.") from error

    def _set_for(self, owner: str) -> dict[str, Any]:
        return {key.rpartition(".")[2]: value for key, value in self.set.items() if key.rpartition(".")[0] == owner}


def default_baseline(track: AnyTrack, candidate: Arm, own: Arm | None = None) -> Arm:
    """What an idea meets on this track, unless it brings its `own` baseline. Only a recipe can meet plain Adam."""
    default = track.baseline or (adam if candidate.has_recipe else own)
    if default is None:
        raise JbenchError(
            f"{candidate.name} brings its own training, and needs such an arm as its baseline. "
            "Add baseline=... to the Idea, or pass --baseline."
        )
    return default
