"""The processes around a run: what it leaves behind, its ranks, its GPU, Dask's scheduler, and a job's other hosts."""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest
from support import start, write
from test_scripts import calls, functions, gone, program, until

import jbench as jb
from jbench.execution import hosts
from jbench.execution.scripts import clusters, futures, processes, ranks
from jbench.execution.scripts.evaluator import ScriptEvaluator
from jbench.execution.scripts.outcomes import Order, Outcome

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux hands orphans to an ancestor.")
RESULT = """echo '{"validation": 1, "test": 1}'"""


def scores(arm, seeds=(0,), **options):
    with closing(ScriptEvaluator(jb.ScriptTrack("toy"), **options)) as evaluator:
        return evaluator.evaluate(arm, [(arm.middle(), seed) for seed in seeds]).validation.tolist()


def shell(text, name="run"):
    return Order(log=str(Path(f"{name}.log").resolve()), heading=name, folder=os.getcwd(), words=["sh", "-c", text])


@on_linux
@pytest.mark.parametrize("helper", ["sleep 600", "setsid sleep 600", "sh -c \"trap '' TERM; exec sleep 600\""])
def test_a_commands_helpers_end_with_it(helper):
    with closing(processes.Processes(1)) as launcher:
        outcome = launcher.run(shell(f"({helper} >/dev/null 2>&1 & echo $! > pid); {RESULT}"), lambda: False)
        assert outcome.kind == "finished"
        until(lambda: gone(int(Path("pid").read_text())))


@on_linux
def test_an_orphan_that_ends_during_a_run_is_seen_to_end():
    text = f"(true & echo $! > pid); while kill -0 $(cat pid); do sleep .01; done; {RESULT}"
    deadline = time.monotonic() + 60
    with closing(processes.Processes(1)) as launcher:
        assert launcher.run(shell(text), lambda: time.monotonic() > deadline).kind == "finished"


def test_a_functions_helpers_end_with_its_run_and_a_librarys_service_stays():
    text = """
import subprocess
from multiprocessing import resource_tracker
@jb.script()
def mine(seed):
    resource_tracker.ensure_running()
    if seed == 1:
        open("pid", "w").write(str(subprocess.Popen(["sleep", "600"]).pid))
    if seed == 2:
        assert not os.path.exists(f"/proc/{open('pid').read()}")
    return {"validation": os.getpid(), "test": 0}
"""
    first, second, third = scores(functions(text).mine, seeds=[0, 1, 2])
    assert first == second != third > 0


def torchrun_report(root, other):
    failure = "[0]:\n  time      : now\n  host      : a\n  rank      : 0 (local_rank: 0)\n  exitcode  : {} (pid: 7)\n"
    return f"Failures:\n{failure.format(other)}----\nRoot Cause (first observed failure):\n{failure.format(root)}===="


@pytest.mark.parametrize(
    ("log", "kind"),
    [
        (torchrun_report(root=-9, other=-15), "killed"),
        (torchrun_report(root=1, other=-9), "killed"),  # The rank that lost its peer was seen first.
        (torchrun_report(root=-15, other=-15), "lost"),
        (torchrun_report(root=1, other=-15), "crashed"),
        (torchrun_report(root=-11, other=-15), "crashed"),
        (str(subprocess.CalledProcessError(-9, "train")), "killed"),
        (str(subprocess.CalledProcessError(-15, "train")), "lost"),
        (str(subprocess.CalledProcessError(9, "train")), "crashed"),
        ("ProcessExitedException: process 1 terminated with signal SIGKILL", "killed"),
        ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.", "killed"),
        ("DistNetworkError: The server socket has failed to listen on any address: address already in use", "lost"),
        ("ValueError: the loss is -9", "crashed"),
    ],
)
def test_a_launchers_report_tells_a_crash_from_a_blow_from_outside(log, kind):
    write("run.log", log)
    assert ranks.reconsidered(Outcome("crashed"), "run.log").kind == kind
    assert ranks.reconsidered(Outcome("finished"), "run.log").kind == "finished"


def test_a_run_whose_rank_was_killed_runs_again_and_says_so(caplog):
    body = """score = 1.0
if not os.path.exists("hit"):
    import subprocess
    subprocess.run("touch hit; kill -9 $$", shell=True, check=True)"""
    assert scores(program(body, [1.0])) == [1] and calls() == 2 and "was killed, and runs again" in caplog.text


