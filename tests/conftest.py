import gc
import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its idle threads would spin on the other worker's core.

import jax
import pytest

# The tests' programs are tiny, so their time is compilation. The processes that tests start inherit this.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
if jax.__version_info__ < (0, 11):  # The older code generator is twice as quick, and later versions refuse the flag.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
# Where this is set, each process that a test starts would compile jbench's source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# With this set, the images track reads the folder or fails, and never fetches.
os.environ.setdefault("JBENCH_FASHION_MNIST", "/usr/share/datasets/fashion-mnist")
# As in the command line: tracing would spend much of its time on source locations and on collecting garbage.
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(100_000, 10, 50)


def pytest_collection_finish():
    gc.freeze()  # What was imported stays, and need not be searched for garbage.


@pytest.fixture(scope="session", autouse=True)
def lowest_optimisation_level():
    """The engine asks for a higher level for some programs, which then take 2.5 times as long to compile."""
    compile_with = jax.stages.Lowered.compile

    def compile_quickly(lowered, compiler_options=None, **more):
        options = dict(compiler_options or {})
        options.pop("xla_backend_optimization_level", None)
        return compile_with(lowered, options, **more)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.stages.Lowered, "compile", compile_quickly)
        yield


@pytest.fixture(scope="session", autouse=True)
def shared_compilations(tmp_path_factory):
    """Tests share compiled programs, also with the processes that they start, and nothing else."""
    folder = str(
        tmp_path_factory.getbasetemp().parent / "programs"
        if "PYTEST_XDIST_WORKER" in os.environ
        else tmp_path_factory.mktemp("programs")
    )
    for name, value in (("jax_compilation_cache_dir", folder), ("jax_persistent_cache_min_compile_time_secs", 0)):
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)
    os.environ["JBENCH_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def blank_figures(monkeypatch):
    """For tests that never look at a page. jbench still fills each figure, and matplotlib does not lay it out."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, file, **_: file.write(b"<svg></svg>"))


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JBENCH_CACHE_DIR", str(tmp_path / "cache"))
