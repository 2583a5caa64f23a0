"""Running a user's Python file, without disturbing the program that asked for it."""

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import wraps
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

from jbench.errors import JbenchError
from jbench.spec.arm import Arm
from jbench.spec.idea import Idea
from jbench.spec.track import Track

T = TypeVar("T")
_folders: set[Path] = set()  # Those of the files that were loaded.
_files_by_stem: dict[str, list[Path]] = {}
_neighbours: dict[str, ModuleType] = {}  # What those files imported from beside them while they ran.


def load(path: Path) -> ModuleType:
    """Run the file as a module, which may import the files beside it.

    Those are read afresh at each load, since they may have been edited. The caller's own modules stay as they are,
    and so does its working directory.
    """
    _forget_neighbours()
    folder, working = path.parent, Path.cwd()
    _folders.add(folder)
    with _importing_from(folder), contextlib.chdir(working):
        module = execute(_module_name(path), path)
        if Path.cwd() != working:
            vars(module)["__working_directory__"] = Path.cwd()
    return module


def _module_name(path: Path) -> str:
    """The same for one file at every load, and another for a file of that name in another folder."""
    namesakes = _files_by_stem.setdefault(path.stem, [])
    if path.absolute() not in namesakes:
        namesakes.append(path.absolute())
    place = namesakes.index(path.absolute())
    return f"jbench_file{place or ''}_{path.stem}"


def execute(name: str, path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None:
        raise JbenchError(f"{path} is not a Python file. Give it the ending .py")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except SystemExit as stop:
        raise JbenchError(
            f"{path} called exit() while it was loaded. Guard that with if __name__ == '__main__'."
        ) from stop
    return module


def kept_in_its_folder(module: Any, defined: T) -> T:
    """An idea, track or function of a file that called `chdir`, made to run in the folder that the file moved to.

    Its relative paths then mean what its author expects, and the caller's do too.
    """
    folder = getattr(module, "__working_directory__", None)
    return defined if folder is None else cast(T, _in_folder(defined, folder))


def _in_folder(defined: Any, folder: Path) -> Any:
    if isinstance(defined, Idea):
        parts = {name: _in_folder(getattr(defined, name), folder) for name in ("track", "candidate", "baseline")}
        return replace(defined, **parts)
    if isinstance(defined, Track):
        return replace(defined, data=_in_folder(defined.data, folder))
    if isinstance(defined, Arm):  # A script's process runs the file again, and so moves by itself.
        return replace(defined, build=_in_folder(defined.build, folder)) if defined.has_recipe else defined
    return _called_in(folder, defined) if callable(defined) else defined


def _called_in(folder: Path, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def called(*args: Any, **kwargs: Any) -> Any:
        with contextlib.chdir(folder):
            return function(*args, **kwargs)

    return called


@contextlib.contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    entry, caching = _entry(folder), sys.dont_write_bytecode
    importlib.invalidate_caches()
    hidden = {name: sys.modules.pop(name) for name in _namesakes(folder)}
    before = set(sys.modules)
    sys.path.insert(0, entry)
    sys.dont_write_bytecode = True  # Bytecode is checked by size and second, which misses a quick edit.
    try:
        yield
    finally:
        sys.dont_write_bytecode = caching
        _neighbours.update({name: sys.modules[name] for name in sys.modules.keys() - before if _beside(name, folder)})
        sys.modules.update(hidden)
        # It stays for imports inside functions: behind what is installed, and ahead of earlier files' folders.
        ours = {_entry(each) for each in _folders}
        earlier = [each for each in sys.path if each in ours]
        sys.path[:] = dict.fromkeys([*(each for each in sys.path if each not in ours), entry, *earlier])


def _entry(folder: Path) -> str:
    """The folder on `sys.path`, spelled so that a module's `__file__` shows whether it was found through this entry."""
    return f"{folder}/."


def _forget_neighbours() -> None:
    """Drop what earlier files imported from beside them, unless the main program has imported it as well."""
    entries = tuple(f"{_entry(folder)}/" for folder in _folders)
    in_use = {_origin(each) for each in list(vars(sys.modules["__main__"]).values())}
    for name, module in list(sys.modules.items()):
        imported_by_a_file = _neighbours.get(name) is module or _file(module).startswith(entries)
        if module is not None and imported_by_a_file and _package_of(name) not in {"jbench", *in_use}:
            del sys.modules[name]
    _neighbours.clear()


def _namesakes(folder: Path) -> list[str]:
    """The modules from beside other loaded files that would be taken for files of this folder."""
    return [
        name
        for name in list(sys.modules)
        if name != "__main__"
        and any(_beside(name, other) for other in _folders - {folder})
        and (found := PathFinder.find_spec(_package_of(name), [str(folder)]))
        and found.has_location
    ]


def _beside(name: str, folder: Path) -> bool:
    """Whether the module was found in the folder, and not in an environment or a package that lies somewhere in it."""
    top, file = _package_of(name), _file(sys.modules[name])
    if top == "jbench" or not file.startswith(str(folder)):
        return False
    return Path(file) == folder / f"{top}.py" or Path(file).is_relative_to(folder / top)


def _origin(value: Any) -> str:
    """The top-level package of a module, or of the module that defines a class."""
    if isinstance(value, ModuleType):
        return _package_of(value.__name__)
    return _package_of(str(value.__module__)) if isinstance(value, type) else ""


def _package_of(name: str) -> str:
    return name.partition(".")[0]


def _file(module: Any) -> str:
    return str(getattr(module, "__dict__", {}).get("__file__") or "")
