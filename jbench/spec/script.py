"""Any training code as an arm, and the task that it trains on."""

import inspect
import re
import shlex
import string
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from os import PathLike, fspath
from os.path import normpath
from pathlib import Path
from typing import Any, ClassVar

from jbench.errors import JbenchError, choose, unknown
from jbench.spec.arm import Arm
from jbench.spec.axes import Setting, as_axes
from jbench.spec.track import SCALES, check_precision

# What jbench gives to a script that names it.
GIVEN = ("seed", "budget", "track")
MAX_SEED = 2**31 - 1
_RESEED_OFFSET = 100_000  # Beyond the seeds that an experiment evaluates.
_SHELL_OPERATOR = re.compile(r"\|\|?|&&?|;|<|[12&]?>>?(&[12])?")

Paths = str | PathLike[str] | Sequence[str | PathLike[str]]


@dataclass(frozen=True)
class Command:
    """A program and its arguments, with `{name}` where values go, and its folder, resolved and as it was written.

    The other fields are the arguments of `command` with these names.
    """

    words: tuple[str, ...]
    folder: Path
    declared_folder: str = ""
    _: KW_ONLY
    score: str | None = None
    select_by: str | None = None
    revision: str | None = None
    without: tuple[Path, ...] = ()

    def __post_init__(self) -> None:
        for name in ("score", "select_by", "revision"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, str) and value.strip()):
                raise JbenchError(
                    f"{name} is a name, not {value!r}. To make it an axis, put {{{name}}} in the command."
                )
        if self.select_by and not self.score:
            raise JbenchError("--select-by names the validation score. Name the test score too, with --score.")
        if self.without and not self.revision:
            raise JbenchError("without= lists what the copy of a revision lacks. Add revision=..., or leave it out.")

    @property
    def fields(self) -> list[str]:
        """The names between braces."""
        parts = (part for word in self.words for part in string.Formatter().parse(word))
        return list(dict.fromkeys(name for _, name, _, _ in parts if name is not None))

    def filled(self, values: Mapping[str, Any]) -> list[str]:
        """The arguments with the values put in. A value never becomes two arguments: a tuple is joined by commas."""
        values = {name: ",".join(map(str, v)) if isinstance(v, tuple) else v for name, v in values.items()}
        try:
            return [word.format_map(values) for word in self.words]
        except (ValueError, TypeError) as error:
            raise JbenchError(f"The values cannot be put into {shlex.join(self.words)}: {error}.") from None


