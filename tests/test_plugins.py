"""The small built-in tracks against outside checks, and their ideas, whole and broken on purpose."""

import ast
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jbench.ideas import contraction, gated_lift, koopman, rotational, tangent
from jbench.tracks import dynamics, tabular, tangent_surface
from scipy.integrate import solve_ivp
from sklearn.datasets import make_friedman1
from support import ROOT, few_of

import jbench as jb
from jbench.execution.sweeps import JaxEvaluator
from jbench.plugins import loading
from jbench.plugins.catalogue import catalogue

KEY = jax.random.key(0)
TRACKS = ["dynamics", "mnist1d", "sequence", "tabular", "tangent_surface", "vision"]
IDEAS = {
    "contraction": contraction,
    "gated_lift": gated_lift,
    "koopman": koopman,
    "rotational": rotational,
    "tangent": tangent,
}
VARIANTS = [f"{name}:{variant}" for name, module in IDEAS.items() for variant in module.variants]
# The others are trained below, or differ from one that is only in sizes, numbers or the baseline.
TRACED = [
    "contraction:sampled",
    "contraction:adding",
    "contraction:digits",
    "gated_lift:differences",
    "gated_lift:closure",
    "gated_lift:selective",
    "koopman:matched",
    "koopman:rollout",
    "koopman:digits",
    "rotational:arnoldi",
    "rotational:vision",
    "tangent:equivariant",
    "tangent:flop_matched",
]


def test_all_are_listed_and_can_be_loaded():
    listed = catalogue()
    assert {*TRACKS} <= {track["name"] for track in listed["tracks"]}
    assert {*VARIANTS} <= {name for idea in listed["ideas"] for name in idea["variants"]}
    assert not [each for each in listed["ideas"] + listed["tracks"] if "cannot be loaded" in each["description"]]


@pytest.mark.parametrize("name", IDEAS)
def test_every_variant_has_a_track_and_probes_and_inherits_from_the_baseline(name):
    for idea in [jb.load_idea(name), *IDEAS[name].variants.values()]:
        assert idea.description and len(idea.probes) >= 2 and jb.load_track(idea.track).epochs > 0
        assert idea.candidate.inherits and (idea.baseline is None or idea.baseline.inherits)


@pytest.mark.parametrize("path", [*ROOT.glob("ideas/*.py"), *ROOT.glob("tracks/*.py")], ids=lambda path: path.stem)
def test_a_plug_in_uses_the_public_api_alone(path):
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("jbench")]
    assert {node.module for node in imports} <= {"jbench"}
    assert {alias.name for node in imports for alias in node.names} <= set(jb.__all__)


# The ideas below train on the others.
@pytest.mark.parametrize("name", few_of(TRACKS, always=["tabular"]))
def test_a_track_can_be_learned_and_leaves_room(name):
    evaluator, run = JaxEvaluator(jb.load_track(name), jb.Plan(chunk=1)), [({"lr": 0.02}, 0), ({"lr": 0.01}, 1)]
    score, constant = evaluator.evaluate(jb.adam, run).test.mean(), evaluator.constant(jb.adam, run).mean()
    assert 1e-5 < score < constant / 2 if evaluator.lower_is_better else 5 * constant < score < 1
    if name == "sequence":
        assert constant == pytest.approx(1 / 6, rel=0.15) and score < constant / 5
    if name == "vision":
        assert score >= 0.97


