"""The folders import in one order, and importing jbench is light."""

import ast
import re
import subprocess
import sys
import tomllib

from support import ROOT

TABLE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8").partition("## The tree")[2]
ORDER = [name for row in re.findall(r"^\| (`.*?) \|", TABLE, re.MULTILINE) for name in re.findall(r"`(\w+)", row)]


def imported(path):
    """The dotted name of all that a file imports."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_the_page_matches_the_tree():
    assert set(ORDER) == {path.stem for path in ROOT.glob("jbench/[a-z]*") if path.is_dir() or path.suffix == ".py"}


def test_every_package_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    wanted = [
        *project["dependencies"],
        *(each for extra in project["optional-dependencies"].values() for each in extra),
    ]
    declared = {re.match(r"[\w-]+", each)[0].lower().replace("-", "_") for each in wanted} | {"sklearn", "yaml"}
    paths = [path for folder in ("jbench", "ideas", "tracks") for path in (ROOT / folder).rglob("*.py")]
    used = {name.partition(".")[0] for path in paths for name in imported(path)}
    assert used - sys.stdlib_module_names - declared == {"jbench"}


def test_a_folder_imports_only_from_those_above_it():
    for path in set(ROOT.glob("jbench/**/*.py")) - {ROOT / "jbench/__init__.py"}:
        own = ORDER.index(path.relative_to(ROOT / "jbench").parts[0].removesuffix(".py"))
        for name in imported(path):
            if name.startswith("jbench.") and name != "jbench.__version__" and not name.startswith("jbench.legacy."):
                assert ORDER.index(name.split(".")[1]) <= own, f"{path} imports {name}"


def test_importing_is_light_and_changes_no_setting():
    script = """
import sys
import jax
before = dict(jax.config.values)
import jbench as jb
jb.fit, jb.sweep, jb.trainer
assert not [name for name in sys.modules if name.startswith(("jbench.reporting", "jbench.experiment"))]
jb.benchmark, jb.compare
import jbench.reporting.verification, jbench.reporting.rendering.methods
assert not {"typer", "jbench.legacy"} & (set(sys.modules) )
assert before.items() <= jax.config.values.items() and not {"matplotlib", "pandas", "sklearn"} & set(sys.modules)
jb.load_idea("muon"), jb.load_track("language")
assert not {"clevercsv", "pandas", "pooch", "pyarrow", "python_calamine"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    subprocess.run([sys.executable, "-c", "import sys, jbench.cli; assert 'numpy' not in sys.modules"], check=True)
