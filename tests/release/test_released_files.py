"""Files that release 0.1.0 wrote open whole, with unchanged logits. Never record them again.

The kernels are compiled without contraction and NumPy only adds exact sums, so one table of
kernels gives the same bits on every machine, unless its C library rounds a sine otherwise. Bits
are compared wherever that holds, and values everywhere.
"""

import numpy as np
import pytest
from budgets import budget_for, count_only_the_model
from huggingface_hub import constants
from released import (
    FOLDER,
    GPU_TOKENS,
    OWNER,
    PROMPT_LENGTH,
    TOKENS,
    digest,
    excerpt,
    recorded,
    rotation_digest,
    unpack,
)

import hotcold
from hotcold.backends import _native
from hotcold.cli.main import main
from hotcold.formats.packed import PackedFile
from hotcold.formats.profile import read_profile
from hotcold.formats.weights import Cutoff
from hotcold.model.stages import HostLogits

RECORDED = recorded("logits")
FILES = RECORDED["files"]
CASES = [(name, case) for name, file in FILES.items() for case in file["cases"]]
ARRAYS = dict(np.load(FOLDER / "arrays.npz"))


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    return {name: unpack(name, folder / f"{name}.hotcold") for name in FILES}


@pytest.fixture
def released_head(monkeypatch):
    """The recorded logits of a sparse token's unlikely successors are estimates from the sketch,
    which hotcold only ranks by. This returns them, so that every stored tensor is compared."""

    def run(stage, hidden, batch, states):
        head, hidden, sparse = stage.head, hidden[batch.wanted], batch.sparse[batch.wanted]
        logits = head.logits(hidden)
        if stage.skips and head._sketch and sparse.any():
            ops, x, place = head.backend, head._normed(hidden[sparse]), -head._sketch.rescored
            high, low = (ops.dot(ops.load_rows(rows), x) for rows in head.rows[1].planes())
            sketched = ops.project(head._second, ops.dot(head._first, x), Cutoff(0), sparse[sparse])
            rough = sketched + high
            likeliest = rough >= np.partition(rough, place)[:, place, None]
            logits[sparse] = head.capped(np.where(likeliest, high + low, rough))
        return logits

    monkeypatch.setattr(HostLogits, "run", run)


def logits_of(path, options):
    with hotcold.load(path, threads=1, device="cpu", **options) as llm:
        return llm.logits(TOKENS, PROMPT_LENGTH)


def errors(logits, expected):
    """Each position's, relative to its logits."""
    return np.linalg.norm(excerpt(logits) - expected, axis=1) / np.linalg.norm(expected, axis=1)


@pytest.mark.usefixtures("released_head")
@pytest.mark.parametrize("kernels", ["portable", "avx2"])
@pytest.mark.parametrize(("name", "case"), CASES)
def test_logits_have_the_same_bits(paths, name, case, kernels, monkeypatch):
    if kernels not in _native.instruction_sets():
        pytest.skip(f"this processor has no {kernels}")
    if rotation_digest(ARRAYS["angles"]) != RECORDED["rotations"]:
        pytest.skip("this C library rounds sines or cosines otherwise")
    monkeypatch.setenv("HOTCOLD_KERNELS", kernels)
    expected = FILES[name]["cases"][case]
    logits = logits_of(paths[name], expected["options"])
    off_by = errors(logits, ARRAYS[f"{name}/{case}"]).max()
    assert digest(logits) == expected["digests"][kernels], f"up to {off_by:.1e} from portable's"


@pytest.mark.usefixtures("released_head")
@pytest.mark.parametrize(("name", "case"), CASES)
def test_logits_are_close_on_this_processors_kernels(paths, name, case):
    """Another order of sums can tip an input over a threshold. From `portable` to `avx2` that
    moves the median position by up to 0.011, where a wrong level moves it by 0.1 or more."""
    logits = logits_of(paths[name], FILES[name]["cases"][case]["options"])
    assert np.median(errors(logits, ARRAYS[f"{name}/{case}"])) < 0.05


@pytest.mark.parametrize("name", FILES)
def test_the_whole_head_gives_the_likeliest_token_its_released_logit(paths, name, request):
    whole = logits_of(paths[name], {})
    request.getfixturevalue("released_head")
    np.testing.assert_allclose(whole.max(axis=1), logits_of(paths[name], {}).max(axis=1), 1e-5)


@pytest.mark.parametrize("name", FILES)
def test_auto_is_the_same_level_and_the_commands_read_the_file(paths, name, capsys):
    assert hotcold.load(paths[name], threads=1, device="cpu").sparsity == FILES[name]["auto"]
    assert main(["inspect", str(paths[name])]) == 0
    assert f"{OWNER}/{name}" in capsys.readouterr().out
    assert main(["run", str(paths[name]), "-p", "hi", "-n", "3", "--device", "cpu"]) == 0


def test_a_gpu_uses_the_hot_weights(paths):
    llm = hotcold.load(paths["predictors"], threads=1, sparsity=0, device="emulated", quiet=True)
    expected, without = ARRAYS["hot weights"], ARRAYS["predictors/dense"][: len(GPU_TOKENS)]
    gain = np.abs(without - expected).mean()
    assert np.abs(excerpt(llm.logits(GPU_TOKENS, len(GPU_TOKENS))) - expected).mean() < gain / 3


def test_the_profile_still_belongs_to_its_model(paths, tmp_path):
    path = unpack("profile", tmp_path / "profile")
    profile = read_profile(path, PackedFile(paths["predictors"]))
    assert profile.tokens == 1000
    np.testing.assert_array_equal(profile.counts, ARRAYS["counts"])
    hotcold.load(paths["predictors"], device="cpu", profile=path).close()


@pytest.mark.parametrize(
    ("variable", "below"), [("HOTCOLD_HOME", "models"), ("XDG_CACHE_HOME", "hotcold/models")]
)
def test_a_model_left_in_the_cache_is_found_offline(variable, below, tmp_path, monkeypatch):
    """It has the release's default settings, whatever today's are."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.delenv("HOTCOLD_HOME")
    monkeypatch.setenv(variable, str(tmp_path))
    path = unpack("thresholds", tmp_path / below / FILES["thresholds"]["in the cache"])
    for name in (f"{OWNER}/thresholds", path.stem):
        assert hotcold.load(name, device="cpu").path == path
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("name", FILES)
def test_a_released_file_runs_under_the_least_ram_budget(paths, name, monkeypatch):
    count_only_the_model(monkeypatch)
    options = {"context": len(TOKENS), "quiet": True}
    least = options | {"ram_budget": budget_for(paths[name], 0, len(TOKENS))}
    assert np.array_equal(logits_of(paths[name], least), logits_of(paths[name], options))
