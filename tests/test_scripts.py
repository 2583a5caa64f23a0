"""Any training code as an arm: what it is given, what is stored, and what happens when it fails or is stopped."""

import concurrent.futures
import json
import math
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import optax
import psutil
import pytest
from support import TINY, cli, write

import jbench as jb
from jbench.execution.resources import Resources, evaluator_for
from jbench.execution.scripts import clusters, printed, processes
from jbench.execution.scripts.sources import Sources
from jbench.plugins import loading

TRACK = jb.ScriptTrack("toy")
LR = jb.log_range(1e-4, 1e-1)
ANY_SCRIPT = jb.command("true {seed}")
PYTHON = [sys.executable, "-S"]  # Without site it starts in a few milliseconds.
TRAIN = """
    import os, sys, time
    x, seed = sys.argv[1], int(sys.argv[2])
    open("calls", "a").write(f"{x} {seed}\\n")
    {body}
    print('{"validation": %r, "test": %r}' % (score, -score))
"""


def evaluator(**resources):
    return closing(evaluator_for(ANY_SCRIPT, TRACK, Resources(**resources)))


def program(body="score = float(x) + seed", choices=(1.0, 2.0), more=(), **options):
    write("train.py", TRAIN.replace("{body}", body.replace("\n", "\n    ")))
    return jb.command([*PYTHON, "train.py", "{x}", "{seed}", *more], x=list(choices), **options)


def runs_of(arm, seeds=(0,)):
    return [(setting, seed) for setting in arm.combinations() for seed in seeds]


def scores(arm, seeds=(0,), budget=1, **resources):
    with evaluator(**resources) as each:
        return each.at_budget(budget).evaluate(arm, runs_of(arm, seeds)).validation.tolist()


def calls():
    return len(Path("calls").read_text().splitlines())


def functions(text, name="mine.py"):
    """The names in a file that is loaded as the command line loads it."""
    write(name, f"import jbench as jb, os, sys\n{text}")
    return loading._find("ideas", name)


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: jb.command("python t.py --lr {lr}", lr=LR), "takes no seed"),
        (lambda: jb.command("python t.py {seed} {lr}"), "'lr', which has no axis"),
        (lambda: jb.command("python t.py {seed}", lr=LR), "has no {lr}"),
        (lambda: jb.command("python t.py {seed} > out.txt"), "No shell"),
        (lambda: jb.command("A=1 python t.py {seed}"), "env A=1"),
        (lambda: jb.command("python t.py '{seed}"), "cannot be split"),
        (lambda: jb.command("python t.py {seed} {seed.__class__}"), "Braces"),
        (lambda: jb.command("python t.py {seed}", seed=[1, 2]), "cannot be an axis"),
        (lambda: jb.script(lr=LR)(lambda seed, rate=1: 0), "nearest: rate"),
        (lambda: jb.script()(lambda seed, steps: 0), "'steps', which has no axis"),
        (lambda: jb.script("python t.py"), "jbench.command"),
        (lambda: evaluator_for(jb.adam, TINY, Resources(jobs=2)), "--jobs is for scripts"),
        (lambda: evaluator_for(ANY_SCRIPT, TRACK, Resources(jobs=0)), "--jobs is a whole number"),
        (lambda: evaluator_for(ANY_SCRIPT, TRACK, Resources(executor="slrum")), "nearest: slurm"),
        (lambda: scores(jb.adam), "adam is no script"),
        (lambda: scores(program(), budget=2), "takes no budget"),
        (lambda: scores(program(), seeds=[2**31]), "at most 2146"),
        (lambda: scores(program(files="absent.csv")), "absent.csv among its files"),
        (lambda: scores(jb.command("no-such-program {seed}")), "no-such-program cannot be started"),
    ],
)
def test_a_mistake_is_named(declare, message):
    with pytest.raises(jb.JbenchError) as caught:
        declare()
    assert message in str(caught.value)


def test_a_value_stays_one_argument_and_no_shell_sees_it():
    odd = "a b; touch hit $(touch hit) {seed} 'q\""
    arm = program(f"score = float(x == {odd!r} and sys.argv[3:] == ['--b=0.5', 'toy', '{{x}}'])", [odd])
    arm = jb.command([*arm.build.words, "--b={budget}", "{track}", "{{x}}"], x=[odd])
    with evaluator() as whole:
        assert whole.at_budget(0.5).evaluate(arm, runs_of(arm)).validation.tolist() == [1.0]
    assert not Path("hit").exists()


