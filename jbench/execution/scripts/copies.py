"""A copy of a revision for each run, with the checkout's ignored files in it, so that no run sees another's output."""

import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from jbench.errors import JbenchError
from jbench.execution.scripts import git
from jbench.execution.scripts.outcomes import Order, Outcome

WORKING_TREE = "working tree"  # No branch or tag has a space in its name.
# Ignored files are copied, so that a run cannot write to the user's: up to the first size for each run, and up to the
# second once for all runs. The rest is linked.
_MOST_FILES, _MOST_BYTES, _MOST_SHARED_BYTES = 2000, 2**26, 2**31

_open: "weakref.WeakSet[Checkout]" = weakref.WeakSet()


class Checkout:
    """The user's repository as it is now: its working tree and its ignored files, frozen in a temporary folder.

    Args:
        root: The top of the repository.
        without: Untracked paths that the copies lack.
        own: jbench's folders, which may lie inside the repository.
        within: Where the temporary folder goes, if a cluster's nodes must see it.
    """

    def __init__(self, root: Path, without: Sequence[Path], own: Sequence[Path], within: Path | None = None) -> None:
        if within:
            within.mkdir(parents=True, exist_ok=True)
        for path in without:
            if not path.is_relative_to(root) or git.holds(root, [str(path.relative_to(root))]):
                raise JbenchError(
                    f"--without takes a path in the repository that git does not track, and {path} is none."
                )
        self.root, self.folder = root, Path(tempfile.mkdtemp(prefix="jbench-copies-", dir=within)).resolve()
        self.close = weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        _open.add(self)
        self._left_out = [*without, *(path.resolve() for path in own if path.resolve() != root), self.folder]
        self._revisions: dict[str, Copy] = {}
        self._files_left, self._bytes_left = _MOST_FILES, _MOST_BYTES
        self._shared_bytes_left = min(_MOST_SHARED_BYTES, shutil.disk_usage(self.folder).free // 4)
        self.linked: set[str] = set()  # The ignored paths through which a run can write to the user's own files.
        self.ignored = [name for name in git.ignored(root) if self._is_wanted(root / name)]
        (self.folder / "ignored").mkdir()
        for name in self.ignored:
            self._shelve(root / name, name)

    def copy_of(self, revision: str) -> dict[str, Any]:
        """What another process needs to make a copy, as the fields of a `Copy`."""
        if revision not in self._revisions:
            found = git.commit(self.root, "HEAD" if revision == WORKING_TREE else revision)
            tree, untracked = found.tree, list[str]()
            if revision == WORKING_TREE:
                tree, untracked = git.freeze(self.root, self.folder / "objects", self._left_out)
            watched = [*self.ignored, *untracked[:_MOST_FILES]]
            self._revisions[revision] = Copy(str(self.root), str(self.folder), found.hash, tree, watched)
        return dict(vars(self._revisions[revision]))

    def is_shared(self, path: Path) -> bool:
        """Whether all revisions see the same file at this path."""
        path = Path(os.path.normpath(path))
        return not path.is_relative_to(self.root) or any(path.is_relative_to(self.root / each) for each in self.ignored)

    def _is_wanted(self, path: Path) -> bool:
        unwanted = path.name in git.NEVER_CODE or path.suffix == ".pyc"
        return not (unwanted or any(map(path.is_relative_to, self._left_out)))

    def _shelve(self, path: Path, name: str) -> None:
        """Put a path at or under the ignored one of this name into the folder from which each run's copy starts."""
        target = self.folder / "ignored" / path.relative_to(self.root)
        target.parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # What cannot be copied is linked, and a run that needs it says what is wrong.
            if path.is_symlink():
                if (end := Path(os.path.realpath(path))).is_relative_to(self.root):  # Each revision has its own.
                    return target.symlink_to(os.path.relpath(end, path.parent))
            elif path.is_dir() and self._is_copied(path):
                children = list(filter(self._is_wanted, path.iterdir()))
                target.mkdir()
                for child in children:
                    self._shelve(child, name)
                return None
            elif path.is_file() and self._copy_file(path, target):
                return None
        self.linked.add(name)
        target.unlink(missing_ok=True)
        return target.symlink_to(path)

    def _is_copied(self, folder: Path) -> bool:
        if any(each.is_relative_to(folder) for each in self._left_out):
            return True
        entries = len(list(islice(_inside(folder), self._files_left + 1)))
        return entries <= self._files_left and not _is_environment(folder)

    def _copy_file(self, path: Path, target: Path) -> bool:
        size = path.stat().st_size
        if not self._files_left or size > max(self._bytes_left, self._shared_bytes_left):
            return False
        self._files_left -= 1
        if size <= self._bytes_left:
            self._bytes_left -= size
            shutil.copy2(path, target)
        else:
            self._shared_bytes_left -= size
            target.symlink_to(shutil.copy2(path, tempfile.mkdtemp(dir=self.folder)))
        return True


def remove_all() -> None:
    """For a signal handler, after which no finalizer runs."""
    for checkout in list(_open):
        checkout.close()


@dataclass(frozen=True)
class Copy:
    """One revision of the repository at `root`. `frozen` is the folder of its `Checkout`."""

    root: str
    frozen: str
    head: str
    tree: str
    untracked: list[str]

    @contextmanager
    def made(self) -> Iterator[Path]:
        root, frozen = Path(self.root), Path(self.frozen)
        spare = Path(tempfile.mkdtemp(dir=frozen))
        try:
            top = spare / "copy" / root.name
            shutil.copytree(frozen / "ignored", top, symlinks=True)
            git.export(root, self.tree, frozen / "objects", top)
            git.detach(root, self.head, self.tree, frozen / "objects", top)
            with suppress(OSError):
                for sibling in islice(root.parent.iterdir(), _MOST_FILES):  # So that ../data is still there.
                    if sibling != root:
                        (top.parent / sibling.name).symlink_to(sibling)
            shutil.copy(Path(__file__).with_name("own_imports.py"), spare / "sitecustomize.py")
            yield top
        finally:
            shutil.rmtree(spare, ignore_errors=True)

    def moved(self, order: Order, top: Path) -> Order:
        """The order with its folder, its paths and its imports in the copy."""
        folder = top / Path(order.folder).relative_to(self.root)
        environment = {name: self._within(text, top) for name, text in os.environ.items() if self.root in text}
        entries = [str(top.parents[1]), self._within(os.environ.get("PYTHONPATH", ""), top)]
        environment |= {
            "PYTHONPATH": os.pathsep.join(filter(None, entries)),
            "PWD": str(folder),
            "JBENCH_CHECKOUT": self.root,
            "JBENCH_COPY": str(top),
        }
        # With `env PYTHONPATH=...` the command would drop the entry that moves the imports.
        words = [
            re.sub(r"(?<!\w)PYTHONPATH=", lambda found: f"{found[0]}{entries[0]}{os.pathsep}", self._within(word, top))
            for word in order.words or ()
        ]
        return replace(order, folder=str(folder), words=words, environment=environment)

    def states(self, top: Path) -> dict[str, object]:
        """For each path that git ignores or does not track, a value that changes when a run writes there."""
        watched = [name for name in self.untracked if not _is_environment(top / name)]
        return {name: {path: _state(path) for path in islice(_inside(top / name), 2 * _MOST_FILES)} for name in watched}

    def _within(self, text: str, top: Path) -> str:
        """The text with its absolute paths into the checkout turned into the copy's."""

        def move(found: re.Match[str]) -> str:
            path = Path(os.path.realpath(found[0]))
            if not path.is_relative_to(self.root) or any(map(_is_environment, Path(found[0]).parents)):
                return found[0]
            return f"{top / path.relative_to(self.root)}{'/' * found[0].endswith('/')}"

        return re.sub(rf"""(?<![\w./])(?:{re.escape(self.root)}|/)[^\s:;,'"=]*""", move, text)


def run_in_copy(order: Order, run: Callable[[Order], Outcome]) -> Outcome:
    """Run a command in a copy of its revision, and note the untracked paths that it changed."""
    copy = Copy(**order.copy)
    try:
        with copy.made() as top:
            if not (top / Path(order.folder).relative_to(copy.root)).is_dir():
                return Outcome("crashed", error=f"This revision has no folder {Path(order.folder).name}.")
            before = copy.states(top)
            outcome = run(copy.moved(order, top))
            changed = [name for name, state in copy.states(top).items() if state != before.get(name)]
    except (JbenchError, OSError) as error:
        return Outcome("refused", error=f"Its revision cannot be copied. {error}")
    if outcome.kind == "refused" and os.sep in (order.words or [""])[0]:  # Another revision may have that program.
        return replace(outcome, kind="crashed")
    said = outcome.error.replace(f"{top}{os.sep}", "")
    if outcome.kind == "crashed" and "No such file" in said:
        said += " A revision has its own files and those that git ignores, and no untracked ones."
    return replace(outcome, error=said, changed=changed)


def _is_environment(path: Path) -> bool:
    return os.path.exists(path / "pyvenv.cfg") or os.path.exists(path / "conda-meta")


def _inside(top: Path) -> Iterator[Path]:
    """The path and all under it, the shallow first, without bytecode."""
    waiting = [top]
    for path in waiting:
        yield path
        with suppress(OSError):
            waiting += [path / name for name in sorted(os.listdir(path)) if name != "__pycache__"]


def _state(path: Path) -> tuple[int, int] | None:
    try:
        return None if path.is_dir() else (path.stat().st_size, path.stat().st_mtime_ns)
    except OSError:
        return None
