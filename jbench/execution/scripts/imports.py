"""The local code that a command or a Python file can reach, found without running it."""

import ast
import functools
import glob
import importlib.util
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from jbench.spec.script import Command, is_file

# Other files that a command names may be its outputs. `Sources.named` deals with those run by run.
_CODE_AND_CONFIGURATION = {".py", ".sh", ".bash", ".r", ".jl", ".lua", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin"}
_INSTALLED = [Path(__file__).resolve().parents[2], Path(sysconfig.get_path("stdlib")).resolve()]


@functools.lru_cache(maxsize=4096)
def is_local(path: Path) -> bool:
    path = path.resolve()
    installed = {"site-packages", "dist-packages"} & set(path.parts) or any(map(path.is_relative_to, _INSTALLED))
    return not installed


def command_files(command: Command) -> set[Path]:
    """The code and configuration that a command names, that its shell scripts name, and that its Python imports."""
    files, folders, words = set[Path](), [command.folder], list(command.words)
    if os.sep in words[0] and is_file(command.folder / words[0]) and not Path(words[0]).name.startswith("python"):
        files.add(command.folder / words[0])
    modules = [after for word, after in pairwise(words) if word == "-m"]
    for text in [word for word in words if " " in word]:  # As after bash -c.
        _follow(text, command.folder, words, folders, modules)
    read = set[Path]()
    for word in words:  # The list grows with the words of each shell script.
        for path in _code_named(word, folders):
            files.add(path)
            if path.suffix in (".sh", ".bash") and path.resolve() not in read:
                read.add(path.resolve())
                _follow(path.read_text(errors="replace"), path.parent, words, folders, modules)
    given = [word.removeprefix("PYTHONPATH=") for word in command.words if word.startswith("PYTHONPATH=")]
    entries = os.pathsep.join([*given, os.environ.get("PYTHONPATH", "")]).split(os.pathsep)
    roots = [*folders, *(command.folder / entry for entry in entries)]
    return with_imports(files, roots, [name for module in modules for name in (module, f"{module}.__main__")])


def _follow(shell_code: str, home: Path, words: list[str], folders: list[Path], modules: list[str]) -> None:
    """Add what a shell's code names, and the folders that it enters."""
    inside = re.findall(r"[\w./-]+", shell_code)
    entered = re.findall(r"\b(?:cd|pushd) +[\"']?([\w./-]+)", shell_code)
    folders += [home, *(base / name for base in (folders[0], home) for name in entered)]
    # What follows a variable, as in $HERE/train.py, is looked for in those folders too.
    words += [*inside, *re.findall(r"(?:\$\w+|[)}])[\"']?/([\w./-]+)", shell_code)]
    modules += inside


def _code_named(word: str, folders: Sequence[Path]) -> list[Path]:
    """The code and configuration that one word may name. In a Python file's name, `{axis}` stands for any text."""
    names = [name for name in (word, word.partition("=")[2]) if Path(name).suffix.lower() in _CODE_AND_CONFIGURATION]
    paths = [folder / name for folder in folders for name in names]
    if word.endswith(".py") and "{" in word:
        pattern = re.sub(r"\{.*?\}", "*", glob.escape(word))
        paths += [folders[0] / name for name in glob.glob(pattern, root_dir=folders[0])]
    return list(filter(is_file, paths))


def with_imports(files: Iterable[Path], roots: Sequence[Path], modules: Iterable[str]) -> set[Path]:
    """These files and modules, and the local modules that they import, also inside functions."""
    files = {path.resolve() for path in files}
    beside = [path.parent for path in sorted(files) if path.suffix == ".py"]
    roots = [root for root in dict.fromkeys([*beside, *roots]) if is_local(root)]
    waiting, found = [*files, *(path for module in modules for path in _module_files(module, roots))], set()
    while waiting:
        path = waiting.pop().resolve()
        if path in found or not (path in files or is_local(path)):
            continue
        found.add(path)
        for level, module in _imports_of(path):
            if level and level <= len(path.parents):
                waiting += _files_under(path.parents[level - 1], module)
            elif not level:
                waiting += _module_files(module, [path.parent, *roots])
    return found


def _imports_of(path: Path) -> Iterator[tuple[int, str]]:
    """Each dotted name that may be a module, with its number of leading dots."""
    try:
        tree = ast.parse(path.read_bytes()) if path.suffix == ".py" else ast.Module([], [])
    except (SyntaxError, ValueError, OSError):
        return  # The run will say what is wrong with it.
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.level, f"{node.module or ''}.{alias.name}".strip(".")) for alias in node.names)


def _module_files(module: str, roots: Sequence[Path]) -> list[Path]:
    top = module.partition(".")[0]
    if not top.isidentifier():
        return []
    files = [path for root in roots for path in _files_under(root, module)]
    if not files and top not in sys.stdlib_module_names:
        # A project that is installed for editing is local too. Finding a top-level name imports nothing.
        with suppress(ImportError, ValueError, AttributeError):
            origin = Path(getattr(importlib.util.find_spec(top), "origin", None) or "")
            if origin.suffix == ".py" and is_local(origin):
                files = _files_under(origin.parents[1] if origin.stem == "__init__" else origin.parent, module)
    return files


def _files_under(root: Path, module: str) -> list[Path]:
    """The module's file, and those of the packages above it."""
    parts = module.split(".")
    stems = [root.joinpath(*parts[: depth + 1]) for depth in range(len(parts))]
    return [path for stem in stems for path in (Path(f"{stem}.py"), stem / "__init__.py") if is_file(path)]
