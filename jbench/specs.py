"""What a user declares: tracks, recipes, arms and ideas."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import pairwise
from numbers import Integral
from typing import Any, NamedTuple

import jax

from jbench.axes import Axis, Choices, Range, Setting, as_choices, is_number, plain
from jbench.errors import JbenchError, unknown
from jbench.predictions import Probe

MAX_COMBINATIONS = 256
MAX_RANGES = 6
MAX_EPOCHS = 100_000
GIVEN = ("steps", "key")

Pair = tuple[Any, Any]
Score = Callable[[Any, Any], Any]


class Splits(NamedTuple):
    """Three `(x, y)` pairs. `x` and `y` are arrays, or pytrees of arrays, with one row an example."""

    train: Pair
    validation: Pair
    test: Pair

    @classmethod
    def cut(cls, x: Any, y: Any, n_train: int, n_validation: int) -> "Splits":
        """The first rows train, the next validate, and the rest test."""
        edges = (0, n_train, n_train + n_validation, None)
        return cls(*(rows((x, y), slice(start, stop)) for start, stop in pairwise(edges)))


def count(examples: Any) -> int:
    """The number of rows in a pytree of arrays."""
    return jax.tree.leaves(examples)[0].shape[0]


def rows(examples: Any, index: Any) -> Any:
    """The indexed rows of every array in a pytree."""
    return jax.tree.map(lambda array: array[index], examples)


@dataclass(frozen=True, eq=False)
class Track:
    """A task: its data, its model, its loss and its training budget.

    `data(key)` is pure. `loss` and `metric` take `(prediction, target)` and return one value an example.
    `fixed_rows` says that all seeds split the same rows, which narrows what a verdict speaks for.
    `predict(net, x)` replaces `net(x)` where a model is scored, such as by a closed-loop rollout.
    `notes` and `warnings` pass into the report. `drop_last` skips each epoch's ragged last batch.
    """

    name: str
    data: Callable[[Any], Splits]
    model: Any
    loss: Score
    epochs: int
    batch_size: int
    metric: Score | None = None
    lower_is_better: bool = True
    _: KW_ONLY
    model_name: str = ""
    predict: Callable[[Any, Any], Any] | None = None
    fixed_rows: bool = False
    drop_last: bool = False
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name, most in (("epochs", MAX_EPOCHS), ("batch_size", 2**31)):
            value = getattr(self, name)
            if not (is_number(value) and isinstance(value, Integral) and 1 <= int(value) <= most):
                raise JbenchError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}.")
        if not callable(self.data):
            raise JbenchError("A track's data is a function: data(key) -> Splits(train, validation, test).")
        if self.metric is None and not self.lower_is_better:
            raise JbenchError("Without a metric the score is the loss, where lower is better. Give a metric.")

    @property
    def metric_name(self) -> str:
        name = getattr(self.metric or self.loss, "__name__", "")
        return name.strip("_").replace("_", " ") if name.isidentifier() else "score"


@dataclass(frozen=True, eq=False)
class Recipe:
    """A flax module, an optax transform and an optional loss term `penalty(net, x, y)`.

    `eval_params(opt_state, params)` gives the weights to score, where they are not the ones being trained.
    `reseed` other than 0 keeps a seed's data and draws all else anew, which unpairs the arm: placebos use it.
    """

    model: Any
    optimizer: Any
    penalty: Callable[..., Any] | None = None
    _: KW_ONLY
    eval_params: Callable[[Any, Any], Any] | None = None
    reseed: int = 0


@dataclass(frozen=True, eq=False)
class Arm:
    """A builder of recipes with its search space. Made by `@arm`."""

    build: Callable[..., Recipe]
    space: Mapping[str, Axis]

    def __post_init__(self) -> None:
        for name in self.space:
            self._check_axis(name)
        missing = [name for name, needed in self._parameters().items() if needed and name not in {*self.space, *GIVEN}]
        if missing:
            raise JbenchError(f"{self.name} takes {missing[0]!r}, which has no axis. Add {missing[0]}=[...] to @arm.")
        combinations = math.prod(len(axis.values) for axis in self.choices.values())
        if combinations > MAX_COMBINATIONS or len(self.ranges) > MAX_RANGES:
            raise JbenchError(
                f"{self.name} has {combinations:,} combinations of choices and {len(self.ranges)} ranges. "
                f"The limits are {MAX_COMBINATIONS} and {MAX_RANGES}. Fix some axes, or use a log_range."
            )

    def __call__(self, model: Any, *args: Any, **setting: Any) -> Recipe:
        return self.build(model, *args, **setting)

    @property
    def name(self) -> str:
        return getattr(self.build, "__name__", "arm")

    @property
    def ranges(self) -> dict[str, Range]:
        return {name: axis for name, axis in self.space.items() if isinstance(axis, Range)}

    @property
    def choices(self) -> dict[str, Choices]:
        return {name: axis for name, axis in self.space.items() if isinstance(axis, Choices)}

    @property
    def tuned(self) -> list[str]:
        """The axes with more than one value."""
        return [name for name, axis in self.space.items() if isinstance(axis, Range) or len(axis.values) > 1]

    @property
    def given(self) -> list[str]:
        """Which of `steps` and `key` the builder asks the engine for."""
        return [name for name in GIVEN if name in self._parameters() and name not in self.space]

    def middle(self) -> Setting:
        """The middle of each range, and the middle of each list."""
        return {
            name: math.sqrt(axis.low * axis.high) if isinstance(axis, Range) else axis.values[len(axis.values) // 2]
            for name, axis in self.space.items()
        }

    def over(self, **space: Any) -> "Arm":
        """The same builder with these axes replaced. A replaced axis stays traced or static, as it was."""
        axes = dict(self.space)
        for name, values in space.items():
            if isinstance(values, Range | Choices):
                axes[name] = values
            elif name in axes:
                axes[name] = self._like(name, as_choices(values).values)
            else:
                axes[name] = as_choices(values)
        return replace(self, space=axes)

    def split(self, setting: Mapping[str, Any]) -> tuple[Setting, Setting]:
        """A setting's traced floats and its static values. An axis with one value may be left out."""
        whole = {name: axis.values[0] for name, axis in self.choices.items() if len(axis.values) == 1} | dict(setting)
        for name in setting.keys() - self.space.keys():
            self._check_axis(name)
        if missing := [name for name in self.space if name not in whole]:
            raise JbenchError(f"The setting has no value for {', '.join(missing)}. Give one for each axis.")
        floats, statics = {}, {}
        for name, value in sorted(whole.items()):
            if self._traced(name, value):
                floats[name] = value if hasattr(value, "aval") else self._like(name, (plain(value),)).values[0]
            else:
                statics[name] = plain(value)
        return floats, statics

    def _traced(self, name: str, value: Any) -> bool:
        axis = self.space.get(name)
        if axis is None:
            return isinstance(value, float) or hasattr(value, "aval")
        return isinstance(axis, Range) or axis.traced

    def _like(self, name: str, values: tuple[Any, ...]) -> Choices:
        if not self._traced(name, values[0]):
            return Choices(values, traced=False)
        if not all(map(is_number, values)):
            raise JbenchError(f"The axis {name!r} takes numbers, not {', '.join(map(repr, values))}.")
        return Choices(tuple(map(float, values)), traced=True)

    def _parameters(self) -> dict[str, bool]:
        """The builder's names after the model, and whether each needs a value."""
        after_model = list(inspect.signature(self.build).parameters.values())[1:]
        named = [p for p in after_model if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        return {p.name: p.default is p.empty for p in named}

    def _check_axis(self, name: str) -> None:
        takes_any = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(self.build).parameters.values())
        if name not in self._parameters() and not (takes_any and name in self.space):
            raise unknown("axis", name, {*self._parameters(), *(self.space if takes_any else ())} - {*GIVEN})


