"""Batches that fill a device, what is said of their speed, schedules in wrappers, and ladders of sizes."""

import time
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from msgspec import structs
from support import LINE, LR, capped, cli, quick_idea, write

import jbench as jb
from jbench.execution import dispatch, jobs
from jbench.execution.scripts.evaluator import ScriptEvaluator
from jbench.execution.segments import Segments
from jbench.execution.sweeps import JaxEvaluator
from jbench.experiment import grid
from jbench.plugins import command_lines
from jbench.plugins.assembly import assembled
from jbench.plugins.experiments import Experiment
from jbench.reporting import throughput
from jbench.training import schedules
from jbench.training.adamw import trapezoid

WIDE = jb.Plan("accelerator")


@pytest.fixture
def chunks(monkeypatch):
    """The arm, the kind and the width of every chunk that trains. Each takes a second."""
    seen, call = [], jobs.CompiledJob.__call__

    def watched(compiled, seeds, *more):
        if compiled.job.trains:
            seen.append((compiled.job.arm.arm.name, len(seeds)))
        return call(compiled, seeds, *more)

    monkeypatch.setattr(jobs.CompiledJob, "__call__", watched)
    monkeypatch.setattr(Segments, "seconds", 1.0)
    return seen


def test_a_round_of_all_seeds_is_one_chunk_and_the_report_has_its_rates(chunks):
    report = jb.benchmark(jb.Idea(LINE, capped), protocol="independent", plan=WIDE, cache=False)
    assert sorted(chunks) == [("adam", 56)] * 3 + [("capped", 56)] * 3
    (row,) = report.findings.rows
    idea = row.details.idea
    assert (idea.runs_per_second, idea.flops_per_second) == pytest.approx((56, 56 * idea.flops))
    assert row.details.budget.peak_memory_bytes > 2**26 and "idea 56 runs/s" in str(report)

    def advice(protocol="independent", flops=idea.flops, **reproduce):
        details = structs.replace(
            row.details,
            protocol=protocol,
            baseline=structs.replace(row.details.baseline, flops=flops),
            reproduce=structs.replace(row.details.reproduce, **reproduce),
        )
        return throughput.advice([row._replace(details=details)])

    few = {"chunk": {"baseline": 8}}
    assert "--protocol independent" in advice("lean", **few) and "--precision bfloat16" in advice(flops=1e12)
    assert advice() == advice("lean", plan="cpu", **few) == advice("lean", 1e13, precision="bfloat16", **few) == ""


def test_seconds_do_not_depend_on_how_full_a_chunk_is_and_a_speedup_compares_one_width(chunks):
    evaluator, setting = JaxEvaluator(LINE, WIDE), {"lr": 0.01}
    full, few = (evaluator.evaluate(jb.adam, [(setting, seed) for seed in range(n)]) for n in (8, 2))
    assert {*full.seconds, *few.seconds} == {1 / 8}
    studied = type("Studied", (), {"arm": jb.adam, "picks": [setting], "runs": [(setting, 0)], "results": few})
    assert [grid._seconds_at(width, evaluator, studied) for width in (8, None, 56)] == pytest.approx(
        [1 / 8, 1 / 8, 1 / 56]
    )
    assert [width for _, width in chunks] == [8, 8, 56]


@pytest.mark.slow
def test_a_long_run_on_a_device_gives_up_each_state_and_keeps_its_scores():
    long = replace(LINE, steps=2000)
    wide, narrow = (jb.sweep(long, jb.adam, [{"lr": 0.01}], [0, 1], chunk=2, plan=plan) for plan in (WIDE, None))
    np.testing.assert_allclose(wide.test, narrow.test, rtol=1e-5)
    evaluator = JaxEvaluator(long, WIDE)
    call = evaluator.job(evaluator.traced(jb.adam, {"lr": 0.01}), "scores").calls(2)["advance"]
    text = call.program.lower(dispatch.Chunking(2, WIDE.devices), *call[1:]).as_text()
    assert "tf.aliasing_output" in text or "jax.buffer_donor" in text


