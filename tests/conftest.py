"""Shared fixtures, and what pytest-xdist needs. Shared helpers are in support/."""

import gc
import os
import signal

import pytest
from hubs import hub, pauses  # noqa: F401  (fixtures)
from platforms import WINDOWS
from threadpoolctl import OpenBLASController
from tiny import save_llama
from without_torch import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401

import hotcold
from hotcold.offline.quality import auto

# These start first, so that no worker is left with one of them at the end.
LONGEST = ["test_real_model.py", "test_other_processors.py"]
# Its benchmark counts page faults, as Windows cannot.
collect_ignore = ["benchmarks/test_frontier.py"] if WINDOWS else []


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Workers get one BLAS thread, since OpenBLAS's threads spin while they wait for each other,
    # which is ruinous on busy cores. The kernels keep their own threads.
    if hasattr(config, "workerinput"):
        OpenBLASController.set_num_threads = lambda *_: None  # or `prepare` would add threads
    elif config.getoption("numprocesses", None):
        os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1", OMP_WAIT_POLICY="passive")


@pytest.fixture(autouse=True, scope="session")
def tiny_models_skip():
    """Skipping saves them no time and multiplies their KL, but most tests are about skipping."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(auto, "LEAST_SAVING", -float("inf"))
        patch.setattr(auto, "ALLOWANCE", float("inf"))
        yield


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in LONGEST)


def pytest_collection_finish():
    """The imported libraries are half a million objects, which no later collection need visit."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Keeps every test out of the user's own cache."""
    monkeypatch.setenv("HOTCOLD_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("tiny") / "llama")


@pytest.fixture(scope="session")
def tiny_packed(tiny_folder):
    return hotcold.prepare(tiny_folder, tiny_folder.parent / "tiny.hotcold", quiet=True)