@dataclass(frozen=True, eq=False)
class Script(Arm):
    """Training code that jbench does not look into, with its search space. Made by `script` or `command`.

    Attributes:
        build: The function, or the `Command`.
        space: The axes that are tuned, by name.
        label: What reports call it.
        files: The files and folders that it reads, beside its code. When one changes, its runs train again.
        factors: What each axis is multiplied by before the script sees it. Placebos use it: see `disguised`.
        reseed: Other than 0, the script is given other seeds, which unpairs it. Placebos use it too.

    Examples:
        >>> import jbench as jb
        >>> jb.command("python train.py --seed {seed} --epochs-times {budget}").given
        ['seed', 'budget']
    """

    build: Any
    _: KW_ONLY
    label: str = "script"
    files: tuple[Path, ...] = ()
    factors: Mapping[str, float] = field(default_factory=dict)
    reseed: int = 0
    has_recipe: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self._check_seed()
        for name, needed in self._parameters().items():
            if needed and name not in self.space:
                raise JbenchError(
                    f"{self.name} takes {name!r}, which has no axis. Add {name}=[...] or {name}=log_range(...), "
                    "which diff and history take after --set."
                )
        super().__post_init__()

    def __call__(self, *args: Any, **values: Any) -> Any:
        """Call the function itself, so that one script can be written in terms of another."""
        if isinstance(self.build, Command):
            raise JbenchError(f"{self.name} is a command. To run it once, use jbench train.")
        return self.build(*args, **values)

    @property
    def name(self) -> str:
        return self.label

    @property
    def identity(self) -> Hashable:
        return self.build, self.files, tuple(self.factors.items()), self.reseed

    @property
    def given(self) -> list[str]:
        """Which of `seed`, `budget` and `track` the script asks for."""
        return [name for name in GIVEN if name in self._names() and name not in self.space]

    def inheriting(self, baseline: Arm) -> "Script":
        """Itself: a script brings its own optimizer and schedule."""
        return self

    def disguised(self, axis: str, factor: float) -> "Script":
        """A placebo: the same script, with one axis multiplied by a constant before the script sees it."""
        if axis not in self.ranges:
            raise unknown("range", axis, self.ranges)
        return replace(self, factors={**self.factors, axis: self.factors.get(axis, 1.0) * float(factor)})

    def reseeded(self, reseed: int = 1) -> "Script":
        """A placebo: the same script, on other seeds than its opponent's."""
        return replace(self, reseed=reseed)

    def undisguised(self, setting: Mapping[str, Any]) -> Setting:
        """The setting that the script really gets."""
        return dict(setting) | {name: setting[name] * factor for name, factor in self.factors.items()}

    def seed_for(self, seed: int) -> int:
        """The seed that it really gets."""
        return int(seed) + self.reseed * _RESEED_OFFSET

    def arguments(self, setting: Mapping[str, Any], seed: int, budget: float, track: str) -> Setting:
        """The values that the script gets in one run, by name."""
        floats, statics = self.split(setting)
        values = self.undisguised(floats | statics)
        offered = {"seed": self.seed_for(seed), "budget": float(budget), "track": track}
        if not 0 <= self.seed_for(seed) <= MAX_SEED:
            raise JbenchError(
                f"A script's seed lies from 0 to {MAX_SEED:,}, which every library takes, and this one would be "
                f"{offered['seed']:,}. Use a --seed of at most {MAX_SEED // 1_000_000 - 1}."
            )
        return values | {name: offered[name] for name in self.given}

    def _check_seed(self) -> None:
        if "seed" not in self._names():
            where = "{seed} to the command" if isinstance(self.build, Command) else "a parameter named seed"
            raise JbenchError(f"{self.name} takes no seed. Add {where}, and draw all random numbers from it.")

    def _names(self) -> dict[str, bool]:
        """All that the script takes, and whether each needs a value."""
        if isinstance(self.build, Command):
            return dict.fromkeys(self.build.fields, True)
        parameters = inspect.signature(self.build).parameters.values()
        return {p.name: p.default is p.empty for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}

    def _parameters(self) -> dict[str, bool]:
        return {name: needed for name, needed in self._names().items() if name not in GIVEN}

    def _check_axis(self, name: str) -> None:
        if name in GIVEN:
            raise JbenchError(f"jbench gives a script its {name}, so {name} cannot be an axis. Choose another name.")
        if name in self._names():
            return
        if isinstance(self.build, Command):
            raise JbenchError(f"The command of {self.name} has no {{{name}}}, so the axis {name} would do nothing.")
        if not self._takes(name):
            raise unknown("axis", name, {*self._parameters(), *self.space} - {name})