def test_a_first_call_is_neither_the_pace_of_the_rest_nor_billed_to_its_arm(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr("jbench.execution.scripts.worker._called", set())

    @jb.script
    def compiles(seed):
        now[0] += 1 if now[0] else 100
        return {"validation": seed, "test": seed}

    evaluator = ScriptEvaluator(jb.ScriptTrack("toy"))
    evaluator.evaluate(compiles, [({}, 0)])
    assert evaluator.seconds_a_run(compiles) is None
    assert evaluator.evaluate(compiles, [({}, 0), ({}, 1)]).seconds.tolist() == [1, 1]
    assert evaluator.seconds_a_run(compiles) == 1
    evaluator.close()


def twice(inner):
    def update(grads, state, params):
        return inner.update(grads, inner.update(grads, state, params)[1], params)

    return optax.GradientTransformation(inner.init, update)


def restarted(inner):
    def update(grads, state, params):
        own = optax.tree.where(state[0] % 10 == 0, inner.init(params), state[1])
        updates, own = inner.update(grads, own, params)
        return updates, (state[0] + 1, own)

    return optax.GradientTransformation(lambda params: (jnp.int32(0), inner.init(params)), update)


WRAPPERS = {
    "MultiSteps": (lambda inner: optax.MultiSteps(inner, 4), 10),
    "conditionally_transform": (lambda inner: optax.conditionally_transform(inner, lambda step: step % 2 == 0), 20),
    "conditionally_mask": (lambda inner: optax.conditionally_mask(inner, lambda step: step >= 10), 30),
    "sam": (lambda inner: optax.contrib.sam(inner, optax.sgd(0.01), sync_period=2), 20),
    "twice": (twice, 80),
    "restarted": (restarted, 10),
    "apply_every": (lambda inner: optax.chain(inner, optax.apply_every(4)), 40),
    "apply_if_finite": (lambda inner: optax.apply_if_finite(inner, 3), 40),
}


@jb.arm(lr=LR)
def heir(model, optimizer):
    return jb.Recipe(model, optimizer)


def after_40_steps(optimizer):
    def step(_, carry):
        updates, state = optimizer.update(jnp.ones(()), carry[1], carry[0])
        return carry[0] + updates, state

    return jax.lax.fori_loop(0, 40, step, (jnp.zeros(()), optimizer.init(jnp.zeros(()))))


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_whose_inner_steps_are_not_the_runs_is_found_and_can_be_put_on_schedule(name):
    wrap, inner_steps = WRAPPERS[name]
    wrapped = wrap(optax.sgd(trapezoid(40, 0.1, 0.5)))
    plain, mended = (
        schedules.steps_counted(heir, after_40_steps(each)[1]) for each in (wrapped, jb.on_schedule(wrapped))
    )
    assert plain.tolist() == [inner_steps]
    assert bool(schedules.out_of_step(heir, plain.tolist(), 40)) == (inner_steps != 40)
    assert not schedules.out_of_step(heir, mended.tolist(), 40)


@pytest.mark.parametrize("sgd", [optax.sgd, optax.inject_hyperparams(optax.sgd)])
def test_accumulation_on_schedule_takes_the_rate_of_every_fourth_step(sgd):
    weight, _ = after_40_steps(jb.on_schedule(optax.MultiSteps(sgd(lambda step: 1.0 * step), 4)))
    assert weight == -sum(range(3, 40, 4))


def test_the_engine_warns_of_a_schedule_that_was_cut_short():
    @jb.arm(lr=LR)
    def accumulated(model, optimizer):
        return jb.Recipe(model, optax.MultiSteps(optimizer, 4))

    evaluator = JaxEvaluator(replace(LINE, baseline=jb.adamw))
    evaluator.evaluate(accumulated, [({"lr": 0.01}, 0)])
    (warning,) = evaluator.arm_facts(accumulated, {"lr": 0.01}).warnings
    assert isinstance(warning, jb.errors.Serious) and "12 steps" in warning and "step 3," in warning


LADDER = """
import jbench as jb
from learners import ONE, BASELINE, learner
from dataclasses import replace

def make(width=1, depth=1):
    return replace(ONE, notes=(f"{width} by {depth}",))
"""


def test_options_that_move_together_are_one_condition(blank_figures):
    track = write("ladder.py", LADDER)
    idea = write("idea.py", LADDER + "idea = jb.Idea(ONE, learner('a'), BASELINE)")
    typed = command_lines.parse({"idea": idea, "track": track, "over": ["track.width, track.depth=128:4,64:2"]})
    given = Experiment(ideas=[idea], tracks=[track], over={("track.width", "track.depth"): [(128, 4), (64, 2)]})
    assert command_lines.flags_of(typed) == command_lines.flags_of(given)
    with assembled(given) as entries:
        assert [entry.track.notes for entry in entries] == [("64 by 2",), ("128 by 4",)]
        assert len({entry.track.name for entry in entries}) == 1
    report = jb.benchmark(idea, track=track, over={"track.width,budget": ["64:1", "128:2"]}, out="out")
    assert [row.result.at for row in report.findings.rows] == [
        {"track.width,budget": each} for each in ("64:1", "128:2")
    ]
    assert list(report.findings.overall[0].trend) == ["track.width,budget"]
    cli("verify", "out")


@pytest.mark.parametrize(
    ("over", "complaint"),
    [(["a,b=1,2"], "colon"), (["a,b=1:2:3"], "colon"), (["a,b=1:"], "colon"), (["a,b=1:2", "b=3"], "b twice")],
)
def test_a_ladder_with_a_missing_or_a_second_value_is_refused(over, complaint):
    assert complaint in cli("run", quick_idea(), *(f"--over={each}" for each in over), code=2).output
