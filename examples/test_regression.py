"""A check for your own pytest suite: the optimizer that you ship must keep beating the one it replaced."""

import optax

import jbench as jb


@jb.arm(lr=jb.log_range(1e-4, 1e-1))
def shipped(model, lr):
    return jb.Recipe(model, optax.adam(lr))


@jb.arm(lr=jb.log_range(1e-4, 1e-1))
def replaced(model, lr):
    return jb.Recipe(model, optax.sgd(lr))


def test_the_shipped_optimizer_still_wins():
    report = jb.benchmark(jb.Idea(track="tabular", candidate=shipped, baseline=replaced))
    assert report.practical_verdict == "helps", report
