"""For whoever has an NVIDIA GPU: time jbench beside two peers, check it, and print a table with each target.

    python benchmarks/accelerator.py            # meant to take under 10 minutes
    python benchmarks/accelerator.py --publish  # also rewrite the table in docs/performance.md
    python benchmarks/accelerator.py --toy      # every step at a toy size, which a CPU can try

The peers are gpu_lm.py in each of its modes, and gpu_lm_torch.py. All speeds are compiled at once, each in a process of
its own, and then timed in turn. A missed target is shown, and only a failed check makes the command fail.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Several processes share the card.

import gpu_lm
import jax
import jax.numpy as jnp
import numpy as np
from common import ROOT, answer, jbench, publish, table

import jbench as jb
from jbench.execution.sweeps import JaxEvaluator
from jbench.xla.programs import Chunking

PLAN = jb.Plan("accelerator")
FLAGS = ["--precision", "bfloat16", "--protocol", "independent", "--plan", "accelerator"]
# The runs at once and the steps that are timed. 56 runs are a round of `independent`.
SHAPES = {"toy": (2, 4), "tiny": (56, 300), "small": (56, 100), "medium": (8, 200), "large": (1, 100)}
MODES = [("bfloat16", "plain"), ("bfloat16", "cudnn"), ("tensorfloat32", "plain")]
TIMES_TORCH = {"tiny": 3.0, "medium": 1.0}
TORCH_STREAMS = {"tiny": 16, "medium": 2}
PEAKS = {"H100 80GB HBM3": 989, "H200": 989, "A100": 312}  # Dense bfloat16 TFLOP/s, from the data sheets.
DRIFT = 0.005  # Far below what one seed differs from the next on `tabular`.


class Row(NamedTuple):
    what: str
    found: str
    target: str
    is_met: bool | None
    is_check: bool = False


def wait_for_turn() -> None:
    print("ready", flush=True)
    sys.stdin.readline()


def own_speed(size: str) -> float:
    """Tokens a second of the track's baseline. Like the peers, it scores next to nothing at the end."""
    (runs, steps), shape = SHAPES[size], gpu_lm.SIZES[size]
    options = {name: getattr(shape, name) for name in ("width", "depth", "context", "batch")}
    track = jb.load_track("language", **options, test_tokens=shape.batch * shape.context, scan=size == "large")
    track = replace(track, steps=steps, precision="bfloat16")
    evaluator, arm = JaxEvaluator(track, replace(PLAN, chunk=runs)), track.baseline
    evaluator.job(evaluator.traced(arm, arm.middle()), "scores").compile(Chunking(runs, PLAN.devices), True).memory()
    wait_for_turn()
    for _ in range(2):  # The first warms up.
        began = time.perf_counter()
        scores = evaluator.evaluate(arm, [(arm.middle(), seed) for seed in range(runs)]).test
    assert np.isfinite(scores).all()
    return runs * steps * shape.batch * shape.context / (time.perf_counter() - began)


def jax_speed(size: str, precision: str, attention: str) -> float:
    return gpu_lm.speed(size, SHAPES[size][0], precision, attention, wait_for_turn)


def torch_speed(size: str) -> float:
    import gpu_lm_torch

    return gpu_lm_torch.speed(size, TORCH_STREAMS[size], wait_for_turn)


def sweep(seeds: str, step: str) -> dict[str, Any]:
    """Every `step`-th of these seeds on `tabular`, twice."""
    for _ in range(2):
        began = time.perf_counter()
        scores = jb.sweep("tabular", jb.adam, [{"lr": 0.01}], range(0, int(seeds), int(step))).test[0]
    return {"seconds": time.perf_counter() - began, "scores": scores.tolist()}


