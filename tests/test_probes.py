"""The toolbox, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg, optimize

import jbench as jb
from jbench import probes

KEY = jax.random.key(0)
SPIRAL = jnp.array([[0.6, -0.8, 0], [0.8, 0.6, 0], [0, 0, 0.5]]) * 1.1
ONES = jnp.ones(3)


def spiral(x):
    return SPIRAL @ x


def test_jacobian_spectrum_and_rayleigh_quotient():
    point = {"a": jnp.array(2.0), "b": jnp.array(3.0)}
    np.testing.assert_allclose(probes.jacobian(lambda p: (p["a"] * p["b"], p["a"] ** 2), point), [[3, 2], [4, 0]])
    np.testing.assert_allclose(
        np.sort_complex(probes.spectrum(spiral, ONES)[:2]), [0.66 - 0.88j, 0.66 + 0.88j], rtol=1e-5
    )
    assert probes.rayleigh_quotient(spiral, ONES, jnp.array([2.0, 0, 0])) == pytest.approx(0.66)


@pytest.mark.parametrize(("f", "radius"), [(spiral, 1.1), (lambda x: 2 * x, 2), (lambda x: 0 * x, 0)])
def test_arnoldi_where_the_krylov_space_closes(f, radius):
    assert jax.jit(lambda x: probes.spectral_radius(f, x, KEY))(ONES) == pytest.approx(radius, rel=1e-5)


def test_arnoldi_and_sharpness_agree_with_the_full_matrices_of_a_small_model():
    model, x = jb.models.MLP(hidden=(12,), activation=jnp.tanh), jax.random.normal(KEY, (30, 4))
    w = jax.jit(model.init)(KEY, x)

    def loss(w):
        return jnp.mean((model.apply(w, x) - jnp.sin(x[:, :1])) ** 2)

    def step(w):
        return jax.tree.map(lambda w, g: w - 0.9 * g, w, jax.grad(loss)(w))

    values = np.linalg.eigvals(jax.jit(lambda w: probes.jacobian(step, w))(w))
    assert len(values) == 73
    assert jax.jit(lambda w: probes.spectral_radius(step, w, KEY, 25))(w) == pytest.approx(
        np.abs(values).max(), rel=1e-3
    )
    assert jax.jit(lambda w: probes.sharpness(loss, w, KEY, 25))(w) == pytest.approx(
        (1 - values.real.min()) / 0.9, rel=1e-3
    )


def test_arnoldi_needs_no_matrix():
    gains = np.linspace(0, 1, 200_000, dtype=np.float32)
    gains[7] = -3
    radius = jax.jit(lambda gains: probes.spectral_radius(lambda x: gains * x, gains, KEY, 12))(gains)
    assert radius == pytest.approx(3, rel=1e-3)


def test_norm_ratio_and_scaling_exponent():
    assert probes.norm_ratio(spiral, jnp.array([1.0, 2, 0]), 10) == pytest.approx(1.1**10, rel=1e-5)
    assert probes.scaling_exponent(lambda x: x**2 * x[0] ** 0.5, ONES + 1) == pytest.approx(2.5)


def test_the_logistic_maps_lyapunov_exponent_is_log_2():
    with jax.enable_x64(True):
        path = lambda x, _: 4 * x * (1 - x), jnp.array([0.3]), jnp.zeros(5000), KEY
        assert probes.lyapunov_exponent(*path) == pytest.approx(np.log(2), rel=0.01)
        assert probes.separation_slope(*path, gap=1e-9) == pytest.approx(np.log(2), rel=0.01)


def test_leakage_and_equivariance_error():
    assert probes.leakage(jnp.array([3.0, 4, 12]), jnp.array([[1.0, 1], [0, 2], [0, 0]])) == pytest.approx(12)
    assert probes.equivariance_error(jnp.sin, ONES, jnp.negative, jnp.negative) == 0
    assert probes.equivariance_error(jnp.sin, ONES, jnp.negative) == pytest.approx(2)


@pytest.mark.slow
@pytest.mark.parametrize(("lr", "heat"), [(0.02, 1), (0.3, 1), (0.02, 2)])
def test_the_fluctuation_response_residual_of_a_noisy_quadratic(lr, heat):
    hessian, mobility = np.diag([1.0, 2.0]), np.array([[1, -0.6], [0.6, 1]])

    def step(w, force, key):
        return w - lr * mobility @ (hessian @ w - force) + (2 * lr * heat) ** 0.5 * jax.random.normal(key, (2,))

    covariance = linalg.solve_discrete_lyapunov(np.eye(2) - lr * mobility @ hessian, 2 * lr * heat * np.eye(2))
    expected = linalg.norm(covariance - linalg.inv(hessian)) / linalg.norm(linalg.inv(hessian))
    residual = jax.jit(lambda key: probes.fluctuation_response(step, jnp.zeros(2), key, 1.0, 400_000))(KEY)
    assert residual == pytest.approx(expected, abs=0.04)


def test_the_eigenvalues_that_a_tpu_computes_agree_with_lapack():
    rng = np.random.default_rng(0)
    cycle, triangular = np.roll(np.eye(12), 1, 0), np.triu(rng.normal(size=(12, 12)))
    by_qr = jax.jit(probes._eigenvalues_by_qr)
    for matrix in (*rng.normal(size=(20, 12, 12)), cycle, triangular, np.zeros((12, 12)), np.kron(np.eye(4), SPIRAL)):
        distances = np.abs(np.asarray(by_qr(matrix))[:, None] - linalg.eigvals(matrix))
        assert distances[optimize.linear_sum_assignment(distances)].max() < 1e-3
    assert np.isnan(by_qr(np.full((12, 12), np.nan))).all()