def test_a_function_gets_what_it_names_and_may_return_curves():
    seen = []

    @jb.script(lr=LR, depth=[2])
    def mine(seed, lr, depth, budget, track):
        seen.append((seed, lr, depth, budget, track))
        points = range(1, seed + 2)
        return {"validation": np.float32(1), "test": np.array(2), "train_curve": points, "curve_steps": points}

    with evaluator() as each:
        results = each.evaluate(mine.disguised("lr", 4), [({"lr": 0.5}, 0), ({"lr": 0.5}, 1), ({"lr": 0.5}, 0)])
        assert each.task_facts().curve_steps == [1, 2] and each.arm_facts(mine, {}).flops is None
    assert seen == [(0, 2.0, 2, 1.0, "toy"), (1, 2.0, 2, 1.0, "toy")]
    np.testing.assert_array_equal(results.train_curve, [[1, np.nan], [1, 2], [1, np.nan]])
    assert results.test.tolist() == [2, 2, 2] and results.validation_curve.shape == (3, 0)


def test_the_result_is_the_last_object_printed():
    draw, decoy = random.Random(0), {"validation": 7, "test": 7}
    for _ in range(300):
        score, before, after = draw.uniform(-9, 9), *("".join(draw.choices('{}"\n:1 é', k=9)) for _ in range(2))
        last = {"first": decoy, "validation": score, "test": 1, "best": decoy, "note": json.dumps(decoy)}
        text = json.dumps(last, indent=draw.choice([None, 0, 2]))
        output = f"{json.dumps(decoy)}\n{before}\nRESULT {text}{after.replace('{', '')}"
        assert printed.result_in(output).result == {"validation": score, "test": 1}


@pytest.mark.parametrize(
    "output", ["{'validation': 1, 'test': 1}", '{"validation": 1}', '{"validation": "1", "test": 1}', ""]
)
def test_anything_else_is_no_result(output):
    assert printed.result_in(output).kind == "no result"


def test_runs_are_stored_and_an_edit_to_what_they_read_trains_again():
    write("parts/helper.py", "from . import deep\nvalue = deep.value")
    write("parts/deep.py", "value = 1")
    write("declared.txt", "0")
    write("named.json", "0")
    body = """from parts import helper
score = helper.value + int(open("declared.txt").read()) + int(open("named.json").read())
open("out.json", "w").write(str(time.time()))"""
    arm = program(body, [1.0], more=["--config=named.json", "out.json"], files=["declared.txt"])
    assert scores(arm) == scores(arm) == [1] and calls() == 2  # One more run checks the stored one.
    edits = [("parts/deep.py", "value = 20", 20), ("declared.txt", "1", 21), ("named.json", "1", 22)]
    for count, (name, text, score) in enumerate(edits, 2):
        write(name, text)
        assert scores(arm) == scores(arm) == [score] and calls() == 2 * count


def test_a_shell_script_and_a_module_are_followed_to_their_imports():
    write("go.sh", "python -m tool.train $1")
    files = [
        Path(write(f"tool/{name}.py", text)).resolve() for name, text in (("train", "import tool.net"), ("net", ""))
    ]
    write("tool/unused.py", "")
    assert Sources(jb.command("python -m tool.train {seed}")).files == sorted(files)
    assert Sources(jb.command("sh go.sh {seed}")).files == sorted([*files, Path("go.sh").resolve()])


def test_a_function_with_no_file_is_known_by_its_code_and_all_that_it_uses():
    cell = """
import numpy as np
data, epochs = np.arange(3), 3
class Net:
    def width(self): return 8
def make(noise):
    return lambda seed, scale=1: (data, epochs, Net, noise, {"a", "b"})
function = make(0.1)
"""

    def digest(text):
        names = {"__name__": "__main__"}
        exec(text, names)
        return Sources(jb.script(names["function"])).digest

    edits = [("(3)", "(4)"), (", 3", ", 4"), ("8", "9"), ("0.1", "0.2"), ("=1", "=2"), ('"b"', '"c"')]
    assert digest(cell) == digest(f"unused = 1\n{cell}")
    assert len({digest(cell), *(digest(cell.replace(*edit)) for edit in edits)}) == len(edits) + 1


