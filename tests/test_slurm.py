"""Scripts on SLURM, whose commands are shell scripts here. benchmarks/executors.py tries a real one."""

import json
import os
import random
import shlex
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import write
from test_scripts import until

import jbench as jb
from jbench.execution import waiting
from jbench.execution.scripts import clusters, pools, queued, slurm
from jbench.execution.scripts.outcomes import Order, Outcome
from jbench.execution.scripts.remote import JobFolder

submitit = pytest.importorskip("submitit")

FINISHED = Outcome("finished", {"validation": 1.0, "test": 1.0})
# sbatch keeps each job's script and environment, and starts none: a test plays the jobs, or starts one itself.
COMMANDS = {
    "sbatch": """echo >> asked
[ -s refusals ] && { head -1 refusals >&2; sed -i.old 1d refusals; exit 1; }
echo >> accepted; n=$(($(wc -l < accepted))); env > $n.env; cp "$1" $n.sh; echo "Submitted batch job $n"
""",
    "squeue": 'echo "$* $SQUEUE_PARTITION" >> listed; cat queue',
    "scancel": 'echo "$*" >> cancelled',
    "srun": """while [ "${1#--}" != "$1" ]; do case $1 in --output|--error) shift;; esac; shift; done
for i in 0 1; do SLURM_NTASKS=2 SLURM_PROCID=$i "$@" & echo $! > task$i; done; wait
""",
}


