"""The `sitecustomize` of a run in a copy: what Python would import from the user's checkout comes from the copy.

An editable install points into the checkout, by a path or by a finder of its own. This file is copied beside the run,
and is never imported by jbench. It must suit any Python 3 that a script uses.
"""

from __future__ import annotations

import glob
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from typing import Any

CHECKOUT, COPY = os.environ["JBENCH_CHECKOUT"], os.environ["JBENCH_COPY"]


def in_copy(path: str) -> str | None:
    """The copy's counterpart of a path in the checkout. None elsewhere, and for what they share, such as a .venv."""
    real = os.path.realpath(path) + os.sep
    if not real.startswith(CHECKOUT + os.sep) or real.startswith(os.path.dirname(COPY) + os.sep):
        return None
    moved = os.path.join(COPY, os.path.relpath(real, CHECKOUT))
    return None if os.path.realpath(moved) + os.sep == real else moved


def installed_from_checkout(folder: str, name: str) -> bool:
    """Whether `pip install .` put this module of the project among the installed packages."""
    for note in glob.glob(os.path.join(glob.escape(folder), "*.dist-info", "direct_url.json")):
        with open(note) as origin, open(os.path.join(os.path.dirname(note), "RECORD")) as files:
            if '"dir_info"' in origin.read() and any(line.startswith((name + "/", name + ".py")) for line in files):
                return True
    return False


class OwnCode:
    """Asks the other finders, and moves their answer."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        finders = [each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is None:
            return None
        inside = list(spec.submodule_search_locations or ())
        if not (spec.has_location and spec.origin):
            if any(map(in_copy, inside)):  # A package without __init__.py.
                spec.submodule_search_locations = [in_copy(each) or each for each in inside]
            return spec
        moved, folder = in_copy(spec.origin), os.path.dirname(inside[0] if inside else spec.origin)
        if moved is not None:
            if not os.path.exists(moved):
                raise ModuleNotFoundError(f"No module named {name!r} in this revision", name=name)
            return spec_from_file_location(name, moved)
        if path is None and folder.endswith("-packages"):
            own = PathFinder.find_spec(name, [os.path.join(COPY, "src"), COPY])
            if own and own.has_location and installed_from_checkout(folder, name):
                return own
        return spec


def install() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [in_copy(entry) or entry for entry in sys.path if entry != here]
    if os.path.isdir(os.path.join(COPY, "src")):
        sys.path.append(os.path.join(COPY, "src"))
    hidden = PathFinder.find_spec("sitecustomize")
    if hidden and hidden.loader:
        hidden.loader.exec_module(module_from_spec(hidden))
    sys.meta_path.insert(0, OwnCode())


install()
