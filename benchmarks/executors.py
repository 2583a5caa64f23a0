"""Where a script's runs go must not change its report. This tries each place, and two accidents, on one experiment.

It also interrupts an experiment in each place and looks for what is left, and measures what jbench adds to a run.
SLURM is tried where `sbatch` works. To have a private one for the length of the trial:

    benchmarks/one_node_slurm python benchmarks/executors.py
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from common import ROOT, publish, table

# A run that finds the file `hold` leaves its process number in `held` and waits, so that an accident can hit it.
TRAIN = """
import json, math, os, random, sys, time
lr, seed, gain = float(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])
if seed == 2 and os.path.exists("hold"):
    with open("held", "a") as file:
        print(os.getpid(), file=file)
    while os.path.exists("hold"):
        time.sleep(0.05)
if lr > 0.09:
    raise OverflowError("the rate is too high")
if int(os.environ.get("SLURM_PROCID", 0)):
    gain *= 2  # A score that no report may show.
noise = random.Random(f"{seed} {lr} {gain}")
score = gain * (1 + (math.log10(lr) + 2) ** 2 + 0.1 * random.Random(seed).random())
print(json.dumps({"validation": score + noise.gauss(0, 0.005), "test": score + noise.gauss(0, 0.005)}))
"""
# One arm is a command and the other a function, so that both kinds travel.
IDEA = """
import contextlib, io, json, runpy, sys
import jbench as jb

baseline = jb.command([sys.executable, "-S", "train.py", "{lr}", "{seed}", "1.0"], lr=jb.log_range(1e-3, 1e-1))

@jb.script(lr=[0.01], files=["train.py"])
def candidate(seed, lr):
    sys.argv = ["train.py", str(lr), str(seed), "0.9"]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path("train.py")
    return json.loads(printed.getvalue())

idea = jb.Idea(jb.ScriptTrack("bowl"), candidate, baseline=baseline)
"""
NOTHING = """
import jbench as jb

@jb.script()
def nothing(seed):
    return {"validation": 1.0, "test": 1.0}

