"""`jbench diff`: each arm runs its own revision, the checkout stays as it was, and the gates."""

import json
import os
import signal
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
import repositories
from repositories import COMMAND, commit, contents, git, model, script
from support import cli, start, write

import jbench as jb
from jbench.execution.scripts import copies
from jbench.execution.scripts.evaluator import ScriptEvaluator


@pytest.fixture(autouse=True)
def calls(own_folders, blank_figures, monkeypatch):
    return repositories.start(monkeypatch)


def diff(*words, code=0):
    return json.loads(cli("diff", "--json", *words, *COMMAND, code=code).stdout)


def printed(code, *revisions, flags=("-S",), **options):
    """What this Python code prints as its score in each revision."""
    words = [sys.executable, *flags, "-c", code, "{seed}"]
    arms = [jb.command(words, revision=each, folder=Path.cwd(), **options) for each in revisions]
    with closing(ScriptEvaluator(jb.ScriptTrack("toy"))) as evaluator:
        return [float(evaluator.evaluate(arm, [({}, 0)]).test[0]) for arm in arms]


def test_uncommitted_edits_get_a_verdict_and_the_checkout_stays_as_it_was(calls):
    write("data/offset", "2")
    script("loss += float(open('data/offset').read()); open('output', 'x')")
    commit()
    model(0.5)
    git("stash")
    write("new.py", "LOSS = 0.7")
    write("model.py", "from new import LOSS; TAG = 'staged'")
    git("add", "model.py")
    write("model.py", "from new import LOSS; TAG = 'not staged'")
    status = git("status", "--porcelain")
    before = contents()
    report = diff("main", "--require", "helps", "--out", "jbench-runs/x")
    assert report["bench_report"]["comparison"]["delta_mean"] == pytest.approx(-0.3, abs=0.01)
    assert report["bench_report"]["comparison"]["baseline_mean"] == pytest.approx(3, abs=0.1)
    assert contents() == before and git("status", "--porcelain") == status
    assert "not staged" in calls.read_text() and "working tree beats main" in report["verdict"]
    cli("verify", "jbench-runs/x", "--rerun")
    commit()
    budget = diff("HEAD~1", "HEAD")["bench_report"]["budget"]
    assert (budget["runs_trained"], budget["runs_reused"], budget["runs_checked"]) == (0, 16, 2)


@pytest.mark.parametrize("how", ["PYTHONPATH", "path file", "finder", "installed", "nothing"])
def test_each_revision_imports_its_own_package(how, monkeypatch, tmp_path):
    write("src/mine/__init__.py", "from .part import LOSS")
    write("src/mine/part.py", "LOSS = 1")
    commit()
    write("src/mine/part.py", "LOSS = 2")
    source, packages = Path("src").resolve(), tmp_path / "site-packages"
    packages.mkdir()
    if how == "PYTHONPATH":
        monkeypatch.setenv("PYTHONPATH", str(source))
    elif how == "path file":
        write(packages / "mine.pth", str(source))
    elif how == "finder":
        find = f"lambda name, *_: m.PathFinder.find_spec(name, [{str(source)!r}])"
        write(packages / "mine.pth", "import finder")
        finder = f"sys.meta_path.append(types.SimpleNamespace(find_spec={find}))"
        write(packages / "finder.py", f"import sys, types, importlib.machinery as m; {finder}")
    elif how == "installed":
        write(packages / "mine/__init__.py", "LOSS = 3")
        write(packages / "mine-1.dist-info/RECORD", "mine/__init__.py,,")
        write(packages / "mine-1.dist-info/direct_url.json", '{"dir_info": {}, "url": "file:///x"}')
    # The source folder goes last, as it does when Python reads these files before sitecustomize.
    code = f"import site, sys; last = sys.path.pop(); site.addsitedir({str(packages)!r}); sys.path.append(last)"
    assert printed(f"{code}; import mine; print(mine.LOSS)", "HEAD", "working tree", flags=()) == [1, 2]


def test_a_copy_has_what_a_checkout_has(monkeypatch):
    write("../beside", "10")
    write(".gitattributes", "kept export-ignore")
    write("inner/kept", "1")
    first = commit()
    git("update-index", "--assume-unchanged", "inner/kept")
    write("inner/kept", "2")
    monkeypatch.chdir("inner")
    code = f"print(int(open('''{Path('kept').resolve()}''').read()) + int(open('../../beside').read()))"
    assert printed(code, "HEAD", "working tree") == [11, 12]
    assert printed(f"import os; print(int(os.popen('git rev-parse HEAD').read().strip() == '{first}'))", "main") == [1]