def arm(**space: Any) -> Callable[[Callable[..., Recipe]], Arm]:
    """Declare `builder(model, **setting) -> Recipe` with its axes: lists of choices, or `log_range`s."""
    axes = {name: axis if isinstance(axis, Range | Choices) else as_choices(axis) for name, axis in space.items()}
    return lambda build: Arm(build, axes)


class Classic(NamedTuple):
    """The arms of an idea's original report, with its exact grids. Used by the `classic` protocol alone."""

    candidate: Arm | None = None
    baseline: Arm | None = None


@dataclass(frozen=True, eq=False)
class Idea:
    """A candidate, the track to try it on, and what it predicts. `off` is the setting that switches it off."""

    track: str | Track
    candidate: Arm
    baseline: Arm | None = None
    probes: Sequence[Probe] = ()
    off: Mapping[str, Any] | None = None
    _: KW_ONLY
    name: str = ""
    description: str = ""
    classic: Classic = field(default_factory=Classic)

    def __post_init__(self) -> None:
        if not isinstance(self.track, str | Track):
            raise JbenchError("An idea's track is a name or a jbench.Track.")
        if not isinstance(self.candidate, Arm) or not isinstance(self.baseline, Arm | None):
            raise JbenchError("An idea's candidate and baseline are arms. Put @jbench.arm(...) above each builder.")
        if not isinstance(self.probes, Sequence) or not all(isinstance(each, Probe) for each in self.probes):
            raise JbenchError("An idea's probes are a list of functions, each with @jbench.probe(...) above it.")
        if self.off is not None:
            self.switched_off()

    def switched_off(self) -> Arm | None:
        """The candidate with the idea off, where the idea says how."""
        return self.candidate.over(**{name: [value] for name, value in self.off.items()}) if self.off else None