idea = jb.Idea(jb.ScriptTrack("nothing"), nothing, nothing)
"""


class Trial:
    """The experiment in a new folder, with a space in its name and an empty cache."""

    def __init__(self, root: Path, *flags: str) -> None:
        self.folder, self.flags = Path(tempfile.mkdtemp(prefix="a trial ", dir=root)), flags
        (self.folder / "train.py").write_text(TRAIN)
        (self.folder / "idea.py").write_text(IDEA)

    def start(self) -> subprocess.Popen[bytes]:
        command = [sys.executable, ROOT / "cli.py", "run", "idea.py", "--seeds", "6", "--json", *self.flags]
        environment = {**os.environ, "JBENCH_CACHE_DIR": str(self.folder / "cache")}
        return subprocess.Popen(command, cwd=self.folder, env=environment, stdout=subprocess.PIPE)

    def hold(self) -> tuple[subprocess.Popen[bytes], psutil.Process]:
        """jbench, and one of its runs, which waits halfway through the experiment."""
        (self.folder / "hold").touch()
        process, held = self.start(), self.folder / "held"
        until(lambda: held.exists() and held.read_text().endswith("\n"))
        return process, psutil.Process(int(held.read_text().split()[0]))

    def finish(self, process: subprocess.Popen[bytes] | None = None) -> Any:
        (self.folder / "hold").unlink(missing_ok=True)
        process = process or self.start()
        report = process.communicate()[0].decode()
        assert process.returncode == 0, report
        return findings(json.loads(report.replace(str(self.folder), "")))

    def stop(self, how: signal.Signals) -> None:
        """End jbench halfway, and see that its runs end too."""
        process, _ = self.hold()
        process.send_signal(how)
        process.communicate()
        until(lambda: not any(map(running, (self.folder / "held").read_text().split())), seconds=60)


def findings(report: Any) -> Any:
    """A report without its times, and without the counts of runs that were trained and that were found stored."""
    if isinstance(report, dict):
        varying = ("seconds", "created", "runs_trained", "runs_reused")
        return {key: findings(value) for key, value in report.items() if not any(each in key for each in varying)}
    return list(map(findings, report)) if isinstance(report, list) else report


def differences(a: Any, b: Any, place: str = "") -> list[str]:
    if isinstance(a, dict) and isinstance(b, dict):
        return [each for key in a | b for each in differences(a.get(key), b.get(key), f"{place}.{key}")]
    return [] if a == b else [f"{place}: {a!r} and {b!r}"]


def until(condition: Callable[[], object], seconds: float = 900) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "what was waited for did not happen"
        time.sleep(0.2)


def running(pid: str) -> bool:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    return False


def queued() -> list[str]:
    command = ["squeue", "--me", "--name=jbench-trial", "--noheader", "--format=%i"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


@contextmanager
def dask_cluster() -> Iterator[Any]:
    from distributed import LocalCluster

    private = dict.fromkeys(("dashboard_address", "worker_dashboard_address"), "127.0.0.1:0")
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", **private) as cluster:
        yield cluster


def reports(root: Path, places: list[str]) -> Iterator[tuple[str, Any]]:
    yield "one job", Trial(root).finish()
    if "local" in places:
        yield "two jobs", Trial(root, "--jobs", "2").finish()
        trial = Trial(root, "--jobs", "2")
        trial.stop(signal.SIGKILL)
        yield "two jobs, jbench killed and resumed", trial.finish()
        trial = Trial(root, "--jobs", "2")
        process, run = trial.hold()
        run.kill()
        yield "two jobs, a run killed", trial.finish(process)
    if "dask" in places:
        with dask_cluster() as cluster:
            trial = Trial(root, "--executor", f"dask:address={cluster.scheduler_address}")
            trial.stop(signal.SIGINT)
            (trial.folder / "held").unlink()
            process, run = trial.hold()
            workers = {nanny.pid for nanny in cluster.workers.values()}
            next(parent for parent in run.parents() if parent.pid in workers).kill()
            until(lambda: not running(str(run.pid)), seconds=60)
            yield "Dask on loopback: Ctrl-C, resumed, then a worker killed", trial.finish(process)
    if "slurm" in places:
        trial = Trial(root, "--executor", "slurm:job_name=jbench-trial,time=30")
        trial.stop(signal.SIGINT)
        until(lambda: not queued(), seconds=60)
        (trial.folder / "held").unlink()
        process, run = trial.hold()
        subprocess.run(["scancel", *queued()], check=True)
        until(lambda: not running(str(run.pid)), seconds=60)
        yield "SLURM: Ctrl-C, resumed, then all its jobs cancelled", trial.finish(process)
        trial = Trial(root, "--executor", "slurm:job_name=jbench-trial,time=2,ntasks=2")
        yield "SLURM: short jobs of two tasks", trial.finish()


def processor_seconds() -> float:
    """Of this process and all its descendants, living or not."""
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(each.cpu_times()[:4]) for each in family)


def overhead(root: Path) -> list[tuple[str, str]]:
    """The processor time of a run that does nothing, with its log and its stored result, once workers have started."""
    import jbench as jb
    from jbench.execution.resources import Resources, evaluator_for

    os.environ["JBENCH_CACHE_DIR"] = str(root / "cache")
    (root / "nothing.py").write_text(NOTHING)
    words = [shutil.which("echo") or "echo", "{seed}", '{{"validation": 1, "test": 1}}']
    arms = {
        "a function, called from Python": (jb.script(lambda seed: {"validation": 1.0, "test": 1.0}), 2000),
        "a function, in a worker process": (jb.load_idea(root / "nothing.py").candidate, 2000),
        "a command (`echo`, whose own time is included)": (jb.command(words), 500),
    }
    rows = []
    for name, (arm, n) in arms.items():
        with closing(evaluator_for(arm, jb.ScriptTrack("nothing"), Resources())) as evaluator:
            evaluator.evaluate(arm, [({}, n)])
            before = processor_seconds()
            evaluator.evaluate(arm, [({}, seed) for seed in range(n)])
            rows.append((name, f"{1000 * (processor_seconds() - before) / n:.1f} ms"))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help="Of: overhead local dask slurm. By default all that work here.")
    has_slurm = shutil.which("sinfo") and subprocess.run(["sinfo"], capture_output=True).returncode == 0
    parts = parser.parse_args().parts or ["overhead", "local", "dask", *(["slurm"] if has_slurm else [])]
    # The folder is in the current one, which a cluster's nodes see too.
    with tempfile.TemporaryDirectory(dir=".") as folder:
        root = Path(folder).resolve()
        if "overhead" in parts:
            publish("guides/scripts.md", "overhead", table(["a run of", "processor time"], overhead(root)))
        if set(parts) == {"overhead"}:
            return
        first, agree = None, True
        for name, report in reports(root, parts):
            first = first or report
            found = differences(first, report)
            agree = agree and not found
            print(f"{name}: {report['practical_verdict']},", "; ".join(found) or "the same report", flush=True)
    sys.exit(0 if agree else 1)


if __name__ == "__main__":
    main()