def test_the_working_tree_is_frozen_at_the_start():
    write("data/x", "1")
    code = "from model import LOSS; print(LOSS + int(open('data/x').read()))"
    arm = jb.command([sys.executable, "-S", "-c", code, "{seed}"], revision="working tree", folder=Path.cwd())
    with closing(ScriptEvaluator(jb.ScriptTrack("toy"))) as evaluator:
        evaluator.prepare(arm)
        model(5.0)
        write("data/x", "7")
        assert evaluator.evaluate(arm, [({}, 0)]).test.tolist() == [2]


def test_a_run_that_changes_an_ignored_path_voids_the_verdict():
    write("checkpoints/last", "mine")
    script("os.makedirs('checkpoints', exist_ok=True); open('checkpoints/last', 'w').write('theirs')")
    commit()
    model(0.5)
    assert "A run changed checkpoints" in diff("main", "--require", "helps", code=1)["voiding_warnings"][0]
    assert Path("checkpoints/last").read_text() == "mine"
    diff("main", "--require", "helps", "--without", "checkpoints")


def test_a_checkpoint_that_only_the_working_tree_has_voids_the_verdict():
    script("loss *= 0.9 if os.path.exists('last.ckpt') else 1; open('last.ckpt', 'w').write('theirs')")
    commit()
    write("last.ckpt", "mine")
    model(1.0, "another tag")
    assert "A run changed last.ckpt" in diff("main", "--require", "helps", code=1)["voiding_warnings"][0]
    diff("main", "--require", "inconclusive", "--without", "last.ckpt")


@pytest.mark.parametrize(("shared_bytes", "is_spared"), [(100, True), (0, False)])
def test_a_large_ignored_file_is_spared_or_the_warning_says_that_it_was_not(monkeypatch, shared_bytes, is_spared):
    monkeypatch.setattr(copies, "_MOST_BYTES", 0)
    monkeypatch.setattr(copies, "_MOST_SHARED_BYTES", shared_bytes)
    write("checkpoints/last", "mine")
    script("open('checkpoints/last', 'w').write('theirs')")
    warning = diff("main")["voiding_warnings"][0]
    assert (Path("checkpoints/last").read_text() == "mine") == ("your own files" not in warning) == is_spared


def test_a_path_is_left_out_of_a_folder_that_is_too_large_to_copy(monkeypatch):
    monkeypatch.setattr(copies, "_MOST_FILES", 1)
    for name in ("data/a", "data/b", "data/run/last"):
        write(name, "")
    checkout = copies.Checkout(Path.cwd(), [Path.cwd() / "data/run"], [])
    with copies.Copy(**checkout.copy_of("main")).made() as top:
        assert sorted(os.listdir(top / "data")) == ["a", "b"]


def test_an_ignored_link_to_a_tracked_file_leads_to_each_revisions_own():
    write("config", "1")
    commit()
    Path("data").symlink_to("config")
    write(".git/info/exclude", "data")
    write("config", "2")
    assert printed("print(open('data').read())", "main", "working tree") == [1, 2]


def test_a_run_may_ask_git_for_its_tag_and_its_changes():
    git("tag", "7")
    model(0.5)
    ask = "import subprocess; print(len(subprocess.check_output('git {}'.split()).split()))"
    assert printed(ask.format("status --porcelain"), "main", "working tree") == [0, 2]
    assert printed(ask.format("describe --tags"), "main") == [1]


def test_a_submodule_is_taken_at_its_pinned_commit_or_refused_by_name(monkeypatch):
    def in_part(loss):
        with monkeypatch.context() as inside:
            write("part/loss", loss)
            inside.chdir("part")
            git("init")
            commit()

    for loss in ("1", "2"):
        in_part(loss)
        commit()
    code = "print(open('part/loss').read())"
    assert printed(code, "HEAD~1", "working tree") == [1, 2]
    write("part/loss", "3")
    with pytest.raises(jb.JbenchError, match="submodule part has uncommitted"):
        printed(code, "working tree")
    os.rename("part", "../elsewhere")
    with pytest.raises(jb.JbenchError, match="submodule part lacks"):
        printed(code, "HEAD")


