"""One side of a comparison: a builder of recipes, with its search space."""

import inspect
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import product
from typing import Any, ClassVar

from jbench.errors import JbenchError, unknown
from jbench.spec.axes import RATE_NAMES, Axis, Choices, Range, Setting, as_axes, as_choices, is_number, plain

MAX_COMBINATIONS = 256
MAX_RANGES = 6
GIVEN = ("steps", "key")
INHERITED = ("optimizer", "schedule")

Augment = Callable[..., tuple[Any, Any]]
Schedule = Callable[[Any], Any]


@dataclass(frozen=True, eq=False)
class Recipe:
    """What one run trains, and how. An arm's builder returns it.

    A `loss`, a `penalty` or an `augment` that has a further parameter named `step` is given the steps taken so far.

    Attributes:
        model: A flax module, or a `Model`.
        optimizer: An optax transform.
        penalty: `penalty(net, x, y)`, a term that is added to the loss.
        eval_params: `eval_params(opt_state, params)` gives the weights to score, where they are not the trained ones.
        reseed: Other than 0, it keeps a seed's data and draws all else anew, which unpairs the arm. Placebos use it.
        augment: `augment(key, x, y) -> (x, y)` changes each training batch, after the track's own `augment`.
        schedule: The shape of the optimizer's rate, from the step to a factor of at most 1. It changes nothing in this
            recipe's run: a baseline states it so that ideas can inherit it.
        loss: `loss(prediction, target)` gives one number an example, and is trained on in place of the track's loss.
            The score stays the track's.

    Examples:
        >>> import jbench as jb, optax
        >>> def small_weights(net, x, y):
        ...     return 1e-4 * jb.probes.norm(net.params) ** 2
        >>> recipe = jb.Recipe(jb.models.MLP(), optax.adam(1e-3), penalty=small_weights)
    """

    model: Any
    optimizer: Any
    penalty: Callable[..., Any] | None = None
    _: KW_ONLY
    eval_params: Callable[[Any, Any], Any] | None = None
    reseed: int = 0
    augment: Augment | None = None
    schedule: Schedule | None = None
    loss: Callable[..., Any] | None = None