@dataclass(frozen=True, eq=False)
class ScriptTrack:
    """The task that scripts or pure arms train on. jbench knows only its name, and which way its score is better.

    Attributes:
        name: What reports call the task. A script that names `track` is given it.
        lower_is_better: True for a loss or an error, and False for an accuracy or a reward.
        metric: What reports call the score, such as "accuracy".
        notes: Sentences that pass into the report.
        warnings: Sentences that pass into the report, as warnings.
        protocol: How arms are tuned, unless the command says otherwise. Pure arms get "independent".
        seeds: The number of seeds, unless the command says otherwise. None leaves it to the protocol.
        baseline: The script to beat, for an idea that names none.
        scale: "log" compares geometric means, for errors that span decades. Every score must then be above zero.
        precision: That of a pure arm's matmuls: "float32" or "tensorfloat32". `--precision` sets it.

    Examples:
        >>> import jbench as jb
        >>> jb.ScriptTrack("cifar", lower_is_better=False, metric="accuracy").protocol
        'lean'
    """

    name: str
    lower_is_better: bool = True
    _: KW_ONLY
    metric: str = "score"
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    protocol: str = "lean"
    seeds: int | None = None
    baseline: Script | None = None
    scale: str = "linear"
    precision: str | None = None

    def __post_init__(self) -> None:
        choose("scale", self.scale, SCALES)
        check_precision(self.precision)
        if self.precision == "bfloat16":
            raise JbenchError(
                f"--precision bfloat16 is for models that jbench trains, and the arms of {self.name} train their own. "
                "Set the types in their code, as with dtype=jnp.bfloat16. A pure arm takes --precision tensorfloat32."
            )
        if not (isinstance(self.name, str) and self.name and isinstance(self.metric, str)):
            raise JbenchError('The name and the metric of a ScriptTrack are words: ScriptTrack("cifar").')
        if not isinstance(self.lower_is_better, bool):
            raise JbenchError(f"lower_is_better is True or False, not {self.lower_is_better!r}.")
        if not isinstance(self.baseline, Script | None):
            raise JbenchError("The baseline of a ScriptTrack comes from jbench.pure, jbench.script or jbench.command.")

    @property
    def metric_name(self) -> str:
        return self.metric

    def with_budget(self, epochs: int | None, steps: int | None) -> "ScriptTrack":
        """Refused: only the script knows what a step is."""
        raise JbenchError("A script has no --epochs or --steps. Let it take a budget, and use --over budget=2.")


def script(function: Callable[..., Any] | None = None, /, *, name: str = "", files: Paths = (), **space: Any) -> Any:
    """Declare a Python function that trains once as an arm: `@script(lr=log_range(1e-4, 1e-1))`.

    The function takes `seed` and its axes. It may also name `budget`, a multiple of its usual training that is 1.0 by
    default, and `track`, the track's name. It returns a dict with the scores "validation" and "test", or one score,
    as a number or as "score". The dict may also hold the lists "train_curve" and "validation_curve", and "curve_steps"
    with the step at each of their points.

    Args:
        function: The function, where `script` is not used as a decorator.
        name: What reports call it. By default the function's name.
        files: Data and configuration that it reads, relative to the file that declares it. When one of them changes,
            its runs train again. jbench finds the function's own file, and the local modules that it imports.
        **space: The axes: a `log_range` or a list of choices for each.

    Returns:
        A decorator that gives a `Script`, or the `Script` itself if the function was passed.

    Examples:
        >>> import jbench as jb
        >>> @jb.script(lr=jb.log_range(1e-4, 1e-1))
        ... def mine(seed, lr):
        ...     return {"validation": 0.91, "test": 0.90}
        >>> mine.tuned
        ['lr']
    """
    home = _callers_folder()

    def declare(function: Callable[..., Any]) -> Script:
        if not callable(function) or isinstance(function, Arm):
            raise JbenchError("jbench.script takes a plain function. For a command line, use jbench.command.")
        label = name or getattr(function, "__name__", "").strip("<>") or "script"
        return Script(function, as_axes(space), label=label, files=_declared(files, home))

    return declare if function is None else declare(function)