def test_a_function_that_records_its_calls_is_still_the_same_function():
    seeds, count, scale = [], {"calls": 0}, [1]

    @jb.script
    def mine(seed):
        seeds.append(seed)
        count["calls"] += 1
        return {"validation": scale[0], "test": 0}

    assert scores(mine) == scores(mine) == [1]
    seeds.append("by someone else")
    assert scores(mine) == [1] and count["calls"] == 3
    scale[0] = 2
    assert scores(mine) == [2]


def test_an_edit_during_the_experiment_stops_it_and_stores_nothing():
    arm = program("score = 1.0\nopen('train.py', 'a').write('# edited')")
    with pytest.raises(jb.JbenchError, match="train.py changed while"):
        scores(arm)
    assert not list(Path("cache").rglob("*.chunk"))


def test_failures_are_counted_by_kind_and_only_crashes_are_tried_again():
    body = """score = 1.0 + seed
if x == "crash": raise ValueError("its own words")
if x == "silent": sys.exit(0)
if x == "nan": print('{"validation": 0, "test": NaN}'); sys.exit(0)
if x == "killed": os.kill(os.getpid(), 9)"""
    arm = program(body, ["fine", "crash", "silent", "nan", "killed"])
    with evaluator() as each:
        results, warnings = each.evaluate(arm, runs_of(arm)), each.arm_facts(arm, {}).warnings
    assert np.isnan([results.validation, results.test]).tolist() == [[False, True, True, True, True]] * 2
    kinds = ["crashed", "scored NaN", "was killed", "gave no result"]
    assert [each.partition(",")[0] for each in warnings] == [f"1 of the 5 runs of train {kind}" for kind in kinds]
    assert "its own words" in Path(warnings[0].partition(" is ")[2].removesuffix(".")).read_text()
    with evaluator() as each:
        each.evaluate(arm, runs_of(arm))
        assert (each.reused, each.trained) == (2, 3)


def test_a_time_out_kills_the_run_and_is_kept_until_the_limit_is_raised():
    arm = program("score = 1.0\nwhile not os.path.exists('go'): time.sleep(0.01)", [1.0])
    for trained in (1, 0):
        with evaluator(time_limit=0.2) as each:
            assert each.attempt(arm, runs_of(arm))[0][1].kind == "timed out" and each.trained == trained
    assert not [each for each in psutil.Process().children(recursive=True) if "train.py" in each.cmdline()]
    write("go", "")
    assert scores(arm, time_limit=600) == [1]


def test_a_script_that_always_fails_stops_at_once_with_its_own_error():
    with pytest.raises(jb.JbenchError, match=r"(?s)fails at every setting.*\.log.*No module named 'absent'"):
        scores(program("import absent"), seeds=range(200))
    assert calls() <= 5


def test_a_choice_that_always_fails_does_not_stop_the_others():
    arm = program("score = 1 / float(x)", [1.0, 0.0])
    with evaluator() as each:
        assert np.isnan(each.evaluate(arm, [({"x": 0.0}, seed) for seed in range(4)]).test).all()


def test_a_run_that_is_ended_from_outside_runs_again_and_is_never_held_against_the_script():
    once = "score = 1.0\nif not os.path.exists('hit'): open('hit', 'w'); os.kill(os.getppid(), 9); time.sleep(600)"
    assert scores(program(once, [1.0])) == [1] and calls() == 2
    with pytest.raises(jb.JbenchError, match="stopped from outside 3 times"):
        scores(program("os.kill(os.getpid(), 15)"))


def test_a_script_that_ignores_its_seed_draws_a_warning():
    for body, warned in (("score = float(x)", True), ("score = float(x) + seed", False)):
        arm = program(body)
        with evaluator() as each:
            each.evaluate(arm, [({"x": 1.0}, 0), ({"x": 2.0}, 1)])
            assert any("ignores its seed" in warning for warning in each.arm_facts(arm, {}).warnings) == warned