@pytest.mark.parametrize("name", TRACKS)
def test_a_tracks_sizes_noise_and_metric_can_be_set(name):
    metric = "mae" if jb.load_track(name).lower_is_better else "cross_entropy"
    quiet, noisy = (jb.load_track(f"{name}:n_train=30,n_test=10", noise=noise, metric=metric) for noise in (0, 0.5))
    splits = jax.device_get(jax.jit(lambda key: [quiet.data(key), noisy.data(key)])(KEY))
    assert [len(y) for _, y in splits[0]] == [30, 10, 10] and noisy.metric_name in ("absolute error", "cross entropy")
    assert any((a != b).any() for a, b in zip(splits[0].train, splits[1].train, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", TRACED)
def test_a_variant_and_its_probes_trace_on_its_track(name):
    idea = jb.load_idea(name)
    evaluator, baseline = JaxEvaluator(jb.load_track(idea.track)), idea.baseline or jb.adam
    facts = evaluator.arm_facts(idea.candidate, idea.candidate.middle())
    assert evaluator.fingerprint(idea.candidate, idea.probes) and facts.flops > 0
    if name.endswith("matched"):
        cost = "flops" if "flop" in name else "parameters"
        theirs = getattr(evaluator.arm_facts(baseline, baseline.middle()), cost)
        assert getattr(facts, cost) == pytest.approx(theirs, rel=0.1)


def test_tabular_is_scikit_learns_friedman_and_scores_as_reported():
    x, y = make_friedman1(50, random_state=0)
    np.testing.assert_allclose(tabular.friedman(x), y, rtol=1e-5)
    scores = jb.sweep("tabular", jb.adam, [{"lr": lr} for lr in (1e-3, 3e-3, 1e-2, 3e-2)], range(16)).test.mean(1)
    np.testing.assert_allclose(scores, [123, 17.2, 12.0, 7.8], rtol=0.12)


def test_the_pendulum_agrees_with_scipy_and_copying_does_not_solve_it():
    def slope(t, s):
        return [s[1], -dynamics.GRAVITY * np.sin(s[0]) - dynamics.DAMPING * s[1] + 0.7]

    expected = solve_ivp(slope, (0, 16 * dynamics.DT), [2.0, 1.0], rtol=1e-10, atol=1e-10).y[:, -1]
    np.testing.assert_allclose(dynamics.trajectory(jnp.array([2.0, 1.0]), jnp.full(16, 0.7))[-1], expected, atol=1e-4)
    x, y = jax.device_get(jax.jit(dynamics.track.data)(KEY).test)
    assert np.mean((x[:, -1, :2] - y) ** 2) > 20 * 1.5e-3


def test_the_true_dynamics_roll_out_to_the_target():
    track = jb.load_track("dynamics:metric=rollout")
    x, y = jax.device_get(jax.jit(track.data)(KEY).test)
    assert not x[:, 16:, :2].any()
    np.testing.assert_allclose(
        track.predict(lambda w: jax.vmap(dynamics.advance)(w[:, -1, :2], w[:, -1, 2]), x), y, atol=1e-3
    )


@pytest.mark.parametrize("surface", tangent_surface.SURFACES)
def test_patches_lie_on_the_surface_and_targets_are_tangent(surface):
    x, y = jax.device_get(jax.jit(jb.load_track("tangent_surface", surface=surface).data)(KEY).train)
    assert np.abs(np.sum(x[:, 0, 3:6] * y, -1)).max() < 1e-5 < np.abs(y).mean()
    f = tangent_surface.SURFACES[surface]
    assert abs(jax.jit(lambda point: f(tangent_surface.settle(f, point)[0]))(np.float32([0.9, 0.7, 0.6]))) < 1e-5


def confirmed(name, lr=0.01, **axes):
    """Whether each probe holds after one run on a small cut of the idea's track."""
    idea = jb.load_idea(name)
    track, arm = jb.load_track(idea.track, n_train=256, n_test=32), idea.candidate.over(lr=[lr], **axes)
    evaluator = JaxEvaluator(replace(track, batch_size=32), jb.Plan(chunk=1))
    measured = evaluator.probe(arm, [(arm.middle(), 0)], idea.probes)
    return [
        all(bound.holds(values[value])[0, -1] for value, bound in probe.bounds.items())
        for probe, values in zip(idea.probes, measured, strict=True)
    ]


MAIN = ["koopman", "contraction", "tangent", "gated_lift"]


@pytest.mark.parametrize("name", few_of([*MAIN, "tangent:equivariant", "gated_lift:selective"], always=["tangent"]))
def test_an_ideas_predictions_hold(name):
    assert confirmed(name) == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rotational", "rotational:arnoldi"])
def test_the_rotations_signature_holds(name):
    assert confirmed(name, lr=0.003)[0]


@pytest.mark.slow
def test_a_rotation_along_the_gradient_is_not_confirmed(monkeypatch):
    monkeypatch.setattr(rotational, "skew", lambda g, u: g)
    assert confirmed("rotational", lr=0.001) == [False, False]


@pytest.mark.slow
def test_euler_in_place_of_cayley_and_no_coupling_are_not_confirmed(monkeypatch):
    monkeypatch.setattr(koopman, "cayley", lambda generator, h, blocks: jnp.eye(len(generator)) + h * generator)
    assert confirmed("koopman", coupling=[0.0], features=[16]) == [False, False]


@pytest.mark.slow
def test_a_layer_that_outgrows_its_gains_and_no_penalty_are_not_confirmed(monkeypatch):
    step = contraction.RoutedCell.step
    monkeypatch.setattr(contraction.RoutedCell, "step", lambda cell, h, x, key: step(cell, h, x, key) + 1.3 * h)
    assert confirmed("contraction", lr=1e-4, weight=[0.0]) == [False, False]


@pytest.mark.slow
def test_projecting_on_a_fixed_plane_is_not_confirmed(monkeypatch):
    monkeypatch.setattr(tangent, "project", lambda v, normal, strength=1: v.at[..., 2].set(0))
    assert confirmed("tangent") == [False, False]


@pytest.mark.slow
def test_a_quadratic_proxy_and_a_shut_gate_are_not_confirmed(monkeypatch):
    monkeypatch.setattr(gated_lift, "cubic_proxy", lambda x: gated_lift.size(gated_lift.monomials(x, 2)))
    assert confirmed("gated_lift", threshold=[1.0]) == [False, False]


def test_the_rotated_flow_has_complex_eigenvalues_in_a_round_bowl():
    flow = rotational.field(lambda w: w @ w / 2, jnp.zeros(3), 0.6, jnp.array([0.0, 1, 0]))
    values = jax.jit(lambda w: jb.probes.ritz_values(flow, w, KEY))(np.float32([1, 0, 0]))
    assert np.abs(values.imag).max() == pytest.approx(0.6, rel=1e-3)


@pytest.mark.parametrize(("lr", "kept"), [(0.1, True), (1.99, False)])
def test_the_controller_shrinks_alpha_only_where_the_step_is_unstable(lr, kept):
    optimizer, w = rotational.controlled(lr, 0.6, bound=1.0), jnp.array([1.0, 0, 0])
    state = optimizer.init(w)._replace(inner=rotational.RotationState(jnp.array([0.0, 1, 0]), jnp.zeros(3)))
    update = jax.jit(partial(optimizer.update, value_fn=lambda w: w @ w / 2))
    assert update(w, state, w)[1].alpha == pytest.approx(0.6 if kept else 0.3)


def test_the_transformations_agree_with_numpy_outside_the_engine():
    rng = np.random.default_rng(0)
    matrix, offsets, values, weights = (
        rng.normal(size=(5, 5)),
        rng.normal(size=(9, 3)),
        rng.normal(size=(9, 2)),
        rng.random((9, 1)),
    )
    g, eye = np.asarray(jax.jit(lambda a: koopman.lifted(a, 4))(matrix)), np.eye(20)
    np.testing.assert_allclose(g, -g.T)
    cayley = jax.jit(lambda g: koopman.cayley(g, 0.5, 4))(g)
    np.testing.assert_allclose(cayley, np.linalg.solve(eye - g / 4, eye + g / 4), atol=1e-5)
    assert jax.jit(contraction.spectral_gain)(matrix) == pytest.approx(np.linalg.norm(matrix, 2), rel=1e-4)
    expected = np.linalg.lstsq(offsets * weights**0.5, values * weights**0.5)[0]
    found = jax.jit(tangent.least_squares_jacobian)(offsets, values, weights, 0)
    np.testing.assert_allclose(found, expected, atol=1e-4)
    optimizer, w = optax.chain(rotational.rotate(0.5), optax.sgd(1.0)), jnp.zeros(2)
    state = optimizer.update(jnp.array([1.0, 1]), optimizer.init(w))[1]
    np.testing.assert_allclose(optimizer.update(jnp.array([2.0, 0]), state)[0], [-2, -1])


def test_an_installed_package_offers_plug_ins(tmp_path, monkeypatch):
    (info := tmp_path / "offer-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: offer\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[jbench.tracks]\ntiny = support:TINY\n[jbench.ideas]\nmine = offered\n")
    (tmp_path / "offered.py").write_text("import jbench as jb\nidea = jb.Idea('tiny', jb.adam)")
    monkeypatch.syspath_prepend(tmp_path)
    assert "mine" in loading.names("ideas") and jb.load_track(jb.load_idea("mine").track).epochs == 6