def command(
    template: str | Sequence[str | PathLike[str]],
    /,
    *,
    name: str = "",
    files: Paths = (),
    folder: str | PathLike[str] | None = None,
    score: Any = None,
    select_by: Any = None,
    revision: Any = None,
    without: Any = None,
    **space: Any,
) -> Script:
    """Declare a command line that trains once as an arm.

    Its result is the last JSON object that it prints, with the keys that a `script` returns. The command is split
    into arguments before the values are put in, and no shell sees it. Where it holds `{score}`, `{select_by}`,
    `{revision}` or `{without}`, that keyword is an axis.

    Args:
        template: The command, or a list of its arguments. It holds `{seed}` and `{AXIS}` for each axis, and may hold
            `{budget}` and `{track}`. A brace that is meant as such is doubled, as in `str.format`.
        name: What reports call it. By default its revision, or the stem of the first file that it names.
        files: Data and configuration that it reads, relative to its folder. When one of them changes, its runs train
            again. jbench finds the files that the command names, and the local modules that they import.
        folder: Where it runs, relative to the file that declares it. By default that file's own folder, if the files
            that the command names lie there, and otherwise the current folder.
        score: In place of JSON, take the last value that it prints under this name, as `NAME: 1.23` or `NAME=1.23`.
        select_by: The name of its validation score. Without one, it has one score.
        revision: Run it in a copy of this git revision, or of the "working tree" as it is at the start.
        without: Paths that git ignores and that the copy is to lack, such as a folder for logs.
        **space: The axes: a `log_range` or a list of choices for each.

    Returns:
        A `Script`, which can be an idea's candidate or its baseline.

    Examples:
        >>> import jbench as jb
        >>> jb.command("python train.py --lr {lr} --seed {seed}", lr=jb.log_range(1e-4, 1e-1)).name
        'train'
    """
    words, home = _words(template), _callers_folder()
    where = (home / Path(folder).expanduser()).resolve() if folder else _likely_folder(words, home)
    programs = [word for word in words if re.search(r"\w\.(py|sh|jl|R|r)$", word) and "{" not in word]
    label = name or Path((programs or words)[0]).stem
    options = {"score": score, "select_by": select_by, "revision": revision, "without": without}
    for field_name in Command(words, where).fields:
        if options.get(field_name) is not None:
            space[field_name] = options.pop(field_name)
    options["without"] = tuple(Path(normpath(each)) for each in _declared(options.get("without") or (), where))
    program = Command(words, where, fspath(folder or ""), **options)
    if program.revision and not name:
        label = program.revision
    return Script(program, as_axes(space), label=label, files=_declared(files, where))


def _words(template: str | Sequence[str | PathLike[str]]) -> tuple[str, ...]:
    try:
        if isinstance(template, str):
            words = tuple(shlex.split(template.replace("\\\n", " ")))
        else:
            words = tuple(fspath(word) for word in template)
    except (ValueError, TypeError) as error:
        raise JbenchError(f"The command {template!r} cannot be split into arguments: {error}.") from None
    if not words:
        raise JbenchError('The command is empty. Write one such as "python train.py --lr {lr} --seed {seed}".')
    if re.match(r"\w+=", words[0]):
        raise JbenchError(f"No shell sees the command. To set a variable, start it with: env {words[0]}")
    if isinstance(template, str) and (operators := list(filter(_SHELL_OPERATOR.fullmatch, words))):
        raise JbenchError(
            f"No shell sees the command, so {operators[0]} would be passed on as an argument. "
            "Put the steps into a file and run that. jbench keeps the output in a log."
        )
    try:
        readable = all(name.isidentifier() for name in Command(words, Path()).fields)
    except ValueError:
        readable = False
    if not readable:
        raise JbenchError("Braces in a command hold a name, as in {lr}. Write {{ and }} for braces that hold none.")
    return words


def _likely_folder(words: Sequence[str], home: Path) -> Path:
    """The declaring file's folder or the current one: that which holds more of what the command names."""
    relative = [word for word in words if word and not Path(word).is_absolute()]
    modules = [after.replace(".", "/") + ".py" for word, after in zip(words, words[1:], strict=False) if word == "-m"]

    def found(folder: Path) -> int:
        return sum(is_file(folder / each) for each in (*relative, *modules))

    return home if found(home) >= max(found(Path.cwd()), 1) else Path.cwd()


def is_file(path: Path) -> bool:
    """False also for an argument that is too long to be the name of a file."""
    try:
        return path.is_file()
    except OSError:
        return False


def _callers_folder() -> Path:
    """The folder of the file that called `script` or `command`. In a notebook, the current folder."""
    file = sys._getframe(2).f_globals.get("__file__")
    return Path(file).resolve().parent if file else Path.cwd()


def _declared(files: Paths, folder: Path) -> tuple[Path, ...]:
    listed = [files] if isinstance(files, str | PathLike) else files
    return tuple(folder / Path(each).expanduser() for each in listed)
