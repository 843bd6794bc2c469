"""Whole processes stay inside the default budget. `benchmarks peak-memory` has every case."""

import sys

import pytest

from benchmarks.memory.loads import Budget, peak_gib
from benchmarks.memory.models import MODELS, save

BUDGET = Budget(0.33, given=False)


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
@pytest.mark.parametrize(
    ("model", "load", "requests"),
    [("dense", "streams", 34), ("sliding", "server", 32), ("recurrent", "threads", 12)],
)
def test_the_peak_is_inside_the_default_budget(tmp_path, model, load, requests):
    path = save(MODELS[model], tmp_path / "model.hotcold")
    assert peak_gib(path, load, requests, BUDGET, python=None) <= BUDGET.gib


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
def test_experts_fill_what_sequences_leave_of_the_budget_and_no_more(tmp_path):
    path = save(MODELS["mixture"], tmp_path / "model.hotcold")
    assert 0.9 <= peak_gib(path, "streams", 3, BUDGET, python=None) / BUDGET.gib <= 1