@pytest.fixture(autouse=True)
def cluster(monkeypatch):
    for name, text in COMMANDS.items():
        write(f"bin/{name}", f"#!/bin/sh\n{text}")
        Path(f"bin/{name}").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}{os.pathsep}{os.environ['PATH']}")
    write("queue", "".join(f"{n}|R|None\n" for n in range(1, 9)))
    monkeypatch.setattr(slurm, "_SQUEUE_SECONDS", (0.02, 0.02))
    monkeypatch.setattr(slurm, "_RETRY_SECONDS", (0.01, 0.01))
    monkeypatch.setattr(queued, "_FILE_SYSTEM_LAG", 0.0)
    monkeypatch.setattr(queued, "_AFTER_FAILURE", 0.0)
    monkeypatch.setattr(queued, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(submitit.SlurmExecutor, "_throttle", lambda _: None)


@pytest.fixture
def start():
    """Starts an order on a launcher, and gives its future. What is left at the test's end is stopped."""
    over = []
    with ThreadPoolExecutor(8) as threads:
        yield lambda launcher, **fields: threads.submit(launcher.run, order(**fields), lambda: bool(over))
        over.append(True)


def order(**fields):
    return Order(log=str(Path("run.log").resolve()), heading="a run", folder=os.getcwd(), **fields)


def launcher(executor="slurm"):
    return clusters.launcher_for(executor, None, Path("spare").resolve())


def lines(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []


def script(job=1):
    until(lambda: any("submitit.core" in line for line in lines(f"{job}.sh")))
    return lines(f"{job}.sh")


def folder_of(job=1):
    trap = next(line for line in script(job) if line.startswith("trap"))
    return JobFolder(Path(shlex.split(shlex.split(trap)[1])[1]).parent)


def test_task_0_gives_the_score_and_the_warning_signal_ends_no_run(start):
    # Task 1 ends first, with the score of its own shard. Task 0 warns the process that submitit started.
    text = """[ $SLURM_PROCID = 0 ] && { kill -USR2 $(cat task0); until ls spare/*/1-2.* >&2; do sleep .05; done; }
echo "{\\"validation\\": $SLURM_PROCID, \\"test\\": 0}"
"""
    run = start(launcher("slurm:ntasks=2"), words=["sh", "-c", text])
    assert "#SBATCH --signal=B:URG@1" in script()
    assert os.system("SLURM_JOB_ID=1 bash 1.sh >/dev/null 2>&1") == 0
    assert run.result(60).result["validation"] == 0
    assert '"validation": 1' in lines("run.task1.log")[-1] and '"validation": 0' in lines("run.log")[-1]


@pytest.mark.parametrize(
    ("kinds", "kind"),
    [
        ({0: "finished", 1: "no result"}, "finished"),
        ({0: "finished", 1: "crashed"}, "crashed"),
        ({0: "crashed", 1: "killed"}, "killed"),
        ({1: "crashed"}, "crashed"),  # Task 0 waits for it for ever.
    ],
)
def test_a_failure_of_any_task_is_the_runs(start, monkeypatch, kinds, kind):
    monkeypatch.setattr(queued, "_AFTER_FAILURE", 60 * (len(kinds) - 1))
    run = start(launcher())
    for task, each in kinds.items():
        folder_of().report(task, 2, Outcome(each))
    assert run.result(60).kind == kind and lines("cancelled") == ["1"] * (len(kinds) == 1)


def test_a_jobs_time_follows_each_runs_limit_unless_it_was_given(start, caplog):
    mine = submitit.AutoExecutor("mine", cluster="slurm")
    for first, each in ((1, launcher()), (4, launcher(mine))):
        for job, (limit, asked) in enumerate([(600, ["--time=20"]), (4800, ["--time=90"]), (None, [])], first):
            start(each, time_limit=limit)
            assert [line.split()[1] for line in script(job) if "--time" in line] == asked
    assert not caplog.text and not mine.parameters
    start(launcher("slurm:time=1:00:00"), time_limit=4800)
    assert "#SBATCH --time=1:00:00" in script(7) and "may take 80 minutes" in caplog.text
    start(launcher("slurm:time=60"), budget=8)
    assert "#SBATCH --time=60" in script(8) and "holds at every budget" in caplog.text
    forms = {"90": 90, "1:30": 1.5, "1:30:00": 90, "1-2": 1560, "1-0:30": 1470, "0": float("inf")}
    assert {form: slurm._minutes(form) for form in forms} == forms


@pytest.mark.parametrize(
    "refusal",
    [
        "Socket timed out on send/recv operation",
        "Unable to contact slurm controller (connect failure)",
        "QOSMaxSubmitJobPerUserLimit",
        "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)",
    ],
)
def test_a_refusal_that_may_pass_is_outwaited_but_not_for_ever(start, monkeypatch, caplog, refusal):
    write("refusals", f"{refusal}\n" * 4)
    run = start(launcher())
    folder_of().report(0, 1, FINISHED)
    assert run.result(60) == FINISHED and caplog.text.count(refusal) == 1
    write("refusals", f"{refusal}\n" * 10_000)
    monkeypatch.setenv("JBENCH_PATIENCE_MINUTES", "0.0005")
    with pytest.raises(jb.JbenchError, match=r"(?s)refused a job.*JBENCH_PATIENCE_MINUTES"):
        start(launcher()).result(60)


def test_an_sbatch_that_hangs_is_ended(start, monkeypatch):
    write("bin/sbatch", "#!/bin/sh\nexec sleep 600")
    monkeypatch.setattr(slurm, "_SBATCH_SECONDS", 0.05)
    monkeypatch.setenv("JBENCH_PATIENCE_MINUTES", "0.0005")
    with pytest.raises(jb.JbenchError, match="sbatch timed out"):
        start(launcher()).result(60)


def test_no_refusal_costs_a_job_that_is_running(start):
    each = launcher()
    running = start(each)
    until(lambda: lines("listed"))
    write("refusals", "QOSMaxWallDurationPerJobLimit (job submit limit, user's size and/or time limits)\n" * 10_000)
    refused = start(each)
    until(lambda: len(lines("asked")) > 6)
    assert not refused.done()
    folder_of().report(0, 1, FINISHED)
    with pytest.raises(jb.JbenchError, match=r"QOSMaxWall.*limits\)$"):
        refused.result(60)
    assert running.result() == FINISHED and not lines("cancelled")


def test_a_job_that_can_never_start_ends_the_experiment_once_the_others_have_finished():
    write("queue", "1|R|None\n2|PD|PartitionTimeLimit\n")
    pool, kept = pools.Pool("key", launcher()), []
    try:
        pool.submit(order(), lambda: False, kept.append)
        script(1)
        hopeless = pool.submit(order(), lambda: False, kept.append)
        until(lambda: lines("cancelled"))
        assert not hopeless.done()
        folder_of(1).report(0, 1, FINISHED)
        with pytest.raises(jb.JbenchError, match=r"PartitionTimeLimit.*never start"):
            hopeless.result(60)
    finally:
        pool.stop()
    assert kept == [FINISHED] and lines("cancelled") == ["2"]


@pytest.mark.parametrize("queue", ["", "1|CG|None", "1|PD|launch failed requeued held"])
def test_a_job_that_has_left_the_queue_is_lost_and_cannot_come_back(start, monkeypatch, caplog, queue):
    write("queue", queue)
    monkeypatch.setenv("SQUEUE_PARTITION", "hiding")
    outcome = start(launcher("slurm:clusters=other")).result(60)
    assert outcome.kind == "lost" and "wrote no log" in outcome.error and folder_of().stop.exists()
    assert lines("cancelled") == ["--clusters=other 1"] and "--clusters=other" in lines("listed")[0]
    assert "Job 1 is over" in caplog.text
    assert "--me" not in lines("listed")[0] and "hiding" not in lines("listed")[0]


def test_a_job_whose_python_does_not_start_is_lost_at_once_with_its_log(start):
    run = start(launcher("slurm:python=absent-python,use_srun=false"))
    log = next(line for line in script() if "--error" in line).partition("=")[2].replace("%j", "1")
    os.system(f"bash 1.sh 2>{log}")
    assert run.result(60).kind == "lost" and "absent-python" in run.result().error


@pytest.mark.parametrize(("queue", "cause"), [(None, "squeue fails"), ("1|PD|JobHeldAdmin", "JobHeldAdmin")])
def test_a_job_that_shows_no_sign_of_life_is_not_awaited_for_ever(start, monkeypatch, caplog, queue, cause):
    write("queue", queue) if queue else os.remove("queue")
    monkeypatch.setenv("JBENCH_PATIENCE_MINUTES", "0.001")
    with pytest.raises(jb.JbenchError, match=cause):
        start(launcher()).result(60)
    assert cause in caplog.text


def test_a_job_that_is_alive_outlasts_a_failing_squeue(start, monkeypatch):
    os.remove("queue")
    monkeypatch.setenv("JBENCH_PATIENCE_MINUTES", "0.0001")
    monkeypatch.setattr(JobFolder, "last_beat", lambda _: time.monotonic())
    run = start(launcher())
    until(lambda: len(lines("listed")) > 5)
    folder_of().report(0, 1, FINISHED)
    assert run.result(60) == FINISHED


def test_squeue_is_asked_every_two_minutes_in_the_long_run(monkeypatch):
    monkeypatch.undo()
    now, asked = [0], []

    class AtOnce:
        def __init__(self, target, daemon):
            self.start = target

    monkeypatch.setattr(waiting, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    monkeypatch.setattr(waiting, "threading", type("Threads", (), vars(waiting.threading) | {"Thread": AtOnce}))
    poll = waiting.Poll(lambda: asked.append(now[0]), *slurm._SQUEUE_SECONDS)
    for now[0] in range(3600):
        poll.refresh()
    assert asked[0] <= 10 and len(asked) < 40 and asked[-1] - asked[-2] == 120


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("partition=gpu,long,exclusive", ["#SBATCH --partition=gpu,long", "#SBATCH --exclusive"]),
        ("--mem=4G, --no-requeue", ["#SBATCH --mem=4G", "#SBATCH --no-requeue"]),
        (
            "job_name=1e5,account=0x1F,qos=true",
            ["#SBATCH --job-name=1e5", "#SBATCH --account=0x1F", "#SBATCH --qos=true"],
        ),
        ("requeue=false,nodes=1-2", ["#SBATCH --no-requeue", "#SBATCH --nodes=1-2"]),
        ("export=ALL,A=1,mail-type=END,FAIL", ["#SBATCH --export=ALL,A=1", "#SBATCH --mail-type=END,FAIL"]),
        (
            "gpu_freq='low,memory=high',nodelist=n[1,3]",
            ["#SBATCH --gpu-freq=low,memory=high", "#SBATCH --nodelist='n[1,3]'"],
        ),
        ("setup=module load a,setup=export B=0,1,teardown=echo bye", ["module load a", "export B=0,1", "echo bye"]),
        ("srun_args=--mpi=pmi2,--label,cpus_per_task=4,python=py", ["--cpus-per-task=4 --mpi=pmi2 --label py -u"]),
    ],
)
def test_options_arrive_as_they_were_meant(start, options, expected):
    start(launcher(f"slurm:{options}"))
    assert all(each in script() or f" {each} " in script()[-1] for each in expected)


@pytest.mark.parametrize("options", ["array=0-3", "wait", "gpu", "time=", "time=1,time=2", "Time=3", "srun_args='a"])
def test_an_option_that_cannot_work_is_refused_by_name(options):
    with pytest.raises(jb.JbenchError, match=options.partition("=")[0]):
        launcher(f"slurm:{options}")


def test_any_quoted_value_is_read_back():
    rng = random.Random(0)
    for _ in range(300):
        options = {name: "".join(rng.choices("a,= -'1", k=rng.randint(1, 8))) for name in ("comment", "x", "y")}
        assert clusters._options(",".join(f"{name}={json.dumps(text)}" for name, text in options.items())) == options


def test_the_environment_of_an_outer_job_or_a_profile_overrides_nothing(start, monkeypatch):
    for name in ("SLURM_JOB_ID", "SLURM_NTASKS", "SLURM_CONF", "SBATCH_PARTITION", "SBATCH_ACCOUNT"):
        monkeypatch.setenv(name, "outer")
    start(launcher("slurm:partition=gpu"))
    assert script() and {line for line in lines("1.env") if line.endswith("=outer")} == {
        "SLURM_CONF=outer",
        "SBATCH_ACCOUNT=outer",
    }


def test_another_submitit_executor_gives_the_score(start, monkeypatch):
    monkeypatch.setattr(queued, "_FILE_SYSTEM_LAG", 60.0)
    words = [sys.executable, "-S", "-c", f"print({json.dumps(FINISHED.result)!r})"]
    assert start(launcher(submitit.LocalExecutor("local")), words=words).result(60).result == FINISHED.result
