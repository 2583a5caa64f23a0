"""The figures in docs/performance.md: jbench and PyTorch in turn on the same work. Run nothing else beside it."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import ROOT, answer, publish, table
from sklearn.datasets import load_breast_cancer, load_diabetes

HERE = Path(__file__).parent
RUNS = {"tabular": 1200, "dynamics": 36, "vision": 12}
PEER_MODES = ("loop", "procs", "vmap")
# The best float32 matmul of XLA's and of NumPy's. On an accelerator, that is the accelerator's.
PEAK = """
import json, time, jax, numpy as np
def rate(multiply, a):
    times = []
    for _ in range(8):
        began = time.perf_counter()
        jax.block_until_ready(multiply(a))
        times.append(time.perf_counter() - began)
    return 2 * len(a) ** 3 / min(times)
a = np.ones((2048 if jax.default_backend() == "cpu" else 8192,) * 2, np.float32)
xla = rate(jax.jit(lambda a: jax.numpy.dot(a, a, precision="highest")), jax.numpy.asarray(a))
print(json.dumps({"flops": max(xla, rate(lambda a: a @ a, a)), "device": jax.devices()[0].device_kind}))
"""


def matmul_flops(workload: str) -> float:
    """The multiplications and additions that a run's layers need, counted by hand so that both sides share them."""
    first, rest, trained, scored = {
        "tabular": (10 * 64, 64 * 64 + 64, 384, 400),
        "dynamics": (16 * 3 * 192, 15 * 64 * 192 + 64, 384, 160),
        "vision": (64 * 9 * 16, 64 * 144 * 32 + 320, 1024, 256),
    }[workload]
    return 2 * (12 * trained * (2 * first + 3 * rest) + scored * (first + rest))  # The inputs need no gradient.


def timed(*command: object, **options: Any) -> tuple[float, float]:
    """A process's seconds and its peak memory in GiB."""
    began = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, **options)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed.")
    return time.perf_counter() - began, usage.ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)


def with_cache(folder: Path) -> dict[str, str]:
    return {**os.environ, "JBENCH_CACHE_DIR": tempfile.mkdtemp(dir=folder)}


def throughput(pythons: list[str], repeats: int, scale: int, folder: Path) -> str:
    rows = []

    def peer(workload: str, mode: str) -> dict[str, Any]:
        runs = RUNS[workload] // (10 if workload == "tabular" and mode != "vmap" else 1)
        return answer(sys.executable, HERE / "torch_peer.py", "--workload", workload, "--mode", mode, "--runs", runs)

    def ours(workload: str, python: str, environment: dict[str, str]) -> dict[str, Any]:
        began, runs = time.perf_counter(), RUNS[workload.removesuffix("_plain")] * scale
        result = answer(python, HERE / "workloads.py", "--workload", workload, "--runs", runs, env=environment)
        return result | {"process": time.perf_counter() - began}

    def median(results: Iterable[dict[str, Any]]) -> float:
        return statistics.median(each["runs_per_second"] for each in results)

    for workload in RUNS:
        modes = {mode: peer(workload, mode)["runs_per_second"] for mode in PEER_MODES}
        best, names = max(PEER_MODES, key=modes.get), [workload, *["vision_plain"] * (workload == "vision")]
        entrants = [(name, python, with_cache(folder)) for name in names for python in pythons]
        turns = [
            [peer(workload, best), answer(pythons[0], "-c", PEAK), *(ours(*each) for each in entrants)]
            for _ in range(repeats)
        ]
        theirs, machine, *results = zip(*turns, strict=True)
        peak = statistics.median(each["flops"] for each in machine)
        for (name, _, _), mine in zip(entrants, results, strict=True):
            rows.append(
                [name, mine[0]["jax"], f"{median(mine):.3g}", f"{median(theirs):.3g} ({best})"]
                + [f"{median(mine) / median(theirs):.2f}×", f"{median(mine) / modes['loop']:.1f}×"]
                + [f"{median(mine) * matmul_flops(workload) / peak:.0%} of {peak / 1e9:,.0f}"]
                + [f"{mine[0]['mean_test_loss']:.3f} / {theirs[0]['mean_test_loss']:.3f}"]
                + [f"{mine[0]['process']:.1f} / {mine[-1]['process']:.1f}"]
            )
    head = ["workload", "JAX", "runs a second", "PyTorch's best", "ratio", "against its loop", "of peak GFLOP/s"]
    head += ["loss, ours / theirs", "process s, cold / warm"]
    return f"Device: {machine[0]['device']}.\n\n{table(head, rows)}"


def commands(pythons: list[str], repeats: int, scale: int, folder: Path) -> str:
    """Whole processes: from an empty cache, and then the same again."""
    for name, load in (("diabetes", load_diabetes), ("cancer", load_breast_cancer)):
        load(as_frame=True).frame.to_csv(folder / f"{name}.csv", index=False)
    (folder / "cautious.py").write_text((ROOT / "README.md").read_text().split("```python\n")[1].split("```")[0])
    lines = ["--help", *(f"run cautious.py --data {name}.csv --target target" for name in ("diabetes", "cancer"))]
    lines += [f"run {name}" for name in ("rotational", "tangent", "koopman", "contraction", "gated_lift")]
    rows = [
        [f"`jbench {line}`", *(" / ".join(f"{t:.1f}" for t, _ in twice(python, line, folder)) for python in pythons)]
        for line in lines
    ]
    return table(["command", *(f"{version(p)}: cold / repeated, s" for p in pythons)], rows)


def scaling(pythons: list[str], repeats: int, scale: int, folder: Path) -> str:
    x = np.random.default_rng(0).normal(size=(100_000, 49)).round(5)
    pd.DataFrame(x).add_prefix("x").assign(y=np.sin(x[:, 0]) + x[:, 1] * x[:, 2]).to_csv(
        folder / "large.csv", index=False
    )
    lines = [*(f"run rotational --seeds {n}" for n in (400, 4096)), "run rotational --data large.csv --target y"]
    rows = [
        [f"`jbench {line}`", *"{:.0f} {:.2f}".format(*next(twice(pythons[0], line, folder))).split()] for line in lines
    ]
    return table([f"command, cold on {version(pythons[0])}", "seconds", "peak GiB"], rows)


def twice(python: str, line: str, folder: Path) -> Any:
    environment = with_cache(folder)
    return (timed(python, ROOT / "cli.py", *line.split(), env=environment, cwd=folder) for _ in range(2))


def version(python: str) -> str:
    return "JAX " + answer(python, "-c", "import json, jax; print(json.dumps({'v': jax.__version__}))")["v"]


def main() -> None:
    parts: dict[str, Callable[..., str]] = {"throughput": throughput, "commands": commands, "scaling": scaling}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument(
        "--python", action="append", help="an interpreter that has jbench; repeat it for other JAX versions"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scale", type=int, default=1, help="times as many runs for jbench; 20 keeps a GPU busy")
    parser.add_argument("--publish", action="store_true", help="rewrite the tables in docs/performance.md")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for part in args.parts:
            text = parts[part](args.python or [sys.executable], args.repeats, args.scale, Path(folder))
            publish("performance.md", part, text) if args.publish else print(text, end="\n\n")


if __name__ == "__main__":
    main()
