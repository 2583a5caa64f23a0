"""Does PPO learn CartPole faster with normalised observations? rejax is used as it is installed.

The score is the mean return along training, since the last one soon sits at the ceiling of 500.
"""

from functools import partial

from rejax import PPO
from rejax.evaluate import evaluate as play

import jbench as jb

STEPS, EVALUATIONS = 8192, 4


def train(key, lr, budget, normalize):
    steps = round(budget * STEPS)
    ppo = PPO.create(
        env="CartPole-v1",
        agent_kwargs={"hidden_layer_sizes": (16,)},
        total_timesteps=steps,
        eval_freq=steps // EVALUATIONS,
        num_envs=8,
        num_steps=64,
        num_epochs=2,
        num_minibatches=4,
        normalize_observations=normalize,
    )
    state, returns = ppo.replace(learning_rate=lr, eval_callback=evaluate).train(key)
    return {"score": returns[1:].mean(), "validation_curve": returns, "actor": state.actor_ts.params}


def evaluate(ppo, state, key):
    """Eight episodes, where rejax's own evaluation plays 128 and would take longer than the training."""
    return play(ppo.make_act(state), key, ppo.env, ppo.env_params, 8, 500)[1].mean()


LR = jb.log_range(1e-3, 1e-1)
plain = jb.pure(partial(train, normalize=False), name="plain", lr=LR)
normalized = jb.pure(partial(train, normalize=True), name="normalized", lr=LR)
idea = jb.Idea(jb.ScriptTrack("cartpole", lower_is_better=False, metric="mean return"), normalized, baseline=plain)
