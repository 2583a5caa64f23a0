"""A git repository with a training script whose true score is a constant in its code."""

import subprocess
import sys
from pathlib import Path

from support import write

# The seed's luck is shared by all revisions, and the rest follows from the code, as a new layer shifts all weights.
TRAIN = """
import os, random, sys
from model import LOSS, TAG
seed = int(sys.argv[1])
if "CALLS" in os.environ:
    open(os.environ["CALLS"], "a").write(f"{TAG} {seed}\\n")
loss = LOSS + random.Random(seed).gauss(0, 0.05) + random.Random(f"{TAG} {seed}").gauss(0, 0.002)
"""
COMMAND = ["--score", "val_loss", "--", sys.executable, "-S", "train.py", "{seed}"]


def git(*words):
    who = ["-c", "user.name=jbench", "-c", "user.email=jbench@example.invalid", "-c", "commit.gpgsign=false"]
    return subprocess.run(["git", *who, *words], check=True, capture_output=True, text=True).stdout.strip()


def commit(message="change"):
    git("add", "--all")
    git("commit", "--allow-empty", "--message", message)
    return git("rev-parse", "HEAD")


def model(loss, tag=None):
    write("model.py", f"LOSS, TAG = {loss}, {tag or loss!r}")


def script(more=""):
    write("train.py", f"{TRAIN}{more}\nprint('val_loss:', loss)\n")


def start(monkeypatch, more=""):
    """Make the repository and enter it. Gives the file that lists the script's runs."""
    calls = Path(write("calls", "")).absolute()
    monkeypatch.setenv("CALLS", str(calls))
    Path("my project").mkdir()
    monkeypatch.chdir("my project")
    git("init", "--initial-branch=main")
    write(".gitignore", "data/\ncheckpoints/\n__pycache__/\n")
    script(more)
    model(1.0)
    commit("start")
    return calls


def contents():
    """Every file of the checkout and of its .git."""
    paths = [path for path in Path().rglob("*") if path.is_file() and "jbench-runs" not in path.parts]
    return {path: path.read_bytes() for path in paths}
