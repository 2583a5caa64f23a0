"""The speed and memory of the core and of pure arms, for docs/performance.md.

usage: pip install -e ".[examples,benchmarks]" && python benchmarks/pure_speed.py

Each measurement is a process of its own, with an empty cache folder.
"""

import json
import os
import resource
import runpy
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from common import ROOT, answer, publish, table

SEEDS, LOW, HIGH = 16, 1e-3, 1.0
OPTUNA_TRIALS = 42


def pinn(adaptive: bool) -> Callable[..., Any]:
    import plain_pinn

    return lambda key, lr: plain_pinn.make_train(plain_pinn.CONFIG | {"ADAPTIVE": adaptive, "LR": lr})(key)


def timed(call: Callable[[], Any]) -> float:
    import jax

    began = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - began


def warm() -> dict[str, float]:
    """`core.experiment`, and a vmap over as many seeds and rates. They take turns, and the best of five counts."""
    import jax
    import jax.numpy as jnp

    from jbench import core

    arms, keys = (pinn(False), pinn(True)), jax.random.split(jax.random.key(0), SEEDS)
    ours = jax.jit(lambda keys: core.experiment(*arms, {"lr": core.log_range(LOW, HIGH)}, keys))
    rates = jnp.tile(jnp.geomspace(LOW, HIGH, 21), (SEEDS, 1))

    def batch(arm: Callable[..., Any], keys: Any, rates: Any) -> Any:
        return jax.vmap(jax.vmap(arm, (None, 0)))(keys, rates)

    @jax.jit
    def at_once(keys: Any, rates: Any) -> Any:
        return [batch(arm, keys, rates) for arm in arms]

    @jax.jit
    def in_rounds(keys: Any, rates: Any) -> Any:
        return [jax.lax.map(partial(batch, arm, keys), jnp.stack(jnp.split(rates, 3, axis=1))) for arm in arms]

    calls = {
        "ours": partial(ours, keys),
        "rounds": partial(in_rounds, keys, rates),
        "once": partial(at_once, keys, rates),
    }
    turns = [{name: timed(call) for name, call in calls.items()} for _ in range(6)][1:]
    return {name: min(turn[name] for turn in turns) for name in calls}


def cold_sketch() -> dict[str, float]:
    import jax
    import plain_experiment

    verdict = jax.jit(lambda keys: plain_experiment.experiment(pinn(False), pinn(True), LOW, HIGH, keys))
    return {"p": float(verdict(jax.random.split(jax.random.key(0), SEEDS))[1])}


def cold_benchmark() -> dict[str, float]:
    import jbench as jb

    baseline, idea = (jb.pure(pinn(each), name=str(each), lr=jb.log_range(LOW, HIGH)) for each in (False, True))
    return {"p": jb.benchmark(idea, SEEDS, baseline=baseline).comparison["p_value"]}


def ppo() -> dict[str, float]:
    """Runs a second, without compilation."""
    import jax
    import optuna

    from jbench.execution.resources import Resources, evaluator_for
    from jbench.experiment.design import Design, tune

    idea = runpy.run_path(str(ROOT / "examples" / "rejax_ppo.py"))["idea"]
    arm, evaluator = idea.baseline, evaluator_for(idea.baseline, idea.track, Resources(cache=False))
    evaluator.evaluate(arm, [(arm.middle(), 0)])
    ours = 8 * 21 / timed(lambda: tune(evaluator, arm, Design(protocol="independent"), 8, arm, "baseline").seeds)

    train = jax.jit(lambda key, lr: arm(key, lr, 1.0)["score"])
    train(jax.random.key(0), 0.01).block_until_ready()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))

    def objective(trial: Any) -> float:
        return float(train(jax.random.key(0), trial.suggest_float("lr", 1e-3, 1e-1, log=True)))

    return {"ours": ours, "theirs": OPTUNA_TRIALS / timed(lambda: study.optimize(objective, OPTUNA_TRIALS))}


def bowl(key: Any, lr: Any) -> Any:
    import jax
    import jax.numpy as jnp

    weights = jax.random.normal(key, (1000,))
    loss = jnp.log10(lr / 0.03) ** 2 + weights.mean()
    return {"validation": loss, "test": loss + weights[0], "weights": weights}


def experiments(seeds: str) -> dict[str, float]:
    import jax

    from jbench import core

    def interval(keys: Any) -> Any:
        result = core.experiment(bowl, bowl, {"lr": core.log_range(LOW, HIGH)}, keys)
        return result.low, result.high, result.p_value

    jax.block_until_ready(jax.jit(jax.vmap(interval))(jax.random.split(jax.random.key(0), (1000, int(seeds)))))
    return {}


def many_seeds(seeds: str) -> dict[str, float]:
    import jbench as jb

    arm = jb.pure(bowl, lr=jb.log_range(LOW, HIGH))
    jb.benchmark(jb.pure(lambda key, lr: bowl(key, 3 * lr), lr=jb.log_range(LOW, HIGH)), int(seeds), baseline=arm)
    return {}


def apart(*words: object) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        began = time.perf_counter()
        found = answer(sys.executable, __file__, *words, env=os.environ | {"JBENCH_CACHE_DIR": cache})
    print(*words, found := found | {"seconds": time.perf_counter() - began}, file=sys.stderr)
    return found


def main() -> None:
    def beside(what: str, ours: float, theirs: float, unit: str) -> list[str]:
        return [what, f"{ours:.3g} {unit}", f"{theirs:.3g} {unit}", f"{ours / theirs:.2f}"]

    def cost(what: str, found: dict[str, float]) -> list[str]:
        return [what, f"{found['seconds']:.0f} s, {found['GiB']:.2f} GiB", "", ""]

    core, rl = apart("warm"), apart("ppo")
    cold = [apart(name)["seconds"] for name in ("cold_benchmark", "cold_sketch")]
    rows = [
        beside("`core.experiment` on the PINN, warm, against three `vmap`s in turn", core["ours"], core["rounds"], "s"),
        beside("the same, against one `vmap` of all the runs", core["ours"], core["once"], "s"),
        beside("`jb.benchmark` on the PINN, cold, against the sketch, with imports", *cold, "s"),
        beside("rejax's PPO, against Optuna", rl["ours"], rl["theirs"], "runs/s"),
        *(
            cost(f"1,000 experiments of {n} seeds on a formula, with intervals", apart("experiments", n))
            for n in (20, 32)
        ),
        *(cost(f"a pure arm's verdict from {n:,} seeds on a formula", apart("many_seeds", n)) for n in (1000, 10_000)),
    ]
    publish("performance.md", "pure", table(["", "jbench", "the other", "ratio"], rows))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measured = globals()[sys.argv[1]](*sys.argv[2:])
        print(json.dumps(measured | {"GiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}))
    else:
        main()