@dataclass(frozen=True, eq=False)
class Arm:
    """A builder of recipes with its search space. Made by `@arm`.

    Attributes:
        build: `build(model, **setting) -> Recipe`.
        space: The axes, by name.
        baseline: The arm that it is up against and inherits from. None stands for the track's baseline, or else Adam.

    Examples:
        >>> import jbench as jb
        >>> jb.adamw.over(b1=[0.8, 0.9]).tuned
        ['lr', 'b1']
    """

    build: Callable[..., Recipe]
    space: Mapping[str, Axis]
    _: KW_ONLY
    baseline: "Arm | None" = None
    # Whether `build` gives a `Recipe`. An arm that brings its own training has `disguised` and `reseeded` instead.
    has_recipe: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.build.__doc__:  # For help().
            object.__setattr__(self, "__doc__", self.build.__doc__)
        for name in self.space:
            self._check_axis(name)
        provided = {*self.space, *GIVEN, *INHERITED}
        missing = [name for name, needed in self._parameters().items() if needed and name not in provided]
        if missing:
            raise JbenchError(f"{self.name} takes {missing[0]!r}, which has no axis. Add {missing[0]}=[...] to @arm.")
        combinations = math.prod(len(axis.values) for axis in self.choices.values())
        if combinations > MAX_COMBINATIONS or len(self.ranges) > MAX_RANGES:
            raise JbenchError(
                f"{self.name} has {combinations:,} combinations of choices and {len(self.ranges)} ranges. "
                f"The limits are {MAX_COMBINATIONS} and {MAX_RANGES}. Fix some axes, or use a log_range."
            )

    def __call__(self, model: Any, *args: Any, **setting: Any) -> Recipe:
        """Call the builder. An `optimizer` or `schedule` that it inherits and is not given here is plain Adam's."""
        missing = [name for name in self.inherits if name not in setting]
        if not missing:
            return self.build(model, *args, **setting)
        from optax import adam

        # By position a setting starts with the rate, whether or not the builder names it.
        names = [name for name in self._parameters() if name not in missing]
        rate = next((name for name in RATE_NAMES if name in {*self.space, *setting}), "lr")
        setting |= zip(names if rate in names else [rate, *names], args, strict=False)
        if "optimizer" in missing and rate not in setting:
            raise JbenchError(f"{self.name} takes the baseline's optimizer. Call it with optimizer= or {rate}=.")
        value = setting.get(rate, 0.0) if self._takes(rate) else setting.pop(rate, 0.0)
        return self.build(model, **setting, **_handed_down(Recipe(model, adam(value)), missing))

    @property
    def name(self) -> str:
        return getattr(self.build, "__name__", "arm")

    @property
    def identity(self) -> Hashable:
        """The same for arms that train alike at the same setting, against the same baseline."""
        return self.build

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

    @property
    def inherits(self) -> list[str]:
        """Which of `optimizer` and `schedule` the builder takes from the baseline."""
        return [name for name in INHERITED if self._parameters().get(name) and name not in self.space]

    def inheriting(self, baseline: "Arm") -> "Arm":
        """This arm, up against `baseline`, whose optimizer or schedule it is given if its builder names them."""
        return self if baseline is self or baseline is self.baseline else replace(self, baseline=baseline)

    def ancestors(self, defaults: Sequence["Arm"]) -> list["Arm"]:
        """The arm that this one inherits from, then the one that that inherits from, and so on.

        An arm with no `baseline` inherits from the first of `defaults` that is not in the line already.
        """
        line = [self]
        while line[-1].inherits:
            builders = [each.build for each in line]
            line.append(line[-1].baseline or next(each for each in defaults if each.build not in builders))
        return line[1:]

    def recipe(
        self,
        model: Any,
        setting: Mapping[str, Any],
        given: Mapping[str, Any],
        ancestors: Sequence["Arm"] = (),
        as_traced: Callable[[Any], Any] = float,
    ) -> Recipe:
        """Call the builder with all that it names.

        Args:
            model: The track's model.
            setting: A value for each axis.
            given: The values of `steps` and `key`.
            ancestors: What `ancestors` returns.
            as_traced: Applied to the value of each traced axis, so that an inherited one rounds like the baseline's.
        """
        floats, statics = self.split({name: value for name, value in setting.items() if name in self.space})
        values = dict(setting) | {name: as_traced(value) for name, value in floats.items()} | statics
        inherited = None
        if self.inherits:
            self._check_passed_on(values, ancestors)
            parent = ancestors[0]
            inherited = parent.recipe(model, parent._setting_from(values, ancestors), given, ancestors[1:], as_traced)
            values = {name: value for name, value in values.items() if self._takes(name)}
            values |= _handed_down(inherited, self.inherits)
        recipe = self.build(model, **{name: given[name] for name in self.given}, **values)
        if not isinstance(recipe, Recipe):
            raise JbenchError(f"{self.name} must return jbench.Recipe(model, optimizer), not {type(recipe).__name__}.")
        if inherited and recipe.optimizer is inherited.optimizer:
            recipe = replace(recipe, eval_params=recipe.eval_params or inherited.eval_params)
        return replace(recipe, schedule=recipe.schedule or inherited.schedule) if inherited else recipe

    def middle(self) -> Setting:
        """The middle of each range, and the middle of each list."""
        return {
            name: math.sqrt(axis.low * axis.high) if isinstance(axis, Range) else axis.values[len(axis.values) // 2]
            for name, axis in self.space.items()
        }

    def combinations(self) -> list[Setting]:
        """Each combination of the choices, with the ranges at their middles."""
        lists = {name: axis.values for name, axis in self.choices.items()}
        return [self.middle() | dict(zip(lists, values, strict=True)) for values in product(*lists.values())]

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
        if self.inherits and name in self.space:
            return  # It may be the baseline's, which `recipe` checks.
        if not self._takes(name):
            known = {*self._parameters(), *(each for each in self.space if self.inherits or self._takes(each))}
            raise unknown("axis", name, known - {*GIVEN, *self.inherits})

    def _takes(self, name: str) -> bool:
        takes_any = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(self.build).parameters.values())
        return name in self._parameters() or (takes_any and name in self.space)

    def _check_passed_on(self, setting: Mapping[str, Any], ancestors: Sequence["Arm"]) -> None:
        """Refuse an axis that neither the builder nor the baseline would read."""
        theirs = {name for each in ancestors for name in each.space}
        for name in setting:
            is_their_rate = name in RATE_NAMES and theirs.intersection(RATE_NAMES)
            if not (self._takes(name) or name in theirs or is_their_rate):
                known = {*self._parameters(), *theirs} - {*GIVEN, *self.inherits}
                raise unknown(f"axis of {self.name} or of its baseline {ancestors[0].name}:", name, known)

    def _setting_from(self, heir: Mapping[str, Any], line: Sequence["Arm"]) -> Setting:
        """The heir's value for each axis of this `line` of arms that it has too, and else this arm's middle."""
        theirs = {name for each in line for name in each.space}
        rates = [heir[name] for name in RATE_NAMES if name in heir]
        own_rate = {name: rates[0] for name in RATE_NAMES if rates and name in theirs}
        return self.middle() | own_rate | {name: value for name, value in heir.items() if name in theirs}


def _handed_down(baseline: Recipe, names: Sequence[str]) -> dict[str, Any]:
    """What an arm inherits from a baseline's recipe, by the names that it takes."""
    offered = {"optimizer": baseline.optimizer, "schedule": baseline.schedule or (lambda step: 1.0)}
    return {name: offered[name] for name in names}


def arm(**space: Any) -> Callable[[Callable[..., Recipe]], Arm]:
    """Declare `builder(model, **setting) -> Recipe`, with the axes that are tuned.

    Beside its axes a builder may name `steps` (the length of the run), `key` (a random key of the seed's),
    `optimizer` (the baseline's, at this setting's `lr`) and `schedule` (the baseline's shape of the rate). An axis that
    only the baseline reads, such as `lr`, need not be named. The baseline's other axes stay at their middle.

    Args:
        **space: For each axis, a list of choices or a `log_range`.

    Returns:
        A decorator that makes an `Arm` of the builder.

    Examples:
        >>> import jbench as jb, optax
        >>> @jb.arm(lr=jb.log_range(1e-4, 1e-1), limit=[0.1, 1.0])
        ... def clipped(model, optimizer, limit):
        ...     return jb.Recipe(model, optax.chain(optax.clip(limit), optimizer))
        >>> clipped.tuned, clipped.inherits
        (['lr', 'limit'], ['optimizer'])
    """
    axes = as_axes(space)
    return lambda build: Arm(build, axes)
