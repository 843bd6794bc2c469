"""Where only the extra `test-base` is installed, skips the tests that need the rest of `test`.

With PyTorch installed it does nothing, so that a missing package fails its tests.
"""

from importlib.util import find_spec

import pytest

HAS_TORCH = find_spec("torch") is not None
HEAVY = {"torch", "transformers", "sentence_transformers", "triton", "ray", "playwright"}

# For a test in which it is hotcold that imports PyTorch, and reports it in its own words.
needs_torch = pytest.mark.skipif(not HAS_TORCH, reason="needs torch")


def _skip_if_it_lacks_a_package(report, call):
    error = call.excinfo and call.excinfo.value
    if isinstance(error, pytest.Collector.CollectError):
        error = error.__cause__
    if not HAS_TORCH and isinstance(error, ModuleNotFoundError) and error.name in HEAVY:
        report.outcome, report.longrepr = "skipped", (report.fspath, 1, f"needs {error.name}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    return _skip_if_it_lacks_a_package(report, report.call)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    return _skip_if_it_lacks_a_package((yield), call)