def test_imports_that_hang_end_under_a_time_limit(monkeypatch):
    monkeypatch.setattr(processes, "IMPORT_SECONDS", 0)
    text = "import time\ntime.sleep(600 * ('jax' not in sys.modules))\n@jb.script()\ndef mine(seed): pass"
    with pytest.raises(jb.JbenchError, match="imports did not end"):
        scores(functions(text).mine, time_limit=0.1)


@pytest.mark.parametrize("pool", [ThreadPoolExecutor, lambda n: ProcessPoolExecutor(n, get_context("spawn"))])
def test_an_executors_runs_on_one_host_have_a_gpu_each(monkeypatch, pool):
    gpus = [f"GPU-{os.getpid()}-{each}" for each in "ab"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(gpus))
    monkeypatch.setenv("TMPDIR", os.getcwd())
    text = f"echo $CUDA_VISIBLE_DEVICES >> seen; until [ $(wc -l < seen) -ge 2 ]; do sleep .01; done; {RESULT}"
    with pool(2) as executor, ThreadPoolExecutor(2) as threads:
        launcher = clusters.launcher_for(executor, None, Path.cwd())
        list(threads.map(lambda name: launcher.run(shell(text, name), lambda: False), "ab"))
    assert sorted(Path("seen").read_text().split()) == gpus


class Client:
    """Dask's, with a scheduler that never starts a task."""

    status = "running"

    def __init__(self, threads):
        self.threads, self.submitted = threads, []

    def nthreads(self, callback_timeout):
        if self.threads is None:
            raise TimeoutError
        return self.threads

    def get_executor(self, pure):
        return SimpleNamespace(submit=lambda *task: self.submitted.append(task) or Future())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"status": "closed"}, "scheduler is gone"),
        ({"threads": None}, "does not answer"),
        ({"threads": {}}, "no workers"),
    ],
)
def test_no_run_waits_for_ever_on_dask(monkeypatch, change, message):
    pytest.importorskip("distributed")
    monkeypatch.setattr(futures, "_ASK_SECONDS", (0.01, 0.01))
    monkeypatch.setattr(futures, "_UNANSWERED", 0)
    monkeypatch.setenv("JBENCH_PATIENCE_MINUTES", "0.001")
    client = Client({"tcp://a:1": 1})
    launcher, deadline = clusters.launcher_for(client, None, Path.cwd()), time.monotonic() + 60
    with pytest.raises(jb.JbenchError, match=message):
        launcher.run(shell(RESULT), lambda: vars(client).update(change) or time.monotonic() > deadline)
    assert Path(client.submitted[0][2]).exists()  # The run stops, should it be going on somewhere.


@pytest.mark.parametrize(
    ("threads", "jobs", "one_gpu"),
    [
        ({"tcp://a:1": 1, "tcp://a:2": 1}, None, True),
        ({"tcp://a:1": 2}, None, True),
        ({}, None, True),
        ({"tcp://a:1": 2}, 1, False),
        ({"tcp://a:1": 1, "tcp://b:1": 1}, None, False),
    ],
)
def test_a_dask_run_that_has_its_host_to_itself_keeps_all_gpus(threads, jobs, one_gpu):
    pytest.importorskip("distributed")
    client = Client(threads)
    with pytest.raises(processes.Cancelled):
        clusters.launcher_for(client, jobs, Path.cwd()).run(shell(RESULT), lambda: True)
    assert client.submitted[0][3] == one_gpu


def test_a_missing_scheduler_file_is_not_waited_for():
    pytest.importorskip("distributed")
    with pytest.raises(jb.JbenchError, match=r"no scheduler_file absent\.json"):
        clusters.launcher_for("dask:scheduler_file=absent.json", None, Path.cwd())


@pytest.fixture
def joined(monkeypatch):
    """Calls `join` with JAX's own start replaced, and gives the options that it would have got."""

    def join(*flags):
        got = {}

        def initialize(*_, **options):
            got.update(options)
            raise RuntimeError("far enough")

        monkeypatch.setattr(jax.distributed, "initialize", initialize)
        monkeypatch.setattr(jax.config, "update", lambda *_: None)
        with pytest.raises(jb.JbenchError) as error:
            hosts.join(*flags)
        return got or str(error.value)

    for name in [name for name in os.environ if name.startswith(("SLURM_", "OMPI_", "JAX_LOCAL", "JAX_COORD"))]:
        monkeypatch.delenv(name)
    return join


