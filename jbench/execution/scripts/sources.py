"""The code and files behind a script, and a hash that changes when one of them does."""

import hashlib
import os
import sys
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from types import ModuleType

from jbench.errors import JbenchError
from jbench.execution.scripts.copies import Checkout
from jbench.execution.scripts.describing import Describer
from jbench.execution.scripts.imports import command_files, with_imports
from jbench.execution.scripts.marks import mark, state_of
from jbench.spec.script import Command, Script, is_file

_MOST_FILES = 1000
_before_running: dict[str, str] = {}  # From a function's description after its runs to the one before them.


class Sources:
    """What a script's results depend on, beside its arguments.

    Attributes:
        digest: The hash of it all. It stays the same when the project's folder is moved.
        home: The command's folder, or that of the function's file.
        files: The files and folders that went into it.
    """

    def __init__(self, script: Script, checkout: Checkout | None = None) -> None:
        self._checkout = checkout
        for path in script.files:
            if not path.exists():
                raise JbenchError(f"{script.name} lists {path} among its files, and there is no such file or folder.")
        if isinstance(script.build, Command):
            self._folder = self.home = script.build.folder
            what, code = _of_command(script.build, checkout)
        else:
            self._folder, describer = Path.cwd(), Describer()
            file = getattr(function_module(script), "__file__", None)
            self.home = Path(file).resolve().parent if file else self._folder
            what = describer.describe(script.build)
            what = self._description = _before_running.get(what, what)
            for axis in script.choices.values():
                describer.describe(axis.values)  # A choice may be a function or a class from another local file.
            code = with_imports(describer.files, [Path(entry).resolve() for entry in sys.path], describer.imports)
        self.files = sorted({*code, *script.files})
        self._marks = {path: mark(path) for path in self.files}
        self._plain_files = [path for path in self.files if not path.is_dir()]
        marks = sorted((self._place(path), each) for path, each in self._marks.items())
        self.digest = hashlib.sha256(repr((what, marks)).encode()).hexdigest()

    def overlook_own_changes(self, script: Script) -> None:
        """What a function did to its own globals as it ran in this process, such as to count its calls, is no edit."""
        _before_running[Describer().describe(script.build)] = self._description

    def changed(self) -> Path | None:
        """A file that is no longer what it was. Folders are left out: this is asked after every run."""
        return next((path for path in self._plain_files if mark(path) != self._marks[path]), None)

    def named(self, words: Sequence[str]) -> dict[str, object]:
        """The further files and folders among a run's arguments, with their state. Those it leaves alone are inputs."""
        names = [name for word in words[1:] for name in (word, word.partition("=")[2]) if name]
        if self._checkout:  # The others are part of the revision.
            names = [name for name in names if self._checkout.is_shared(self._folder / name)]
        return {name: state for name in names if (state := self._state(self._folder / name))}

    def marks(self, names: Iterable[str]) -> dict[str, str]:
        return {name: mark(self._folder / name) for name in names}

    def _state(self, path: Path) -> object:
        """None for what is not watched: a large folder would slow every run, and the project's own holds outputs."""
        if is_file(path):
            return state_of(path)
        if not os.path.isdir(path) or self._folder.is_relative_to(path.resolve()):
            return None
        return mark(path) if next(islice(path.rglob("*"), _MOST_FILES, None), None) is None else None

    def _place(self, path: Path) -> str:
        """Tells the script's own `model.py` from another project's, wherever both lie."""
        return path.relative_to(self.home).as_posix() if path.is_relative_to(self.home) else f"../{path.name}"


def _of_command(command: Command, checkout: Checkout | None) -> tuple[str, set[Path]]:
    """What a command is, and its code in files. A revision's code is known by its tree, whatever commit holds that."""
    names, code = (command.score, command.select_by) if command.score else (), command_files(command)
    if not (checkout and command.revision):
        return repr((command.words, command.declared_folder, *names)), code
    tree = checkout.copy_of(command.revision)["tree"]
    places = [path.relative_to(checkout.root).as_posix() for path in (command.folder, *command.without)]
    return repr((command.words, tree, places, *names)), set(filter(checkout.is_shared, code))


def function_module(script: Script) -> ModuleType | None:
    """The module that defines a script's function, also through a `functools.partial`."""
    function = getattr(script.build, "func", script.build)
    return sys.modules.get(getattr(function, "__module__", ""))
