"""Tracks that train in a millisecond, and ways to run the command line."""

import json
import os
import subprocess
import sys
import textwrap
from functools import partial
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from typer.testing import CliRunner

import jbench as jb
from jbench.cli import app

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
LR = jb.log_range(1e-3, 1e-1)


def data(key):
    x = jax.random.normal(key, (120, 4))
    return jb.Splits.cut(x[:, :3], jnp.sin(x[:, :1]) + x[:, 1:2] + 0.1 * x[:, 3:], 40, 40)


TINY = jb.Track("tiny", data, jb.models.MLP(hidden=(8,)), jb.losses.squared_error, epochs=6, batch_size=16)
# For tests of files, flags and the store. It draws only the order of its batches, so it is traced in half the time.
_X = np.random.default_rng(0).normal(size=(96, 4)).astype(np.float32)
_SPLITS = jb.Splits.cut(_X[:, :3], _X[:, :1] + _X[:, 1:2] + 0.3 * _X[:, 3:], 32, 32)
LINE = jb.Track("line", lambda key: _SPLITS, nn.Dense(1, kernel_init=nn.zeros), jb.losses.squared_error, 6, 16)


@jb.arm(lr=LR, ceiling=[1.0])
def capped(model, lr, ceiling):
    """Adam, crippled by a low ceiling on its learning rate."""
    return jb.Recipe(model, optax.adam(jnp.minimum(lr, ceiling)))


def few_of(cases, *, always):
    """Cases for `parametrize`. Those that are not in `always` are marked as slow."""
    assert set(always) <= set(cases), set(always) - set(cases)
    return [case if case in always else pytest.param(case, marks=pytest.mark.slow) for case in cases]


def all_of(cases, *, slow):
    return few_of(cases, always=set(cases).difference(slow))


def write(name, text):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text), encoding="utf-8")
    return str(path)


def idea_file(name="idea.py", optimizer="optax.adam(lr, b1=0.5)", top="", track="TINY"):
    return write(
        name,
        f"import optax, jbench as jb\nfrom support import {track}, LR\n{top}\n"
        f"@jb.arm(lr=LR)\ndef candidate(model, lr):\n    return jb.Recipe(model, {optimizer})\n"
        f"idea = jb.Idea({track}, candidate)\n",
    )


quick_idea = partial(idea_file, track="LINE")


def script_idea(name, arguments="", file=None):
    """A made-up script against its baseline, for tests that need no JAX."""
    idea = f"jb.Idea(ONE, learner({name!r}, {arguments}), BASELINE)"
    return write(file or f"{name}.py", f"import jbench as jb\nfrom learners import *\nidea = {idea}")


def cli(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code in (code if isinstance(code, tuple) else (code,)), result.output
    return result


def cli_json(*arguments, code=0):
    return json.loads(cli(*arguments, "--json", code=code).stdout)


def start(*arguments, **variables):
    """The real command, in a process of its own."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "tests"), **variables}
    command = [sys.executable, ROOT / "cli.py", *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return json.loads(out) if out else None


def assert_fits_the_schema(report):
    """`jsonschema.validate` would check the schema itself at every call. One test does that."""
    from jsonschema import Draft202012Validator  # Not at the top, since ideas in other processes import this file.

    from jbench.reporting.report import schema

    Draft202012Validator(schema()).validate(report.to_dict())


def scores(report):
    return report["bench_report"]["baseline"]["full"]["per_seed"], report["bench_report"]["idea"]["per_seed"]