def jacobian_error() -> float:
    """A probe's Jacobian of a model that trains in bfloat16, against a closed form that has no matmul."""
    model = jb.Model(
        lambda key, x: list(jax.random.normal(key, (2, 64, x.shape[1])) / 8),
        lambda w, x, key, train: jnp.tanh(x @ w[0].T) @ w[1][:, :1],
    )

    @jb.probe("The Jacobian is exact")
    def exact(run: jb.Run) -> dict[str, Any]:
        first, second = run.params
        slopes = second[:, 0] / jnp.cosh((first * run.x[0]).sum(1)) ** 2
        expected = (slopes[:, None] * first).sum(0)
        return {"error": jnp.abs(jb.probes.jacobian(run.net, run.x[:1])[0] - expected).max() / jnp.abs(expected).max()}

    evaluator = JaxEvaluator(replace(jb.load_track("tabular"), model=model, precision="bfloat16"), PLAN)
    return float(evaluator.probe(jb.adam, [({"lr": 0.01}, 0)], [exact])[0]["error"].max())


def device() -> str:
    return jax.devices()[0].device_kind


JOBS = {each.__name__: each for each in (own_speed, jax_speed, torch_speed, sweep, jacobian_error, device)}


def command(*job: object) -> list[str]:
    return [sys.executable, __file__, "--job", *map(str, job)]


def timed_in_turn(jobs: list[tuple[str, ...]]) -> dict[tuple[str, ...], float]:
    """Each job's tokens a second. One that fails, such as a mode that this card lacks, is left out."""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    started = {job: subprocess.Popen(command(*job), **pipes) for job in jobs}
    ready = [job for job, process in started.items() if "ready\n" in process.stdout]
    outputs = {job: started[job].communicate("\n")[0] for job in ready}
    return {job: float(output.split()[-1]) for job, output in outputs.items() if started[job].returncode == 0}


def speeds(sizes: list[str], large: str, peak: float | None, on_gpu: bool) -> Iterator[Row]:
    jobs = [("own_speed", size) for size in dict.fromkeys([*sizes, large])]
    jobs += [("jax_speed", size, *mode) for size in sizes for mode in (MODES if on_gpu else MODES[:1])]
    jobs += [("torch_speed", size) for size in sizes if size in TIMES_TORCH and on_gpu and find_spec("torch")]
    found = timed_in_turn(jobs)

    def against(what: str, size: str, peers: dict[Any, float], target: float) -> Row:
        if not peers or ("own_speed", size) not in found:
            return Row(what, "did not run", f"{target:g} times", None)
        own, best = found["own_speed", size], max(peers, key=peers.__getitem__)
        rates = f"{own / 1e6:.3g}M against {peers[best] / 1e6:.3g}M {' '.join(best[2:])}".strip()
        return Row(what, f"{own / peers[best]:.2f} times: {rates}", f"{target:g} times", own >= target * peers[best])

    for size in sizes:
        peers = {job: rate for job, rate in found.items() if job[:2] == ("jax_speed", size)}
        yield against(f"tokens a second at `{size}`, against the best mode of `gpu_lm.py`", size, peers, 0.95)
    for size, target in TIMES_TORCH.items():
        peers = {job: rate for job, rate in found.items() if job == ("torch_speed", size)}
        yield against(f"tokens a second at `{size}`, against `gpu_lm_torch.py`", size, peers, target)
    what = f"share of the bfloat16 peak at `{large}`"
    teraflops = found.get(("own_speed", large), np.nan) * gpu_lm.flops_per_token(gpu_lm.SIZES[large]) / 1e12
    if peak:
        yield Row(what, f"{teraflops / peak:.0%} of {peak:g} TFLOP/s", "35%", teraflops >= 0.35 * peak)
    else:
        yield Row(what, f"{teraflops:.3g} TFLOP/s; pass --peak for the share", "35%", None)


