"""What can be checked of a GPU or a TPU without one: that the programs lower, and at which precision."""

import os
import socket
from importlib.util import find_spec
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jbench.tracks import SUITES
from support import TINY, few_of, idea_file, start

import jbench as jb
from jbench.execution.plans import chunk_for
from jbench.execution.sweeps import JaxEvaluator
from jbench.plugins.loading import built_in

PLATFORMS = ("cuda", "tpu")


def lowered(function, *arguments, platform="cuda"):
    traced = jax.jit(function).trace(*(arguments or function.arguments))
    return traced.lower(lowering_platforms=(platform,)).as_text()


def assert_lowers(track, arm, probes=()):
    if track in SUITES["tables"] and not find_spec("shapiq"):
        pytest.skip("The extra `data` is not installed.")
    if track == "images" and not os.path.isdir(os.environ["JBENCH_FASHION_MNIST"]):
        pytest.skip("Fashion-MNIST is not on this machine.")
    traced = JaxEvaluator(jb.load_track(track)).traced(arm, arm.middle())
    programs = [traced.source.own, traced.start, traced.whole, *([traced.measuring(probes)] if probes else [])]
    for program, platform in product(programs, PLATFORMS):
        assert "stablehlo" in lowered(program, platform=platform)


# A transformer, a recurrent net with a solver, and probes that need eigenvalues.
@pytest.mark.parametrize("name", few_of(built_in("ideas"), always=["rotational"]))
def test_an_idea_with_its_track_and_probes_lowers_for_cuda_and_tpu(name):
    idea = jb.load_idea(name)
    assert_lowers(idea.track, idea.candidate, idea.probes)


@pytest.mark.parametrize("name", few_of(built_in("tracks"), always=["vision"]))
def test_a_track_lowers_for_cuda_and_tpu(name):
    assert_lowers(name, jb.adam)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_the_permutation_test_and_the_probes_that_need_eigenvalues_lower(platform):
    def measure(x):
        key = jax.random.key(0)
        spectra = jb.probes.spectrum(jnp.sin, x), jb.probes.ritz_values(jnp.sin, x, key)
        return spectra, jb.probes.sharpness(jb.probes.norm, x, key), jb.probes.leakage(x, x[:, None])

    assert "stablehlo" in lowered(measure, jnp.ones(4), platform=platform)
    for pairs in (8, 64):
        assert "stablehlo" in lowered(jb.permutation_test, jnp.ones(pairs), platform=platform)


def test_the_permutation_test_needs_no_cpu_back_end(monkeypatch):
    devices = jax.local_devices

    def without_cpu(backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return devices()

    monkeypatch.setattr(jax, "local_devices", without_cpu)
    assert jb.permutation_test([1.0, 2, 3, 4, 5, 6]) == 2 / 64


@pytest.mark.parametrize("seeds", [256, 300, 1000, 4096, 10_000])
def test_the_plan_compiles_three_shapes_an_arm_and_wastes_under_a_fifth(seeds):
    """The batches are a pilot's, and then the seeds' trials: all at once under studies, and in waves under lean."""
    waves = np.diff([0, *(2**power for power in range(1, seeds.bit_length())), seeds])
    for batches in ([56, 16, 8, 5 * seeds], [7, 2, *(3 * waves[waves > 0]).tolist()]):
        shapes, slots = [], 0
        for runs in batches:
            shapes.append(chunk := chunk_for(runs, sorted(set(shapes))))
            slots += -(-runs // chunk) * chunk
        assert len(set(shapes)) <= 3 and sum(batches) > 0.8 * slots


@pytest.mark.slow
def test_an_error_on_one_host_ends_the_other_with_its_message():
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = ("--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--processes", 2)
    idea = idea_file(top="import jax\nif jax.process_index() == 1:\n    raise OSError('The disk is gone.')")
    hosts = [start("run", idea, *job, "--process-id", i) for i in range(2)]
    try:
        errors = [host.communicate(timeout=100)[1] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [2, 2] and all("The disk is gone." in each for each in errors)


def test_training_on_an_accelerator_is_in_float32_unless_jax_is_told_otherwise(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    for told, stated, in_program in ((None, "float32", "HIGHEST"), ("bfloat16", "default", "DEFAULT")):
        with jax.default_matmul_precision(told):
            evaluator = JaxEvaluator(TINY)
            matmuls = [
                line
                for line in lowered(evaluator.traced(jb.adam, {"lr": 0.1}).whole).splitlines()
                if "dot_general" in line
            ]
            assert (
                evaluator.task_facts().precision == stated and matmuls and all(in_program in line for line in matmuls)
            )
