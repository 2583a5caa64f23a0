"""All that jbench asks of the `git` program. Nothing here writes to the user's repository, index or stash."""

import functools
import os
import subprocess
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from jbench.errors import JbenchError, listed

MAX_COMMITS = 500
MAX_UNTRACKED_BYTES = 2**28
NEVER_CODE = frozenset(("__pycache__", "jbench-runs"))  # Left out of every copy, ignored or not.
_SUBMODULE = "160000"
_POINTER = b"version https://git-lfs"
# These would have git write into the repository beside another index, start a daemon, or leave files out.
_SETTINGS = ("core.splitIndex", "core.fsmonitor", "core.untrackedCache", "core.sparseCheckout", "core.safecrlf")


class Commit(NamedTuple):
    hash: str
    tree: str
    subject: str


def root_of(folder: Path) -> Path:
    try:
        return Path(_git(folder, "rev-parse", "--show-toplevel").removesuffix("\n")).resolve()
    except _Failed as error:
        if "not a git repository" in str(error):
            raise JbenchError(f"{folder} is not in a git repository. Start jbench inside your project.") from None
        raise


def commit(root: Path, revision: str) -> Commit:
    try:
        found = _git(root, "rev-parse", "--verify", "--end-of-options", revision).strip()
        (only,) = _log(root, "--max-count=1", f"{found}^{{commit}}")
    except (_Failed, ValueError):
        raise JbenchError(f"Unknown revision {revision!r} in {root}. Name a branch, a tag or a commit.") from None
    return only


def line(root: Path, span: str) -> list[Commit]:
    """The commits of `OLD..NEW` along first parents, oldest first, after the one that they start from."""
    if "..." in span:
        raise JbenchError(f"Write the range with two dots, as in {span.replace('...', '..')}.")
    old, dots, new = span.rpartition("..")
    ends = [commit(root, new or "HEAD").hash, *([f"^{commit(root, old or 'HEAD').hash}"] if dots else [])]
    count = int(_git(root, "rev-list", "--count", "--first-parent", *ends, "--"))
    if count > MAX_COMMITS:
        raise JbenchError(
            f"{span} has {count:,} commits, and the limit is {MAX_COMMITS}. Take a part, such as HEAD~100..HEAD."
        )
    commits = _log(root, f"--max-count={count + 1}", ends[0])[::-1]
    if len(commits) < 2:
        raise JbenchError(f"{span} has no commit to judge. Write the older end first, as in main..HEAD.")
    return commits


def ignored(root: Path) -> list[str]:
    """The paths that git ignores. A folder of which all is ignored is named once."""
    names = sorted(_names(root, "ls-files", "--others", "--ignored", "--exclude-standard", "--directory"))
    found: list[str] = []
    for name in names:
        if not (found and found[-1].endswith("/") and name.startswith(found[-1])):
            found.append(name)
    return [name.removesuffix("/") for name in found]


def holds(root: Path, paths: Iterable[str]) -> list[str]:
    """The tracked files at or under these paths."""
    return [name for path in paths for name in _names(root, "ls-files", "--", f":(literal){path}")]


def freeze(root: Path, objects: Path, left_out: Sequence[Path]) -> tuple[str, list[str]]:
    """The tree that committing everything would give, and its untracked files. New objects go into `objects`."""
    entries = _names(root, "ls-files", "--stage")
    for name in _submodules(entries):
        if (root / name / ".git").exists() and _git(root / name, "status", "--porcelain", "--untracked-files=no"):
            raise JbenchError(f"The submodule {name} has uncommitted changes. Commit them there first.")
    untracked = [
        name
        for name in _names(root, "ls-files", "--others", "--exclude-standard")
        if NEVER_CODE.isdisjoint(Path(name).parts) and not any(map((root / name).is_relative_to, left_out))
    ]
    sizes = {name: (root / name).lstat().st_size for name in untracked}
    if sum(sizes.values()) > MAX_UNTRACKED_BYTES:
        largest = dict.fromkeys(Path(name).parts[0] for name in sorted(sizes, key=sizes.__getitem__, reverse=True))
        raise JbenchError(
            f"The working tree has {sum(sizes.values()) / 2**20:,.0f} MB that git neither tracks nor ignores: "
            f"{listed(largest, 3)}. Add data to .gitignore, and every revision can read it."
        )
    names = [*(entry.partition("\t")[2] for entry in entries), *(name.removesuffix("/") for name in untracked)]
    with tempfile.TemporaryDirectory(dir=objects.parent) as spare:
        own = {"GIT_INDEX_FILE": f"{spare}/index", **_with_objects(root, objects)}
        # An index without the files' times and flags, so that git reads each file, also one that is assumed unchanged.
        _git(root, "update-index", "-z", "--index-info", given=entries, variables=own)
        _git(root, "update-index", "-z", "--add", "--remove", "--replace", "--stdin", given=names, variables=own)
        return _git(root, "write-tree", variables=own).strip(), untracked


