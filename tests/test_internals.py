"""jbench knows some of JAX's primitives by name. These fail when JAX renames one, which nothing else would show."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from support import ROOT

from jbench.core import sign_flips
from jbench.stats import verdicts
from jbench.xla import jaxprs, rewrites
from jbench.xla.tracing import trace

MATRICES = jax.ShapeDtypeStruct((3, 4, 4), np.float32)
LINALG = {
    **{name: getattr(jnp.linalg, name) for name in ("cholesky", "qr", "eigh", "svd", "eig", "inv")},
    "schur": lax.linalg.schur,
    "triangular_solve": lambda a: lax.linalg.triangular_solve(a, a),
}


def lapack_calls(function):
    """The types that each call of LAPACK is given, in the program for a CPU."""
    text = jax.jit(function).trace(MATRICES).lower(lowering_platforms=("cpu",)).as_text()
    return [line.rpartition(" : ")[2] for line in text.splitlines() if "@lapack_" in line]


@pytest.mark.parametrize("name", LINALG)
def test_no_batch_of_matrices_reaches_lapack(name):
    assert any("3x4x4" in call for call in lapack_calls(LINALG[name]))
    rewritten = lapack_calls(rewrites.for_cpu(LINALG[name]))
    assert rewritten and not any("3x4x4" in call for call in rewritten)


@pytest.mark.parametrize("callback", [jax.pure_callback, io_callback])
def test_a_call_into_python_is_seen_and_a_print_is_not(callback):
    assert jaxprs.calls_python(trace(jax.jit(lambda a: callback(np.sin, MATRICES, a)), MATRICES).jaxpr)
    assert not jaxprs.calls_python(trace(lambda a: jax.debug.print("{}", a), MATRICES).jaxpr)


def test_data_inside_a_jit_comes_out_as_a_constant():
    data = np.ones(2**16, np.float32)
    traced = trace(jax.jit(lambda i: jnp.asarray(data)[i]), jnp.int32(0))
    assert [each.size for each in traced.constants] == [data.size]


def test_what_depends_on_what_is_followed_through_a_jit():
    assert jaxprs.depends(trace(jax.jit(lambda a, b: (2 * a, 2 * b)), 1.0, 1.0).jaxpr, [True, False]) == [True, False]


def test_flops_know_matmuls_convolutions_and_told_repeats():
    def looped(a):
        with jaxprs.repeats(5):
            return lax.while_loop(lambda a: a[0, 0, 0] < 1, lambda a: a @ a, a)

    assert jaxprs.flops(trace(looped, MATRICES).jaxpr) == 5 * 3 * 2 * 4**3
    assert jaxprs.flops(trace(lambda a: lax.conv(a, a, (1,), "VALID"), MATRICES).jaxpr) == 2 * 9 * 16


def test_only_the_hosts_use_jaxs_private_modules():
    assert {path.name for path in ROOT.glob("jbench/**/*.py") if b"jax._src" in path.read_bytes()} <= {"hosts.py"}


def test_the_core_and_the_wording_agree_on_the_sizes_of_the_test():
    assert all(getattr(sign_flips, name) == getattr(verdicts, name) for name in ("ALPHA", "EXACT_PAIRS", "DRAWS"))
