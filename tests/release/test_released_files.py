"""Files that releases wrote open whole, and give the logits that they gave. Never write them again.

0.1.0 has packed files of version 1, and 399ba7e of version 2. record.py says how they were made.
"""

import numpy as np
import pytest
from budgets import budget_for, count_only_the_model
from commands import call
from huggingface_hub import constants
from platforms import posix_only
from released import HISTORY, OWNER, PROFILED_TOKENS, PROMPT_LENGTH, TOKENS, Release, excerpt
from without_torch import needs_torch

import hotcold
from hotcold.cli.chat import open_history
from hotcold.formats.packed import PackedFile
from hotcold.formats.profile import read_profile

FIRST, SECOND = Release("0.1.0"), Release("399ba7e")
RELEASE_OF = {name: release for release in (FIRST, SECOND) for name in release.files}
FILES = FIRST.files | SECOND.files
CASES = [(name, case) for name, file in FILES.items() for case in file["cases"]]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    return {name: RELEASE_OF[name].unpack(name, folder / f"{name}.hotcold") for name in FILES}


def load(path, **options):
    return hotcold.load(path, threads=1, device="cpu", **options)


def logits_of(path, options):
    return load(path, **options).logits(TOKENS, PROMPT_LENGTH)


@pytest.mark.parametrize(("name", "case"), CASES)
def test_logits_are_close_to_the_releases(paths, name, case):
    """Another order of sums can tip an input over a threshold. From `portable` to `avx2` that
    moves the median position by up to 0.011, where a wrong level moves it by 0.06 or more."""
    expected = RELEASE_OF[name].arrays[f"{name}/{case}"]
    logits = excerpt(logits_of(paths[name], FILES[name]["cases"][case]))
    errors = np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert np.median(errors) < (0.005 if case == "dense" else 0.02), errors.round(3)


def test_a_file_with_a_sketch_gives_the_tokens_of_its_whole_head(paths):
    assert any("sketch" in name for name in PackedFile(paths["sketch"]).file.names)
    llm, prompt = load(paths["sketch"], sparsity=0.4, speculate="off"), TOKENS[:PROMPT_LENGTH]
    plain = llm.generate(prompt, 8, ignore_eos=True)
    whole = llm.generate(prompt, 8, ignore_eos=True, logprobs=0)
    logits = llm.logits(prompt + plain.token_ids[:-1], PROMPT_LENGTH)[PROMPT_LENGTH - 1 :]
    assert plain.token_ids == whole.token_ids == logits.argmax(axis=1).tolist()
    assert plain.usage.bytes_per_step == whole.usage.bytes_per_step  # so the sketch goes unread


def test_run_follows_the_recommended_sampling(paths, capsys):
    """It has a top_k of 1."""
    command = ["run", paths["sketch"], "-p", "hi", "-n", 20, "--device", "cpu", "--seed", 1]
    greedy = call(capsys, *command, "--temp", 0).out
    assert call(capsys, *command, "--temp", 9).out == greedy
    assert call(capsys, *command, "--temp", 9, "--top-k", 0).out != greedy


@pytest.mark.parametrize("name", FILES)
def test_auto_is_the_same_level_and_the_commands_read_the_file(paths, name, capsys):
    assert load(paths[name]).sparsity == FILES[name]["auto"]
    assert f"{OWNER}/{name}" in call(capsys, "inspect", paths[name]).out
    flags = ["-p", "hi", "-n", 3, "--raw", "--device", "cpu"]
    assert call(capsys, "run", paths[name], *flags).status == 0


@needs_torch
def test_a_gpu_uses_the_hot_weights(paths):
    tokens = TOKENS[:3]  # the emulated device is slow
    llm = hotcold.load(paths["predictors"], threads=1, sparsity=0, device="emulated", quiet=True)
    expected, without = FIRST.arrays["hot weights"], FIRST.arrays["predictors/dense"][: len(tokens)]
    gain = np.abs(without - expected).mean()
    assert np.abs(excerpt(llm.logits(tokens, len(tokens))) - expected).mean() < gain / 3


@pytest.mark.parametrize("name", ["predictors", "fatrelu"])
def test_a_profile_still_belongs_to_its_model(paths, name, tmp_path):
    path = RELEASE_OF[name].unpack("profile", tmp_path / "profile")
    profile = read_profile(path, PackedFile(paths[name]))
    assert profile.tokens == PROFILED_TOKENS
    np.testing.assert_array_equal(profile.counts, RELEASE_OF[name].arrays["counts"])
    load(paths[name], profile=path).close()


@pytest.mark.parametrize("name", ["thresholds", "sketch", "post-norm"])
@pytest.mark.parametrize(
    ("variable", "below"),
    [
        ("HOTCOLD_HOME", "models"),
        pytest.param("XDG_CACHE_HOME", "hotcold/models", marks=posix_only),
    ],
)
def test_a_model_left_in_the_cache_is_found_offline(name, variable, below, tmp_path, monkeypatch):
    """It has its release's default settings, whatever today's are."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.delenv("HOTCOLD_HOME")
    monkeypatch.setenv(variable, str(tmp_path))
    path = RELEASE_OF[name].unpack(name, tmp_path / below / FILES[name]["in the cache"])
    for model in (f"{OWNER}/{name}", path.stem):
        assert load(model).path == path
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("name", FILES)
def test_a_released_file_runs_under_the_least_ram_budget(paths, name, monkeypatch):
    count_only_the_model(monkeypatch)
    options = {"context": len(TOKENS), "quiet": True}
    least = options | {"ram_budget": budget_for(paths[name], 0, len(TOKENS))}
    assert np.array_equal(logits_of(paths[name], least), logits_of(paths[name], options))


def test_the_terminals_history_opens(home):
    SECOND.unpack("history", home / "history")
    assert list(open_history().load_history_strings()) == HISTORY[::-1]
