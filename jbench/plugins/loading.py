"""Ideas and tracks by name: from a file, from the built-in folders, or from an installed package."""

import ast
import importlib
import inspect
import math
import pkgutil
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, overload

from jbench.errors import JbenchError, choose, unknown
from jbench.plugins import optax_arms, user_files
from jbench.spec.idea import AnyTrack, Idea
from jbench.spec.script import ScriptTrack
from jbench.spec.track import Track

MAX_SCREENED = 500
_HERE = Path(__file__).resolve().parent.parent


class NoIdea(JbenchError):
    """A file that runs and defines no idea, such as a helper module."""


def load_idea(name: str | Path) -> Idea:
    """Load an idea by its name, or from a file.

    Args:
        name: A built-in or installed name, or a `.py` file that defines `idea`. Either may be followed by `:variant`.
            `optax:NAME` is one of optax's optimizers.

    Returns:
        The idea, with a name and a description.

    Examples:
        >>> import jbench as jb
        >>> jb.load_idea("optax:lion").candidate.tuned
        ['lr']
    """
    name = str(name)
    if name.startswith("optax:"):
        arm = optax_arms.arm(name.removeprefix("optax:"))
        return Idea(default_track(), arm, name=arm.name)
    source, variant = split_name(name)
    found = _find("ideas", source)
    idea = choose("variant", variant, getattr(found, "variants", {})) if variant else getattr(found, "idea", found)
    if not isinstance(idea, Idea):
        raise NoIdea(f"{source} defines no idea. Add: idea = jbench.Idea(track=..., candidate=...)")
    idea = user_files.kept_in_its_folder(found, idea)
    track = idea.track
    if isinstance(track, str) and is_python_file(source) and is_python_file(split_name(track)[0]):
        track = str(Path(source).resolve().parent / track)
    return replace(idea, track=track, name=idea.name or label(name), description=idea.description or summary(found))


@overload
def load_track(name: str | Path | Track, **options: Any) -> Track: ...


@overload
def load_track(name: ScriptTrack, **options: Any) -> ScriptTrack: ...


def load_track(name: str | Path | AnyTrack, **options: Any) -> AnyTrack:
    """Load a track by its name, or from a file.

    Args:
        name: A built-in or installed name, or a `.py` file that defines `track` or `make`. Options may follow a colon,
            as in `"tabular:noise=0.5"`. A track that is already built is returned as it is.
        **options: Arguments for the track's `make` function.

    Returns:
        The track. Its name lists the options that were set.

    Examples:
        >>> import jbench as jb
        >>> jb.load_track("tabular", noise=0.5).name
        'tabular:noise=0.5'
    """
    return load_any_track(name, **options)


def load_any_track(name: str | Path | AnyTrack, **options: Any) -> AnyTrack:
    """`load_track`, typed for callers that handle both kinds of track."""
    if isinstance(name, AnyTrack):
        if options:
            raise JbenchError(
                f"The track {name.name} is already built and has no options, so {', '.join(options)} cannot be set. "
                "Only a built-in track, or a track file with a `make` function, has options."
            )
        return name
    source, written = split_name(str(name))
    options = {key: literal(value) for key, value in map(assignment, filter(None, written.split(",")))} | options
    track = _track_in(_find("tracks", source), options)
    if track is None:
        raise JbenchError(f"{source} defines no track. Add: track = jbench.Track(...)")
    return with_options_named(track, options)


def with_options_named(track: AnyTrack, options: dict[str, Any]) -> AnyTrack:
    written = ",".join(f"{key}={value}" for key, value in options.items())
    return replace(track, name=f"{track.name}:{written}") if options else track


def suite(name: str | Path) -> list[str]:
    """The tracks of a built-in suite, or the track files in a folder, as names that `load_track` takes."""
    suites = getattr(_package("tracks"), "SUITES", {})
    if name in suites:
        return list(suites[name])
    folder = Path(name).expanduser()
    if not folder.is_dir():
        listed = ", ".join(suites) or "none"
        raise JbenchError(f"{str(name)!r} is neither a suite nor a folder of track files. The suites: {listed}.")
    tracks = [file for file in _python_files(folder) if _track_in(_find("tracks", file), {}) is not None]
    if not tracks:
        raise JbenchError(f"No file in {name} defines a track. Add to each: track = jbench.Track(...)")
    return tracks


def default_track() -> str:
    return _package("tracks").DEFAULT


def gather(ideas: Sequence[str]) -> tuple[dict[str, str], set[str]]:
    """Each idea once, by a label of its own, with folders opened; and which of the files came from a folder."""
    sources, found = dict[tuple[Path, str], str](), set()
    for name in ideas:
        folder = Path(name).is_dir() and name not in names("ideas")
        inside = _python_files(Path(name)) if folder else [name]
        if folder:
            found.update(inside)
        for each in inside:
            source, variant = split_name(each)
            if is_python_file(source) and not Path(source).is_file():
                raise _no_file(source)
            if not is_python_file(source) and source != "optax" and source not in names("ideas"):
                raise unknown("idea", source, names("ideas"))
            sources.setdefault((Path(source).resolve(), variant), each)
    if not 1 <= len(sources) <= MAX_SCREENED:
        raise JbenchError(f"There are {len(sources)} idea files here. A screen takes from 1 to {MAX_SCREENED}.")
    labels = Counter(map(label, sources.values()))
    return {label(each) if labels[label(each)] == 1 else each: each for each in sources.values()}, found