def test_a_files_function_runs_apart_with_the_files_own_set_up_and_without_jax():
    write("my folder/helper.py", "offset = 10")
    text = """
os.environ["SET_UP"] = str(os.getpid())
@jb.script(x=["fine", "exit", "after"])
def mine(seed, x):
    import helper
    os.write(1, b"from C")
    if x == "exit":
        os._exit(3)
    assert os.environ["SET_UP"] == str(os.getpid()) and "jax" not in sys.modules
    return {"validation": helper.offset + seed, "test": 0}
idea = jb.Idea(jb.ScriptTrack("toy"), mine, mine)
"""
    arm = functions(text, "my folder/mine.py").mine
    del os.environ["SET_UP"]
    with evaluator() as each:
        (run, fine), (_, exited), (_, after) = each.attempt(arm, runs_of(arm, [1]))
    assert (fine.error, exited.kind, after.result["validation"]) == ("", "crashed", 11)
    assert run.log.read_text() == "# mine(x='fine', seed=1)\nfrom C"


def test_all_evaluators_keep_to_the_jobs_and_each_job_has_its_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    # A run holds its GPU's file, which fails if another has it, and the first waits until both GPUs were used.
    body = """gpu = os.environ["CUDA_VISIBLE_DEVICES"]
open(f"held{gpu}", "x"), open(f"used{gpu}", "w")
while not (os.path.exists("used3") and os.path.exists("used5")): time.sleep(0.01)
os.remove(f"held{gpu}")
score = float(gpu)"""
    arm = program(body, more=["{budget}"])
    with evaluator() as one, evaluator() as other, concurrent.futures.ThreadPoolExecutor() as threads:
        each = [one, other.at_budget(2)]
        results = list(threads.map(lambda each: each.evaluate(arm, runs_of(arm, [0, 1])).validation, each))
        assert set(np.ravel(results)) == {3, 5} and one.parallel_runs == 2 and one.seconds_a_run(arm) > 0
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert processes.visible_gpus() == []


def test_a_futures_executor_gives_the_same_scores_and_a_lost_job_runs_again():
    class Losing(concurrent.futures.ThreadPoolExecutor):
        lost = 0

        def submit(self, *task):
            self.lost += 1
            return super().submit(*task) if self.lost > 1 else super().submit(lambda: 1 / 0)

    with Losing(2) as executor:
        assert scores(program(), seeds=[0, 1], executor=executor) == [1, 2, 2, 3]


def test_dask_gives_the_same_scores():
    pytest.importorskip("distributed")
    assert scores(program(), seeds=[0, 1], executor="dask:n_workers=2") == [1, 2, 2, 3]


def test_an_executors_options_and_its_missing_library(monkeypatch):
    written = "partition=gpu,long, time=60,mail-type=END,exclusive=true,gres=gpu:1"
    options = {"partition": "gpu,long", "time": "60", "mail_type": "END", "exclusive": "true", "gres": "gpu:1"}
    assert clusters._options(written) == options
    monkeypatch.setitem(sys.modules, "submitit", None)
    with pytest.raises(jb.JbenchError, match=r'pip install "\.\[slurm\]"'):
        evaluator(executor="slurm")


@pytest.mark.parametrize(("ending", "executor"), [(signal.SIGKILL, "None"), (signal.SIGINT, "ThreadPoolExecutor(1)")])
def test_a_stopped_experiment_leaves_no_process_and_keeps_its_finished_runs(ending, executor):
    body = """score = float(x)
if x == "2.0" and not os.path.exists("pids"):
    child = os.fork()
    if child: open("draft", "w").write(f"{os.getpid()} {child}"); os.rename("draft", "pids")
    else: os.setsid()
    time.sleep(600)"""
    arm = program(body)
    driver = f"""
import signal, jbench as jb
from concurrent.futures import ThreadPoolExecutor
from jbench.execution import store
from jbench.execution.scripts.evaluator import ScriptEvaluator
signal.signal(signal.SIGINT, signal.default_int_handler)
evaluator = ScriptEvaluator(jb.ScriptTrack("toy"), store.ResultStore(), executor={executor})
evaluator.evaluate(jb.command({arm.build.words}, x=[1.0, 2.0]), {runs_of(arm)})
"""
    with subprocess.Popen([sys.executable, "-c", driver], stderr=subprocess.DEVNULL) as process:
        try:
            until(Path("pids").exists)
        finally:
            process.send_signal(ending)
    until(lambda: all(gone(int(pid)) for pid in Path("pids").read_text().split()))
    assert scores(arm) == [1, 2] and calls() == 4


