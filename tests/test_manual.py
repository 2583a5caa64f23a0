"""The manual's code runs, its commands parse, and its links, flags and names are in place."""

import ast
import doctest
import importlib
import inspect
import re
import runpy
import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
import typer.main
from support import ROOT, all_of

import jbench as jb
from jbench.cli import app

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
COMMANDS = typer.main.get_command(app).commands
WITH_EXAMPLES = [
    path.relative_to(ROOT).as_posix()
    for folder in ("jbench", "ideas", "tracks")
    for path in sorted((ROOT / folder).rglob("*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


def blocks(page, language):
    return re.findall(rf"^```{language}\b.*?\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


WITH_CODE = {page.relative_to(ROOT).as_posix(): page for page in PAGES if blocks(page, "python")}


def arms_on(page):
    """Run the page's code. Gives each arm that it defines, with a short version of its track."""
    Path("page.py").write_text("\n".join(blocks(WITH_CODE[page], "python")), encoding="utf-8")
    names = runpy.run_path("page.py")
    ideas = [each for each in names.values() if isinstance(each, jb.Idea)]
    arms = {each for each in names.values() if isinstance(each, jb.Arm) and not isinstance(each, jb.Script)}
    if "track" in names and isinstance(names["track"], jb.Track):
        arms.add(jb.adam)
    for arm in arms:
        own = next((idea.track for idea in ideas if idea.candidate is arm), names.get("track", "tabular"))
        small = jb.load_track(own, width=16, depth=1) if own == "language" else jb.load_track(own)
        yield arm, replace(small, steps=20)


THAT_TRAIN = [f"docs/{page}.md" for page in ("reference/api", "guides/grids", "guides/notebooks", "tutorials/pure")]
EXAMPLES_THAT_TRAIN = [
    f"jbench/{name}.py" for name in ("api", "runs", "probes", "reporting/report", "core/experiments")
]


@pytest.mark.parametrize("page", all_of(WITH_CODE, slow=THAT_TRAIN))
def test_a_pages_code_runs_and_its_arms_can_be_traced(page):
    for arm, track in arms_on(page):
        fit = jax.eval_shape(partial(jb.fit, track, arm, arm.middle()), jax.random.key(0))
        assert fit.test.shape == (), arm.name


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_CODE)
def test_a_pages_arms_lower_the_loss(page):
    for arm, track in arms_on(page):
        scores = jb.sweep(track, arm, [arm.middle()], [0], chunk=1)
        curve = scores.train_curve[0, 0]
        assert np.isfinite(scores.test).all() and curve[-5:].mean() < curve[:5].mean(), arm.name


@pytest.mark.parametrize("file", all_of(WITH_EXAMPLES, slow=EXAMPLES_THAT_TRAIN))
def test_the_examples_in_docstrings_hold(file):
    """An example of something public must bring its own imports. An internal one may use its module's names."""
    runner = doctest.DocTestRunner()
    module = importlib.import_module("jbench." + file.removeprefix("jbench/").removesuffix(".py").replace("/", "."))
    for node in ast.walk(ast.parse((ROOT / file).read_text(encoding="utf-8"))):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            text = ast.get_docstring(node) or ""
            names = {"__name__": "example"} | ({} if node.name in jb.__all__ else vars(module))
            runner.run(doctest.DocTestParser().get_doctest(text, names, node.name, file, node.lineno))
    assert runner.tries and not runner.failures


def test_all_that_is_public_has_a_docstring_with_an_example():
    things = [each for name in jb.__all__ if not inspect.ismodule(each := getattr(jb, name))]
    for module in (jb.losses, jb.models, jb.probes):
        members = (each for name, each in vars(module).items() if callable(each) and not name.startswith("_"))
        things += [each for each in members if getattr(each, "__module__", "").startswith(module.__name__)]
    assert [each for each in things if ">>> " not in inspect.getdoc(each)] == []
    for function in filter(inspect.isfunction, things):
        parts = ["Returns:", *(f"{name}:" for name in inspect.signature(function).parameters)]
        assert [part for part in parts if part not in function.__doc__] == [], function.__name__


def test_every_command_in_the_manual_parses():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()]
    typed = [
        shlex.split(found[1], comments=True) for line in lines if (found := re.search(r"(?:^|&& )jbench (.*)", line))
    ]
    assert len(typed) > 15
    for name, *words in typed:
        COMMANDS[name].make_context(name, words)


@pytest.mark.slow
def test_the_examples_run():
    assert runpy.run_path(f"{ROOT}/examples/hyper_gradient.py")["scores"]
    runpy.run_path(f"{ROOT}/examples/test_regression.py")["test_the_shipped_optimizer_still_wins"]()


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
                anchors = {re.sub(r"[^\w -]", "", heading.lower()).strip().replace(" ", "-") for heading in headings}
                assert anchor in anchors, f"{page.name}: {target}#{anchor}"


def test_every_page_flag_and_name_is_listed():
    site = (ROOT / "mkdocs.yml").read_text(encoding="utf-8")
    assert set(re.findall(r"[\w/-]+\.md", site)) == {page.relative_to(ROOT / "docs").as_posix() for page in PAGES[1:]}
    cli, api = ((ROOT / "docs/reference" / name).read_text(encoding="utf-8") for name in ("cli.md", "api.md"))
    flags = {flag for command in COMMANDS.values() for each in command.params for flag in each.opts if flag[0] == "-"}
    assert flags == set(re.findall(r"--[a-z][a-z-]+", cli)) - {"--help", "--version"}
    assert [name for name in jb.__all__ if f"`{name}`" not in api] == []