def names(kind: str) -> list[str]:
    """The built-in and installed "ideas" or "tracks"."""
    return list(dict.fromkeys([*built_in(kind), *sorted(entry_points(group=f"jbench.{kind}").names)]))


def built_in(kind: str) -> list[str]:
    """The names of the built-in "ideas" or "tracks". A module whose name starts with `_` is a helper of theirs."""
    modules = pkgutil.iter_modules(_package(kind).__path__)
    return [module.name for module in modules if not module.name.startswith("_")]


def plug_in(kind: str, name: str) -> Any:
    """The module, or the object, behind a name."""
    if name in built_in(kind):
        return importlib.import_module(f"jbench.{kind}.{name}")
    if name not in names(kind):
        known = names(kind)
        if Path(f"{name}.py").is_file():
            known.append(f"{name}.py")
        raise unknown(kind.removesuffix("s"), name, known)
    return entry_points(group=f"jbench.{kind}")[name].load()


def track_options(module: Any) -> dict[str, Any]:
    parameters = inspect.signature(module.make).parameters if hasattr(module, "make") else {}
    return {name: parameter.default for name, parameter in parameters.items()}


def summary(module: Any) -> str:
    return (module.__doc__ or "").strip().partition("\n")[0] if isinstance(module, ModuleType) else ""


def is_python_file(source: str) -> bool:
    return source.lower().endswith(".py")


def split_name(name: str) -> tuple[str, str]:
    """A name or path, and what follows its colon."""
    path, suffix, rest = name.rpartition(".py:")
    if suffix:
        return f"{path}.py", rest
    return (name, "") if is_python_file(name) else name.partition(":")[::2]


def label(name: str) -> str:
    """What a report calls an idea: a file goes by its stem."""
    source, rest = split_name(name)
    stem = Path(source).stem if is_python_file(source) else source
    return f"{stem}:{rest}" if rest else stem


def assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key.strip() and equals and value.strip()):
        raise JbenchError(f"{text!r} is not of the form NAME=VALUE.")
    return key.strip(), value.strip()


def literal(text: str) -> Any:
    """A number, a bool, None or a tuple where the text spells one, and otherwise the text."""
    try:
        return ast.literal_eval(text.strip().capitalize() if text.strip().isalpha() else text.strip())
    except (ValueError, SyntaxError):
        return text.strip()


def _python_files(folder: Path) -> list[str]:
    return [str(path) for path in sorted(folder.glob("[!_.]*.py"))]


def _track_in(plugin: Any, options: dict[str, Any]) -> AnyTrack | None:
    """The module's `track`, or what its `make` returns for the options. None if it offers neither."""
    track = getattr(plugin, "track", plugin)
    if isinstance(track, AnyTrack) and not options:
        return user_files.kept_in_its_folder(plugin, track)
    defaults = track_options(plugin)
    for name, value in options.items():
        _check_option(name, value, choose("track option", name, defaults))
    if not callable(getattr(plugin, "make", None)):
        return None
    try:
        inspect.signature(plugin.make).bind(**options)
    except TypeError as error:
        if options:
            raise JbenchError(f"The track's `make` is {error}. Set it, or give it a default.") from error
        return None  # A helper's own `make`.
    track = user_files.kept_in_its_folder(plugin, plugin.make)(**options)
    return user_files.kept_in_its_folder(plugin, track) if isinstance(track, AnyTrack) else None


def _check_option(name: str, value: Any, default: Any) -> None:
    """An option whose default is a number must be one too. Any other default takes anything."""
    if type(default) is int and not (type(value) is int and value >= min(default, 1)):
        raise JbenchError(f"The track option {name} is a whole number of at least {min(default, 1)}, not {value!r}.")
    if type(default) is float and not (type(value) in (int, float) and math.isfinite(value)):
        raise JbenchError(f"The track option {name} is a number, not {value!r}.")


def _package(kind: str) -> ModuleType:
    """`jbench.ideas` or `jbench.tracks`. In a checkout that is not installed they lie beside the engine."""
    name = f"jbench.{kind}"
    if name not in sys.modules and not (_HERE / kind).is_dir():
        setattr(sys.modules["jbench"], kind, user_files.execute(name, _HERE.parent / kind / "__init__.py"))
    return importlib.import_module(name)


def _find(kind: str, source: str) -> Any:
    if not is_python_file(source):
        return plug_in(kind, source)
    path = Path(source).expanduser().resolve()
    if not path.is_file():
        raise _no_file(source)
    _package("ideas"), _package("tracks")
    return user_files.load(path)


def _no_file(source: str) -> JbenchError:
    beside = list(Path(source).parent.glob("*.py"))
    return unknown("file", source, beside) if beside else JbenchError(f"There is no file {source}. Check the path.")