def test_a_command_runs_beside_the_file_that_declares_it():
    write("my folder/train.py", "print(open('result.txt').read())")
    write("my folder/result.txt", '{"validation": 4, "test": 4}')
    arm = functions(f"arm = jb.command({[*PYTHON, 'train.py', '{seed}']})", "my folder/mine.py").arm
    assert scores(arm) == [4] and math.isfinite(scores(arm, cache=False)[0])


def test_a_baseline_that_mostly_fails_gives_no_verdict():
    def run(seed, lr, broken):
        loss = math.nan if broken and seed % 8 else 1 + random.Random(seed).random() + math.log10(lr / 0.01) ** 2
        return {"validation": loss, "test": loss}

    baseline, idea = (jb.script(run, lr=LR, broken=[broken]) for broken in (True, False))
    report = jb.benchmark(jb.Idea(TRACK, idea, baseline=baseline), cache=False, out="run")
    assert report.practical_verdict is None and "no score on 7 of 8 seeds" in report.findings.rows[0].details.invalid
    cli("verify", "run")


def test_files_of_one_name_in_two_folders_each_train_their_own_module():
    text = "@jb.script(x=[1.0])\ndef run(seed, x):\n    import model\n    return {'validation': model.LOSS, 'test': 0}"
    for folder, loss in (("old", 1), ("new", 2)):
        write(f"{folder}/model.py", f"LOSS = {loss}")
    arms = [functions(text, f"{folder}/idea.py").run for folder in ("new", "old")]
    assert [scores(arm) for arm in arms] == [[2], [1]]


def test_two_copies_of_a_command_never_share_their_runs():
    for folder, score in (("old", 1), ("new", 2)):
        write(f"{folder}/train.py", TRAIN.replace("{body}", "score = float(open('settings').read())"))
        write(f"{folder}/settings", str(score))
    words = [*PYTHON, "train.py", "{x}", "{seed}"]
    folders = [Path(name).absolute() for name in ("old", "new")]
    assert [scores(jb.command(words, x=[1.0], folder=folder)) for folder in folders] == [[1], [2]]
    old, new = (functions(f"run = jb.command({words}, x=[1.0])", f"{folder}/idea.py").run for folder in folders)
    with evaluator() as each, pytest.raises(jb.JbenchError, match="cannot tell them apart"):
        each.prepare(old)
        each.prepare(new)


def test_what_an_installed_factory_made_is_known_by_its_arguments():
    def digest(optimizer):
        return Sources(jb.script(lambda seed: optimizer)).digest

    made = [optax.adam(1e-3), optax.adam(1e-2), optax.sgd(1e-3), optax.adam(1e-3)]
    digests = list(map(digest, made))
    assert len(set(digests)) == 3 and digests[0] == digests[-1]


@pytest.mark.parametrize(
    "line",
    ["cd src && python train.py", 'python "$HERE/src/train.py"', "cd src; python -m train", "python src/train.py"],
)
def test_a_shell_script_is_followed_into_other_folders(line):
    write("src/train.py", "import layers")
    write("src/layers.py", "")
    write("run.sh", line)
    assert {path.name for path in Sources(jb.command("sh run.sh {seed}")).files} == {"run.sh", "train.py", "layers.py"}


def test_a_file_named_after_the_track_is_followed_to_its_imports():
    write("train_toy.py", "import layers")
    write("layers.py", "")
    assert Path("layers.py").resolve() in Sources(jb.command("python train_{track}.py {seed}")).files


def test_runs_during_which_an_input_was_edited_are_not_reused():
    write("data", "1")
    edit = "score = float(open('data').read())\nif seed == 1 and score == 1: open('data', 'w').write('2.0')"
    arm = program(edit, choices=[1.0], more=["data"])
    with evaluator(jobs=1) as each:
        assert [each.evaluate(arm, runs_of(arm, [seed])).validation[0] for seed in range(3)] == [1, 1, 2]
        assert "data was edited during" in each.arm_facts(arm, {}).warnings[0]
    assert scores(arm, range(3)) == [2, 2, 2]


def test_a_time_limit_holds_for_stored_runs_too():
    arm = program("time.sleep(0.2 * seed); score = 1.0", choices=[1.0])
    assert scores(arm, [0, 3]) == [1, 1]
    assert np.isnan(scores(arm, [0, 3], time_limit=0.5)).tolist() == [False, True] and calls() == 3
