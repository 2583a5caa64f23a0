"""Stored results, interruption, and several devices and processes."""

import os
import signal
import socket
import time
from pathlib import Path

import jax
import pytest
from support import LINE, cli, cli_json, finish, quick_idea, scores, start, write

import jbench as jb
from jbench.execution import store
from jbench.execution.compilation import compilation_cache
from jbench.execution.sweeps import JaxEvaluator

pytestmark = pytest.mark.usefixtures("blank_figures")


def budget(report):
    return [report["bench_report"]["budget"][name] for name in ("runs_trained", "runs_reused")]


def chunks():
    return sorted(Path("cache/results").glob("*[0-9]/*.chunk"))


def test_only_what_is_new_is_trained():
    first, again, more = (jb.benchmark(quick_idea(), seeds) for seeds in (8, 8, 12))
    assert budget(again) == budget(first)[::-1] and budget(again)[0] == 0 and scores(again) == scores(first)
    assert budget(more)[0] == 4 * 5 * 2
    other = jb.benchmark(quick_idea("other.py", "optax.sgd(lr)"), 8)
    assert budget(other)[1] == 8 * 5 + 4 * len(first.bench_report["baseline"]["sweep"])


@pytest.mark.slow
def test_damaged_entries_are_computed_again():
    first = jb.benchmark(quick_idea(), 8)
    for i, path in enumerate(chunks()[::2]):
        content = path.read_bytes()
        path.write_bytes(content[: len(content) // 2] if i % 2 else content[:-20] + bytes(20))
    again = jb.benchmark("idea.py", 8)
    assert scores(again) == scores(first) and min(budget(again)) > 0


def test_other_rewrites_do_not_read_these_results(monkeypatch):
    trained = []
    for rewrites in ("old", "old", "new"):
        monkeypatch.setattr("jbench.execution.batched.compiler_digest", rewrites.upper)
        evaluator = JaxEvaluator(LINE, store=store.ResultStore())
        evaluator.evaluate(jb.adam, [({"lr": 0.01}, 0)])
        trained.append(evaluator.trained)
    assert trained == [1, 0, 1]


def test_a_truncated_program_is_replaced():
    shared = jax.config.values["jax_compilation_cache_dir"]
    jax.config.update("jax_compilation_cache_dir", None)
    try:
        sizes = []
        for _ in range(3):  # The second finds the damage, and the third writes the program anew.
            with compilation_cache():
                jax.jit(lambda x: x + 17)(1.0)
            for program in Path("cache/programs").glob("*-cache"):
                sizes.append(program.stat().st_size)
                os.truncate(program, 100)
    finally:
        with compilation_cache():
            pass
        jax.config.update("jax_compilation_cache_dir", shared)
    assert len(sizes) >= 2 and min(sizes) > 100


def test_a_damaged_checkpoint_is_not_read():
    checkpoint = store.ResultStore().checkpoint("a" * 40, "b")
    checkpoint.save(b"state")
    assert checkpoint.load() == b"state"
    checkpoint.path.write_bytes(checkpoint.path.read_bytes()[:-1] + b"?")
    assert checkpoint.load() is None


def test_what_was_unused_for_longest_goes_when_the_cache_is_over_its_limit(monkeypatch):
    results, names = store.ResultStore(), [f"{letter * 40}-8" for letter in "abc"]
    for day, name in enumerate(names):
        results.save(name, bytes(1000))
        os.utime(results.root / name, (day * 86400, day * 86400))
    list(results.load(names[0]))
    monkeypatch.setenv("JBENCH_CACHE_GB", "2.5e-6")
    with compilation_cache():
        pass
    assert sorted(path.name for path in results.root.iterdir()) == [names[0], names[2]]
    monkeypatch.setenv("JBENCH_CACHE_GB", "much")
    assert "gigabytes" in cli("cache", code=2).stderr


def test_an_edit_to_a_helper_module_is_seen():
    results = []
    for b1 in ("0.5", "0.6"):  # Of one length and within one second, which bytecode would not notice.
        write("helper.py", f"B1 = {b1}")
        results.append(
            scores(jb.benchmark(quick_idea(optimizer="optax.adam(lr, b1=helper.B1)", top="import helper"), 6))
        )
    assert results[0][0] == results[1][0] and results[0][1] != results[1][1]


def test_each_idea_gets_its_own_helper_also_when_a_function_imports_it():
    seen = []
    for folder, value in (("a", 1), ("b", 2), ("a", 33)):
        write(f"{folder}/late.py", f"VALUE = {value}")
        idea = jb.load_idea(quick_idea(f"{folder}/idea.py", "__import__('late').VALUE"))
        seen.append(idea.candidate(None, lr=0.1).optimizer)
    assert seen == [1, 2, 33]


@pytest.mark.slow
def test_a_python_callback_is_never_stored():
    top = "import jax\nsame = lambda lr: jax.pure_callback(lambda v: v, lr, lr, vmap_method='expand_dims')"
    jb.benchmark(quick_idea(optimizer="optax.adam(same(lr))", top=top), 6)
    assert budget(jb.benchmark("idea.py", 6))[0] >= 6 * 5


@pytest.mark.slow
def test_a_cache_that_cannot_be_written_names_the_way_out(monkeypatch):
    monkeypatch.setenv("JBENCH_CACHE_DIR", write("a-file", "") + "/cache")
    assert "--no-cache" in cli("run", quick_idea(), code=2).stderr
    cli("run", "idea.py", "--no-cache", "--seeds", 6)


@pytest.mark.slow
def test_the_cache_is_measured_moved_and_cleared(monkeypatch):
    jb.benchmark(quick_idea(), 6)
    mine = Path(write("cache/results/mine.txt", ""))
    assert cli_json("cache")["bytes"]["results"] > 0 == cli_json("cache", "--move", "moved")["bytes"]["results"]
    monkeypatch.setenv("JBENCH_CACHE_DIR", "moved")
    assert budget(jb.benchmark("idea.py", 6))[0] == 0
    assert cli_json("cache", "--clear")["bytes"]["results"] == 0 and mine.exists()


@pytest.mark.slow
def test_a_killed_and_an_interrupted_run_resume():
    arguments = ("run", quick_idea(), "--seeds", 300, "--json")
    for how, status in ((signal.SIGKILL, -9), (signal.SIGINT, 130)):
        before, process = len(chunks()), start(*arguments)
        while len(chunks()) < before + 30 and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(how)
        assert "Traceback" not in process.communicate()[1] and process.returncode == status
    finished = len(chunks())
    resumed, unbroken = cli_json(*arguments[:-1]), jb.benchmark("idea.py", 300, cache=False)
    assert scores(resumed) == scores(unbroken) and budget(resumed)[1] >= 4 * finished


DEVICES = {"two hosts of two devices": "4", "two hosts": "2", "four devices": "4", "two processes on one store": "1"}


@pytest.mark.slow
@pytest.mark.parametrize("layout", DEVICES)
def test_other_layouts_give_the_same_scores(layout):
    arguments = ("run", quick_idea(), "--seeds", 7, "--chunk", 8, "--json")
    if layout == "four devices":
        processes = [start(*arguments, JAX_NUM_CPU_DEVICES="4")]
    elif layout.startswith("two hosts"):
        with socket.create_server(("127.0.0.1", 0)) as free:
            job = ("--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--processes", 2)
        each = str(int(DEVICES[layout]) // 2)
        processes = [
            start(*arguments, *job, "--process-id", i, JBENCH_CACHE_DIR=f"cache{i}", JAX_NUM_CPU_DEVICES=each)
            for i in range(2)
        ]
    else:
        processes = [start(*arguments) for _ in range(2)]
    reports, expected = list(map(finish, processes)), jb.benchmark("idea.py", 7, cache=False)
    assert scores(reports[0]) == scores(expected)
    assert reports[0]["bench_report"]["reproduce"]["device"][0] == DEVICES[layout]
    if layout.startswith("two hosts"):
        assert reports[1] is None and budget(reports[0]) == budget(expected) and any(Path("cache1/results").iterdir())
