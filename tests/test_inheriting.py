"""Builders that take the baseline's optimizer or schedule, and the warnings about an arm."""

import random
import sys
from dataclasses import replace

import numpy as np
import optax
import pytest
from support import LR, TINY

import jbench as jb
from jbench.execution.sweeps import JaxEvaluator


@jb.arm(learning_rate=LR, b1=[0.1, 0.5, 0.9], floor=[0.25])
def decayed(model, learning_rate, b1, floor, steps):
    schedule = optax.linear_schedule(1.0, floor, steps)
    return jb.Recipe(model, optax.adam(lambda step: learning_rate * schedule(step), b1), schedule=schedule)


@jb.arm(lr=LR)
def same(model, optimizer):
    return jb.Recipe(model, optimizer)


@jb.arm(lr=LR)
def scheduled(model, lr, schedule):
    return jb.Recipe(model, optax.adam(lambda step: lr * schedule(step), 0.5))


@pytest.mark.slow
def test_an_arm_that_only_inherits_trains_as_its_baseline():
    evaluator = JaxEvaluator(TINY)

    def score(arm, **setting):
        return float(evaluator.evaluate(arm, [(setting, 0)]).test[0])

    assert score(same, lr=0.03) == score(jb.adam, lr=0.03)
    expected = pytest.approx(score(decayed, learning_rate=0.03, b1=0.5), rel=1e-5)
    assert score(same.inheriting(decayed), lr=0.03) == expected != score(same, lr=0.03)
    assert score(scheduled.inheriting(decayed), lr=0.03) == expected


def test_the_baselines_axes_take_the_ideas_value_or_else_their_middle():
    @jb.arm(lr=LR, a=[1, 2, 3], b=[4, 5, 6])
    def baseline(model, lr, a, b):
        return jb.Recipe(model, (lr, a, b))

    def optimizer(arm, **setting):
        return arm.recipe(None, setting, {}, arm.ancestors([baseline, jb.adam])).optimizer

    assert optimizer(same.inheriting(baseline).over(b=[9]), lr=0.5, b=9) == (0.5, 2, 9)
    wrapper = jb.arm(lr=LR)(lambda model, optimizer: jb.Recipe(model, [optimizer]))
    assert optimizer(same.inheriting(wrapper).over(a=[7]), lr=0.5, a=7) == [(0.5, 7, 5)]
    assert jb.arm(lr=LR)(lambda model, lr, schedule=None: None).inherits == []
    with pytest.raises(jb.JbenchError, match=r"baseline: 'c'"):
        optimizer(same.over(c=[1]), lr=0.5, c=1)
    assert same(None, 0.5).optimizer.init(np.ones(1))[0].count == 0


def test_an_arm_without_the_baselines_schedule_draws_a_warning():
    @jb.arm(lr=LR)
    def through_the_baseline(model, lr, steps):
        return decayed(model, lr, 0.5, 0.25, steps)

    evaluator = JaxEvaluator(replace(TINY, baseline=decayed))
    plain, called = (
        evaluator.arm_facts(arm.inheriting(decayed), {"lr": 0.1}) for arm in (jb.adam, through_the_baseline)
    )
    assert "schedule" in plain.warnings[0] and not called.warnings


def test_global_randomness_draws_a_warning_and_an_exit_is_an_error():
    noisy = jb.arm()(lambda model: jb.Recipe(model, optax.sgd(np.random.rand() * random.random())))
    from_numpy, from_python = JaxEvaluator(TINY).arm_facts(noisy, {}).warnings
    assert "NumPy" in from_numpy and "Python" in from_python
    with pytest.raises(jb.JbenchError, match=r"sys\.exit\(0\)"):
        JaxEvaluator(TINY).prepare(jb.arm()(lambda model: sys.exit(0)))
