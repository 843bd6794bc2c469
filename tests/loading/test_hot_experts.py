"""What a user's traffic picked fills the cache of experts at the next start."""

import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from budgets import budget_for, count_only_the_model
from commands import call
from platforms import posix_only
from servers import stepped
from small_mixtures import PLAIN, small_mixture

import hotcold
from hotcold import store
from hotcold.formats.packed import PackedFile
from hotcold.formats.profile import Profile, add_to_profile, read_profile, this_file
from hotcold.loading import hot_experts
from hotcold.weights.disk import Disk
from hotcold.weights.popularity import Popularity

CONTEXT = 64


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return small_mixture(PLAIN).save(tmp_path_factory.mktemp("hot") / "mixture.hotcold")


@pytest.fixture
def path(original, tmp_path, monkeypatch):
    count_only_the_model(monkeypatch)
    monkeypatch.setattr(hot_experts, "_PACKED_TOKENS", 1)  # so that a short reply outweighs it
    return shutil.copy(original, tmp_path / "mixture.hotcold")


def load(path, **options):
    budget = budget_for(path, 0.4, CONTEXT)
    return hotcold.load(path, 1, CONTEXT, device="cpu", ram_budget=budget, quiet=True, **options)


def first_held(path, **options):
    with load(path, **options) as llm:
        llm.loaded.ram.store.filler.wait()
        return llm.loaded.ram.store.cache.held()


def talk(path):
    with load(path, speculate="off") as llm:
        llm.generate([7], 12, ignore_eos=True)


def stored(path):
    packed = PackedFile(path)
    return read_profile(store.hot_experts_path(path), packed, this_file(packed))


def test_the_next_start_holds_what_was_picked_most_and_starts_add_up(path):
    before = first_held(path)
    assert not store.hot_experts_path(path).exists()
    talk(path)
    held, counts = first_held(path), stored(path).counts
    assert counts[held].min() >= counts[~held].max() and (held != before).any()
    talk(path)
    assert stored(path).tokens == 24 and np.array_equal(stored(path).counts, 2 * counts)


def test_old_counts_fade_by_less_than_one_at_a_time(path, monkeypatch):
    monkeypatch.setattr(hot_experts, "_KEPT_TOKENS", 20)
    packed, popularity = PackedFile(path), Popularity((2, 12))
    hot = hot_experts.HotExperts(packed, popularity)
    hot.saving = True
    for expert in [0] * 3 + [1] * 60:
        popularity.count(0, np.eye(12)[expert], 1)
        hot.save()
    assert stored(path).counts[0, :2].tolist() == [0, 21]


def test_they_are_kept_after_the_working_directory_has_changed(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    with load(Path(path.name), speculate="off") as llm:
        monkeypatch.chdir(path.parent.parent)
        llm.generate([7], 2, ignore_eos=True)
    assert stored(path).tokens == 2


def test_a_named_profile_comes_first(path, tmp_path):
    talk(path)
    others = ~first_held(path)
    add_to_profile(named := tmp_path / "named.profile", PackedFile(path), Profile(1 * others, 1))
    assert others[first_held(path, profile=named)].all()


def test_a_server_and_a_command_keep_theirs(path, capsys):
    with stepped(load(path, speculate="off")) as server:
        server.stepper.let_go()
        server.json("/v1/completions", {"prompt": [7], "max_tokens": 3, "ignore_eos": True})
    assert (served := stored(path).tokens) >= 3
    flags = "--ram-budget", budget_for(path, 0.4, CONTEXT), "--device", "cpu", "-c", CONTEXT
    assert call(capsys, "run", path, *flags, "--raw", "-p", "a", "-n", 2).status == 0
    assert stored(path).tokens > served


def test_a_program_that_never_closes_its_model_keeps_them_and_ends(path):
    script = (
        "import sys, hotcold; from hotcold.loading import ram\n"
        "ram.own_memory_bytes = ram.working_bytes = lambda *_: 0\n"
        "llm = hotcold.load(sys.argv[1], 1, 64, device='cpu', ram_budget=float(sys.argv[2]), "
        "quiet=True)\n"
        "llm.generate([7], 1)"
    )
    command = [sys.executable, "-c", script, path, str(budget_for(path, 0.4, CONTEXT))]
    result = subprocess.run(command, capture_output=True, timeout=120, check=True)
    assert not result.stderr and stored(path).tokens == 1


@pytest.mark.parametrize("fault", ["empty", "damaged", "stale"])
def test_a_bad_file_is_ignored_and_replaced(path, fault):
    talk(path)
    file = store.hot_experts_path(path)
    if fault == "stale":
        replace(small_mixture(PLAIN), seed=5).save(path)
    else:
        file.write_bytes(b"" if fault == "empty" else file.read_bytes()[:-1] + b"?")
    held = first_held(path)
    counts = np.stack([layer.counts for layer in PackedFile(path).layers()])
    assert counts[held].min() >= counts[~held].max()
    talk(path)
    assert stored(path).tokens == 12


def test_a_cache_folder_that_cannot_be_written_stops_nothing(path, home, capsys):
    home.write_text("a file, and no folder")
    talk(path)
    assert capsys.readouterr().err == "" and home.is_file()


@posix_only
def test_they_are_private(path):
    talk(path)
    assert store.hot_experts_path(path).parent.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("cached", [True, False])
def test_they_are_removed_with_the_model(path, capsys, cached):
    if cached:
        store.folder().mkdir(parents=True)
        path = path.rename(store.folder() / path.name)
    talk(path)
    assert call(capsys, "rm", path).status == 0
    assert not any(store.hot_experts_path(path).parent.iterdir()) and path.exists() != cached


@pytest.mark.parametrize("closed", [True, False])
def test_filling_ends_with_the_model(path, monkeypatch, closed):
    def filling():
        return [thread for thread in threading.enumerate() if thread.name == "filler"]

    monkeypatch.setattr(Disk, "give_way", lambda disk, seconds: threading.Event().wait(0.01))
    llm = load(path)
    assert llm.generate([7], 2).token_ids and filling()
    if closed:
        llm.close()
    else:
        del llm
    assert not filling()
