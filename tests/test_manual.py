"""The manual's code runs, and what it says of the architecture is so."""

import ast
import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import pytest
import typer.main
from support import ROOT

import jbench as jb
from jbench.cli import app
from jbench.protocol import code_hash
from jbench.sweeps import Runner

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if code(page)], ids=lambda page: page.name)
def test_a_pages_code_runs_and_its_ideas_trace(page):
    Path("page.py").write_text("\n".join(code(page)), encoding="utf-8")
    names = runpy.run_path("page.py")
    assert "jb" in names
    track = jb.load_track(names.get("track", "tabular"))
    for arm in {*(each for each in names.values() if isinstance(each, jb.Arm)), jb.adam}:
        assert jax.eval_shape(lambda arm=arm: jb.fit(track, arm, arm.middle(), 0)).test.shape == ()
    if "idea" in names:
        assert code_hash(Runner(track), names["idea"], "studies")


def test_the_examples_run():
    assert runpy.run_path(f"{ROOT}/examples/hyper_gradient.py")["scores"]
    runpy.run_path(f"{ROOT}/examples/test_regression.py")["test_the_shipped_optimizer_still_wins"]()


def test_every_link_flag_and_name_is_in_place():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
    cli, api = ((ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("cli.md", "api.md"))
    flags = {
        flag for command in typer.main.get_command(app).commands.values() for p in command.params for flag in p.opts
    }
    assert {flag for flag in flags if flag.startswith("--")} == set(re.findall(r"--[a-z][a-z-]+", cli)) - {
        "--help",
        "--version",
    }
    assert all(re.search(rf"`{name}\b", api) and getattr(jb, name) for name in jb.__all__)


def test_imports_run_in_the_order_of_the_architecture_page():
    rows = re.findall(r"^\| \d \|.*", (ROOT / "docs/architecture.md").read_text(encoding="utf-8"), re.MULTILINE)
    layers = {name: layer for layer, row in enumerate(rows) for name in re.findall(r"`(\w+)/?`", row)}
    for path in set(ROOT.glob("jbench/**/*.py")) - {ROOT / "jbench/__init__.py"}:
        own = layers[path.relative_to(ROOT / "jbench").parts[0].removesuffix(".py")]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "jbench":
                used = node.module.split(".")[1:2] or [
                    alias.name for alias in node.names if alias.name != "__version__"
                ]
                assert all(layers[name] <= own for name in used), f"{path.name} imports {used}"


def test_importing_is_light_and_changes_no_setting():
    script = """
import sys
import jbench.cli
assert not {"jax", "numpy"} & set(sys.modules)
import jax
before = dict(jax.config.values)
import jbench as jb
jb.benchmark, jb.sweep, jb.compare
assert before.items() <= jax.config.values.items() and not {"matplotlib", "pandas", "sklearn"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
