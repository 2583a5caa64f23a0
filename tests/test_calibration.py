from dataclasses import replace

import flax.linen as nn
import numpy as np
import pytest
from made_up import RATE, Formula, arm
from support import LR, TINY, cli, cli_json, write

import jbench as jb
from jbench.execution.sweeps import JaxEvaluator
from jbench.experiment.calibration import Subject, calibrate, calibrate_grid
from jbench.experiment.design import Design
from jbench.experiment.placebos import AVERAGED, RESEEDED, Placebo, momenta, placebos_of

PLAIN = arm(lr=RATE)
SCRIPTS = """
import math, random, jbench as jb

@jb.script(lr=jb.log_range(1e-4, 1e-1))
def theirs(seed, lr):
    loss = 5 + math.log10(lr / 0.003) ** 2 + random.Random(repr((seed, lr))).gauss(0, 0.05)
    return {"validation": loss, "test": loss}

@jb.script(rate=jb.log_range(1e-4, 1e-1))
def mine(seed, rate):
    return theirs(seed, rate)

track = jb.ScriptTrack("toy", baseline=theirs)
idea = jb.Idea(track, mine)
"""


def subject(protocol, name="toy", lower_is_better=True):
    evaluator = Formula(lambda x: 30 * x**2, noise=1, lower_is_better=lower_is_better)
    return Subject(name, evaluator, Design(protocol=protocol), placebos_of(PLAIN)[:1])


def test_placebos_are_rarely_significant():
    """A true rate of 5% fails this once in 350 sets of seeds, and one of 15% passes it once in 23."""
    found = calibrate(subject("studies"), 40, [8, 32], [])["placebos"][0]["false_positive"]
    assert found["of"] == 160 and found["hits"] <= 16


def test_the_classic_protocol_is_exposed():
    assert calibrate(subject("classic"), 12, [16], [])["placebos"][0]["false_positive"]["low"] > 0.2


@pytest.mark.parametrize("lower_is_better", [True, False])
def test_a_planted_gain_is_found_and_covered(lower_is_better):
    (planted,) = calibrate(subject("lean", lower_is_better=lower_is_better), 12, [8], [5])["planted"]
    assert all(planted[key]["rate"] > 0.8 for key in ("power", "coverage", "coverage_pct"))


@pytest.mark.slow
def test_auto_seeds_are_measured_with_64():
    rows = calibrate(subject("lean"), 2, [64], [20])["planted"]
    assert [(row["seeds"], row["mean_seeds"]) for row in rows] == [(64, 64), ("auto", 8)]


def test_a_grid_of_placebos_makes_few_claims_and_a_crippled_arm_makes_all():
    tracks = [subject("lean", f"track {i}") for i in range(6)]
    rows = calibrate_grid(tracks, 2, 8, [8])["claims"]
    assert len(rows) == 4 and all(row["false_positive"]["hits"] <= 2 for row in rows)
    crippled = Placebo("crippled", lambda factor: (PLAIN, arm(lr=[0.1])))
    rows = calibrate_grid([replace(each, placebos=[crippled]) for each in tracks], 1, 1, [12])["claims"]
    assert [row["false_positive"]["rate"] for row in rows] == [1, 1, 1]


def test_a_closed_range_is_not_disguised():
    assert [each.name for each in placebos_of(arm(lr=jb.log_range(1e-3, 1, widen=False)))] == [RESEEDED]


@pytest.mark.slow
def test_placebos_of_a_tracks_own_baseline_score_as_it_does_with_batch_norm():
    class Normalised(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            return nn.Dense(1)(nn.BatchNorm(use_running_average=not train)(nn.Dense(4, use_bias=False)(x)))

    own = jb.arm(lr=LR, b1=[0.5])(lambda model, optimizer: jb.Recipe(model, optimizer))
    evaluator = JaxEvaluator(replace(TINY, model=Normalised(), baseline=momenta))
    kinds = {each.name: each for each in placebos_of(own, momenta)}
    expected = evaluator.evaluate(own, [({"lr": 0.04}, 0)]).test
    placebo = kinds[AVERAGED].arms(4.0)[1]
    np.testing.assert_allclose(evaluator.evaluate(placebo, [({"lr": 0.01}, 0)]).test, expected, rtol=1e-4)


@pytest.mark.slow
def test_the_command_trains_a_jax_track():
    write("tiny.py", "from support import TINY as track")
    result = cli_json("calibrate", "--track", "tiny.py", "--protocol", "classic", "--experiments", 3, "--rate-only")
    assert result["placebos"][0]["seeds"] == 16 and result["placebos"][0]["false_positive"]["rate"] > 0.5


def test_the_command_takes_scripts():
    write("idea.py", SCRIPTS)
    result = cli_json("calibrate", "--baseline", "idea.py", "--experiments", 1, "--seed", 3)
    assert [(row["placebo"], row["seeds"]) for row in result["placebos"]] == [("rate in disguise", 8), (RESEEDED, 8)]
    assert result["protocol"] == "lean"
    assert "on these tracks" in cli("calibrate", "--track", "idea.py", "--placebos", 2, "--experiments", 1).stdout
    for flags, cause in ((["--seed", 60], "31 bits"), (["--strong"], "JAX baseline"), (["--placebos", 0], "1 to 50")):
        assert cause in cli_json("calibrate", "idea.py", *flags, code=2)["error"]