def verdicts(tracks: dict[str, int], folder: Path) -> Iterator[Row]:
    for number, (track, target) in enumerate(tracks.items()):
        os.environ["JBENCH_CACHE_DIR"], began = str(folder / f"cache{number}"), time.perf_counter()
        report = jbench("run", "muon", "--track", track, *FLAGS, "--out", folder / str(number))
        seconds = time.perf_counter() - began
        found = (
            f"{seconds:.0f} s: {report['practical_verdict']}, {report['results'][0]['comparison']['delta_pct']:+.1f}%"
        )
        yield Row(f"a cold verdict for `muon` on `{track}`", found, f"{target} s", seconds <= target)
    rerun = subprocess.run([sys.executable, ROOT / "cli.py", "verify", folder / "0", "--rerun"], stdout=sys.stderr)
    yield Row("`verify --rerun` of the first", f"exits with {rerun.returncode}", "0", rerun.returncode == 0, True)
    itself = ["swiglu", "--baseline", "swiglu", "--track", next(iter(tracks)), "--no-cache", "--out", folder / "itself"]
    verdict = jbench("run", *itself, *FLAGS)["practical_verdict"]
    yield Row("an arm against itself", str(verdict), "inconclusive", verdict == "inconclusive", True)


def small_models(seeds: int) -> Iterator[Row]:
    swept, step = answer(*command("sweep", seeds, 1)), seeds // 16
    seconds = swept["seconds"]
    yield Row(f"a sweep of {seeds:,} seeds on `tabular`, warm", f"{seconds:.2g} s", "1 s", seconds <= 1)
    on_cpu = answer(*command("sweep", seeds, step), env=os.environ | {"JAX_PLATFORMS": "cpu"})["scores"]
    drift = float(np.median(np.abs(np.divide(swept["scores"][::step], on_cpu) - 1)))
    yield Row("its median difference from the CPU's scores", f"{drift:.1e}", f"{DRIFT:g}", drift < DRIFT, True)
    error: Any = answer(*command("jacobian_error"))
    yield Row("the error of a probe's Jacobian, under bfloat16", f"{error:.1e}", "1e-5", error < 1e-5, True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--publish", action="store_true")
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--peak", type=float, help="The card's dense bfloat16 TFLOP/s, unless it is a known one.")
    parser.add_argument("--job", nargs="+", help=argparse.SUPPRESS)
    asked = parser.parse_args()
    if asked.job:
        print(json.dumps(JOBS[asked.job[0]](*asked.job[1:])))
        return
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    began, kind = time.perf_counter(), str(answer(*command("device")))
    if (kind == "cpu" and not asked.toy) or (asked.toy and asked.publish):
        sys.exit("The table needs a GPU and the full sizes. Without one, --toy tries the script.")
    peak = asked.peak or next((peak for name, peak in PEAKS.items() if name in kind), None)
    sizes, large, seeds = (["toy"], "toy", 32) if asked.toy else (["tiny", "small", "medium"], "large", 10_000)
    toy = {"language:width=8,depth=1,context=8,batch=8,steps=60,test_tokens=512": 30}
    tracks = toy if asked.toy else {"language": 30, "language:preset=small": 120}
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["JBENCH_CACHE_DIR"] = folder
        for part in (speeds(sizes, large, peak, kind != "cpu"), small_models(seeds), verdicts(tracks, Path(folder))):
            for row in part:
                print(*row[:3], sep=" | ", file=sys.stderr)
                rows.append(row)
    cells = [[*row[:3], {True: "met", False: "**missed**", None: ""}[row.is_met]] for row in rows]
    heading = f"On one {kind}, with JAX {jax.__version__}, in {(time.perf_counter() - began) / 60:.0f} minutes:"
    text = f"{heading}\n\n{table(['', 'found', 'target', ''], cells)}"
    if asked.publish:
        publish("performance.md", "accelerator", text)
    else:
        print(text)
    if failed := [row.what for row in rows if row.is_check and not row.is_met]:
        sys.exit(f"These checks failed: {'; '.join(failed)}. Please report this, with the table.")


if __name__ == "__main__":
    main()