def export(root: Path, revision: str, objects: Path, into: Path) -> None:
    """Write a revision's files into a folder, with those of its submodules. `git archive` would leave some out."""
    into.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=objects.parent) as spare:
        own = {"GIT_INDEX_FILE": f"{spare}/index", "GIT_WORK_TREE": str(into), **_with_objects(root, objects)}
        _git(root, "read-tree", revision, variables=own)
        _git(root, "checkout-index", "--all", "--force", variables=own)
        submodules = _submodules(_names(root, "ls-files", "--stage", variables=own))
        large = _names(root, "ls-files", "--", ":(attr:filter=lfs)", variables=own)
    if pointers := [name for name in large if _is_pointer(into / name)]:
        raise JbenchError(f"Git LFS has not fetched {listed(pointers, 3)}. Run: git lfs install && git lfs fetch --all")
    for name, pinned in submodules.items():
        try:
            _git(root, "--git-dir", str(root / name / ".git"), "cat-file", "-e", pinned)
        except _Failed:
            raise JbenchError(
                f"The submodule {name} lacks its commit {pinned[:10]}. Run git submodule update --init, and fetch it."
            ) from None
        export(root / name, pinned, objects, into / name)


def detach(root: Path, head: str, tree: str, objects: Path, into: Path) -> None:
    """Make a copy a repository of its own, for a script that asks git for its commit, its tag or its changes."""
    for folder in ("refs", "objects/info"):
        (into / ".git" / folder).mkdir(parents=True)
    (into / ".git/HEAD").write_text(f"{head}\n")
    (into / ".git/objects/info/alternates").write_bytes(os.fsencode(f"{_objects_of(root)}\n{objects}\n"))
    tags = _git(root, "for-each-ref", "--format=%(objectname) %(refname)", "refs/tags")
    (into / ".git/packed-refs").write_bytes(os.fsencode(tags))
    _git(
        root, "read-tree", tree, variables={"GIT_INDEX_FILE": str(into / ".git/index"), **_with_objects(root, objects)}
    )


class _Failed(JbenchError):
    """git said no."""


def _git(folder: Path, *words: str, given: Sequence[str] = (), variables: Mapping[str, str] | None = None) -> str:
    # In a hook these name the repository that is being committed to, by paths that hold in one folder only.
    inherited = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_INDEX_FILE")}
    try:
        done = subprocess.run(
            ["git", *(word for name in _SETTINGS for word in ("-c", f"{name}=false")), *words],
            cwd=folder,
            env={**inherited, "LC_ALL": "C", "GIT_OPTIONAL_LOCKS": "0", **(variables or {})},
            input=os.fsencode("".join(f"{each}\0" for each in given)),
            capture_output=True,
        )
    except OSError as error:
        raise JbenchError(f"Revisions need git, which cannot be started in {folder}: {error.strerror}.") from None
    if done.returncode:
        raise _Failed(f"git {words[0]} failed in {folder}: {done.stderr.decode(errors='replace').strip()[-500:]}")
    return os.fsdecode(done.stdout)


def _names(root: Path, action: str, *words: str, variables: Mapping[str, str] | None = None) -> list[str]:
    return _git(root, action, "-z", *words, variables=variables).split("\0")[:-1]


def _log(root: Path, *words: str) -> list[Commit]:
    options = ("--first-parent", "--no-show-signature", "--encoding=UTF-8", "--format=%H %T %s")
    lines = (os.fsencode(each).decode(errors="replace") for each in _names(root, "log", *options, *words, "--"))
    return [Commit(*each.split(" ", 2)) for each in lines]


@functools.cache
def _objects_of(root: Path) -> Path:
    return root / _git(root, "rev-parse", "--git-path", "objects").removesuffix("\n")


def _with_objects(root: Path, objects: Path) -> dict[str, str]:
    objects.mkdir(exist_ok=True)
    quoted = str(_objects_of(root)).replace("\\", "\\\\").replace('"', '\\"')  # A colon would end a bare path.
    return {"GIT_OBJECT_DIRECTORY": str(objects), "GIT_ALTERNATE_OBJECT_DIRECTORIES": f'"{quoted}"'}


def _submodules(entries: Iterable[str]) -> dict[str, str]:
    """Each submodule's path and commit, from the lines of an index."""
    return {entry.partition("\t")[2]: entry.split()[1] for entry in entries if entry.startswith(_SUBMODULE)}


def _is_pointer(path: Path) -> bool:
    return path.is_file() and path.stat().st_size < 1024 and path.read_bytes().startswith(_POINTER)