def test_mistaken_flags_are_refused_before_jax_sees_them(joined, monkeypatch):
    for address in (
        "localhost",
        "localhost:",
        ":12",
        "localhost:http",
        "localhost:70000",
        "tcp://localhost:1",
        "::1",
        "",
    ):
        assert "free port" in joined(address, 2, 1)
    assert "--processes is" in joined("localhost:1", 0, 0)
    assert "--process-id" in joined("localhost:1", 2, 2) and "--process-id" in joined("localhost:1", 2, -1)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in joined(f"127.0.0.1:{taken.getsockname()[1]}", 2, 0)
    assert joined("[::1]:1", 2, 1)["cluster_detection_method"] == "deactivate"
    monkeypatch.setenv("JAX_COORDINATOR_ADDRESS", "localhost")
    assert "free port" in joined(None, 2, 1)


@pytest.mark.parametrize(
    ("visible", "tasks", "rank", "more", "devices"),
    [
        (4, "1(x2)", 0, {}, [0, 1, 2, 3]),
        (4, "2(x3),1", 1, {}, [2, 3]),
        (4, "4", 3, {}, [3]),
        (2, "4", 3, {}, [1]),
        (1, "4", 3, {"SLURM_GPUS_PER_TASK": "1"}, [0]),
        (2, "2", 1, {"SLURM_GPUS_PER_TASK": "2"}, [0, 1]),
        (2, "2", 1, {"SLURM_GPUS_ON_NODE": "4"}, [0, 1]),
        (4, "2", 1, {"SLURM_GPUS_PER_TASK": "2", "SLURM_GPU_BIND": "none"}, [2, 3]),
        (4, "2", 1, {"JAX_LOCAL_DEVICE_IDS": "0"}, None),
        (0, "2", 1, {}, None),
    ],
)
def test_a_nodes_tasks_share_all_its_gpus(joined, monkeypatch, visible, tasks, rank, more, devices):
    place = {"SLURM_LOCALID": str(rank), "SLURM_STEP_TASKS_PER_NODE": tasks}
    for name, value in (place | more | {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(visible)))}).items():
        monkeypatch.setenv(name, value)
    assert joined("localhost:1", 8, 1)["local_device_ids"] == devices


def test_jax_still_keeps_its_key_value_store_where_jbench_looks():
    """If this fails, mend `hosts._client`. Until then, an error on one host reaches the others without its cause."""
    from jax._src.distributed import global_state
    from jax._src.lib import _jax

    assert global_state.client is None
    assert {"key_value_set", "key_value_try_get"} <= set(dir(_jax.DistributedRuntimeClient))


def test_without_that_store_a_process_still_leaves_at_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax._src.distributed", None)
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    left = []
    for name, value in {"_leave": left.append, "_index": 1, "_leaving": SimpleNamespace(set=lambda: None)}.items():
        monkeypatch.setattr(hosts, name, value)
    hosts.abandon("The disk is gone.", 2)
    assert left == [2]


@pytest.mark.slow
def test_sigterm_to_a_host_that_waits_for_the_others_ends_them_all(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = ("--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--processes", 2)
    idea = """import jax, numpy, time
from jbench.execution import hosts
open(f"began{jax.process_index()}", "w")
hosts.exchange(numpy.zeros(1)) if jax.process_index() else time.sleep(600)
"""
    write("idea.py", idea)
    monkeypatch.setenv("JBENCH_PATIENCE_MINUTES", "inf")
    started = []
    try:
        for index in range(2):  # They need not have as many devices.
            monkeypatch.setenv("JAX_NUM_CPU_DEVICES", str(index + 1))
            started.append(start("run", "idea.py", *job, "--process-id", index))
        until(lambda: Path("began0").exists() and Path("began1").exists())
        started[1].terminate()
        errors = [host.communicate(timeout=60)[1] for host in started]
    finally:
        for host in started:
            host.kill()
    assert [host.returncode for host in started] == [128 + signal.SIGTERM] * 2
    assert "process 1: It was interrupted by SIGTERM" in errors[0]
