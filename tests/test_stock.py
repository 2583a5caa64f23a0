import inspect
from dataclasses import replace
from functools import partial
from operator import attrgetter

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib
from support import TINY, all_of, cli_json, write

import jbench as jb
from jbench.plugins import optax_arms
from jbench.training.optimizers import Optimizer, wants_per_example

pytestmark = pytest.mark.usefixtures("blank_figures")

WRAPPERS = ("lookahead", "sam", "mechanize", "split_real_and_imaginary", "scale_by_adam", "scale_by_cocob")
OPTIMIZERS = [
    name
    for name, factory in optax_arms.factories().items()
    if name.removeprefix("contrib.") in WRAPPERS
    or ({"learning_rate", "max_learning_rate"} & {*inspect.signature(factory).parameters} and "linesearch" not in name)
]
KEY = jax.random.key(0)
FIXED = jax.tree.map(np.asarray, TINY.data(KEY))
TRACK = replace(TINY, data=lambda key: FIXED, epochs=30, batch_size=40)


def test_the_scan_is_not_empty():
    assert len(OPTIMIZERS) > 50


RATE = 0.05
BY_HAND = {
    "lookahead": lambda: optax.lookahead(optax.adam(RATE), sync_period=6, slow_step_size=0.5),
    "noisy_sgd": lambda: optax.noisy_sgd(RATE, key=KEY),
    "scale_by_adam": lambda: optax.adam(RATE),
    "scale_by_polyak": lambda: optax.polyak_sgd(RATE),
    "scale_by_rprop": lambda: optax.rprop(RATE),
    "contrib.dpsgd": lambda: contrib.dpsgd(RATE, l2_norm_clip=1.0, noise_multiplier=1.0, key=KEY),
    "contrib.mechanize": lambda: contrib.mechanize(optax.adam(RATE)),
    "contrib.sam": lambda: contrib.sam(
        optax.adam(RATE), optax.chain(contrib.normalize(), optax.sgd(0.05)), opaque_mode=True
    ),
    "contrib.scale_by_cocob": lambda: optax.chain(contrib.scale_by_cocob(), optax.scale(RATE)),
    "contrib.schedule_free": lambda: contrib.schedule_free(optax.adam(RATE, b1=0.0), RATE),
    "contrib.split_real_and_imaginary": lambda: contrib.split_real_and_imaginary(optax.adam(RATE)),
}
START, CURVATURES = np.float32([[1, -2], [0.5, 3]]), np.float32([[1, 3], [0.2, 2]])


def bowl(w):
    return jnp.sum(CURVATURES * w * w) / 2


def steps_down_a_bowl(recipe):
    """Seven steps, since Lookahead and RAdam first differ from plainer rules at the sixth."""
    optimizer, w, steps = Optimizer(recipe), jnp.asarray(START), []
    state = optimizer.init(w, KEY)
    for _ in range(7):
        grads = CURVATURES * w
        step, state = optimizer.update(grads[None] if wants_per_example(state) else grads, state, w, bowl(w), bowl)
        w, steps = w + step, [*steps, step]
    return np.array(steps)


@pytest.mark.parametrize("name", all_of(OPTIMIZERS, slow=["lbfgs"]))
def test_a_name_takes_the_very_steps_of_that_optimizer(name):
    expected = BY_HAND[name]() if name in BY_HAND else attrgetter(name)(optax)(RATE)
    recipe = jb.load_idea(f"optax:{name}").candidate.build(None, lr=RATE, key=KEY)
    with jax.disable_jit():  # So all of them share the same few compiled operations.
        ours, theirs = steps_down_a_bowl(recipe), steps_down_a_bowl(jb.Recipe(None, expected))
    assert np.isfinite(ours).all() and ours.any()
    np.testing.assert_array_equal(ours, theirs)


# One for each thing that an optimizer can ask of the training loop.
@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optax_optimizer_lowers_the_loss(name):
    arm = jb.load_idea(f"optax:{name}").candidate
    rates = np.geomspace(arm.space["lr"].low * 10, arm.space["lr"].high * 10, 13)
    curves = jb.sweep(TRACK, arm, [{"lr": lr} for lr in rates], [0], chunk=1).train_curve[:, 0]
    assert np.nanmin(curves[:, -1]) < 0.9 * curves[0, 0]


def steps_under(name, schedule):
    """The lengths of three steps down a slope."""
    arm = jb.load_idea(f"optax:{name}").candidate
    inherited = {"schedule": schedule} if arm.inherits else {}
    optimizer, w = arm.build(None, lr=0.1, key=KEY, **inherited).optimizer, jnp.ones((2, 2))

    def step(state, _):
        steps, state = optimizer.update(w, state, w)
        return state, jnp.abs(steps).sum()

    return jax.lax.scan(step, optimizer.init(w), length=3)[1]


@pytest.mark.parametrize("name", ["nadam", "nadamw", "sm3", "scale_by_adam"])
def test_an_optimizer_follows_the_baselines_schedule(name):
    ratio = steps_under(name, lambda step: 0.5**step) / steps_under(name, lambda step: 1.0)
    np.testing.assert_allclose(ratio, [1, 0.5, 0.25], rtol=1e-5)


def test_every_optimizer_takes_a_schedule_unless_it_is_made_to_do_without():
    without, w = set(), jnp.ones((2, 2))

    def one_step(arm):
        optimizer = Optimizer(arm.build(None, lr=0.1, key=KEY, schedule=lambda step: 0.5**step))
        state = optimizer.init(w, KEY)
        return optimizer.update(w[None] if wants_per_example(state) else w, state, w, w.sum(), jnp.sum)[0]

    for name in OPTIMIZERS:
        arm = optax_arms.arm(name)
        if arm.inherits:
            assert jax.eval_shape(partial(one_step, arm)).shape == w.shape, name
        else:
            without.add(name.removeprefix("contrib.").removeprefix("scale_by_"))
    averaging = {"schedule_free", "schedule_free_adamw", "schedule_free_sgd"}
    assert without == averaging | {"cocob", "dog", "dowg", "lbfgs", "polyak", "polyak_sgd", "rprop"}


@pytest.mark.parametrize(("name", "reason"), [("clip", "not an optimizer"), ("adamm", "nearest: adam")])
def test_a_refusal_names_its_reason(name, reason):
    with pytest.raises(jb.JbenchError, match=reason):
        jb.load_idea(f"optax:{name}")


@pytest.mark.slow
def test_stock_optimizers_as_idea_and_baseline_with_their_own_arguments():
    track = write("tiny.py", "from support import TINY as track")
    sets = ("--set", "momentum=0.5,0.9", "--set", "baseline.weight_decay=0")
    bench = cli_json("run", "optax:sgd", "--baseline", "optax:adamw", "--track", track, *sets)["bench_report"]
    assert (bench["baseline"]["name"], bench["idea"]["space"]["momentum"]) == ("optax:adamw", [0.5, 0.9])