def test_a_large_file_that_was_not_fetched_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    write(".gitattributes", "*.bin filter=lfs")
    write("weights.bin", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    commit()
    with pytest.raises(jb.JbenchError, match="Git LFS has not fetched weights.bin"):
        printed("print(1)", "HEAD")


@pytest.mark.parametrize(
    ("loss", "tag", "margin", "code", "seeds"),
    [(1.0, None, 1e-9, 0, 8), (1.05, "large", 1, 1, 8)],
)
def test_no_harm_passes_identical_scores_and_fails_a_loss(loss, tag, margin, code, seeds):
    model(loss, tag)
    write("README", "")
    report = diff("main", "--require", "no-harm", "--margin", margin, "--seeds", "auto", code=code)
    assert report["bench_report"]["n_seeds"] == seeds and report["bench_report"]["comparison"]["margin"] is None


def test_no_harm_fails_where_the_new_code_crashes_on_a_seed():
    script("assert seed != 5")
    assert "no score on 1 seed" in cli("diff", "main", "--require", "no-harm", "--margin", 50, *COMMAND, code=1).stderr


def test_max_runs_is_never_passed_and_the_last_whole_look_stands(calls):
    model(1.0, "other luck")
    assert "--max-runs 9" in diff("main", "--max-runs", 9, code=3)["error"]
    assert len(calls.read_text().splitlines()) <= 9
    calls.write_text("")
    report = diff("main", "--max-runs", 20, "--seeds", "auto", "--no-cache")
    assert report["bench_report"]["n_seeds"] == 8 and len(calls.read_text().splitlines()) == 16
    assert any("--max-runs" in warning for warning in report["warnings"])


def test_the_seed_may_go_into_a_variable_and_higher_may_be_better():
    model(1.1)
    words = ["sh", "-c", f'"{sys.executable}" -S train.py $LUCK']
    result = cli("diff", "main", "--seed-env", "LUCK", "--score", "val_loss", "--higher-is-better", "--", *words)
    assert result.stdout.startswith("HELPS")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nowhere", *COMMAND], "Unknown revision 'nowhere'"),
        (["main", "HEAD", *COMMAND], "main and HEAD have the same files"),
        (["main", *COMMAND[:-1]], "takes no seed"),
        (["main", "python", "train.py"], "Put -- before"),
        (["main", "--score", *COMMAND[2:]], "requires an argument"),
        (["main", "--"], "Give the command"),
        (COMMAND, "Name one revision or two"),
        (["main", "--require", "no-harm", *COMMAND], "--margin"),
        (["main", "--without", "train.py", *COMMAND], "that git does not track"),
        (["main...HEAD", *COMMAND], "git merge-base"),
        (["main", "--score", "val_acc", *COMMAND[2:]], "Is a higher val_acc better?"),
        (["main", "--select-by", "val_acc", *COMMAND], "with the lowest val_acc"),
        (["main", *COMMAND, "{lr}"], "after --set"),
        (["main", "--set", "lr=log_range(1,2", *COMMAND, "{lr}"], "closing bracket"),
        (["main", "--score", "val_los", *COMMAND[2:]], "The names that it printed: val_loss."),
    ],
)
def test_bad_input_is_named_and_changes_nothing(words, message):
    model(0.5)
    before = sorted(Path().iterdir())
    assert message in cli("diff", *words, code=2).stderr and sorted(Path().iterdir()) == before


def test_outside_a_repository(monkeypatch, tmp_path):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    monkeypatch.chdir(tmp_path)
    assert "is not in a git repository" in cli("diff", "main", *COMMAND, code=2).stderr


def test_ctrl_c_leaves_the_checkout_as_it_was_and_no_copy(calls, tmp_path):
    script("import time; time.sleep(600)")
    commit()
    model(0.5)
    (tmp_path / "temporary").mkdir()
    before, deadline = contents(), time.monotonic() + 120
    with start("diff", "main", *COMMAND, TMPDIR=str(tmp_path / "temporary")) as process:
        while not calls.read_text() and time.monotonic() < deadline and process.poll() is None:
            time.sleep(0.05)
        copies = list((tmp_path / "temporary").iterdir())
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130 and copies and not any(map(Path.exists, copies)) and contents() == before
