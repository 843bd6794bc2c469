"""The frontier benchmark scores what the library computes, once, and keeps nothing stale."""

import numpy as np
import pytest

import hotcold
from benchmarks.common.ledger import Ledger
from benchmarks.frontier import quality as frontier_quality
from benchmarks.frontier.points import our_points
from benchmarks.frontier.quality import HALF, MAIN, Scorer
from benchmarks.frontier.table import compare
from hotcold.model.transformer import Transformer
from hotcold.sources.opening import open_model
from hotcold.sources.source import locate

WINDOWS = np.random.default_rng(0).integers(3, 300, (2, 2 * HALF)).tolist()


def test_levels_that_share_a_prompt_give_the_librarys_logits(tiny_packed):
    models = [hotcold.load(tiny_packed, 1, sparsity=level, device="cpu") for level in (0.4, 0, 0.2)]
    window = WINDOWS[0][:80]
    halves = frontier_quality.generated_logits([llm.loaded for llm in models], window)
    for llm, logits in zip(models, halves, strict=True):
        np.testing.assert_array_equal(logits, llm.logits(window, 40)[40:])


def test_scores_outlive_only_changes_that_keep_the_logits(
    tiny_folder, tiny_packed, tmp_path, monkeypatch
):
    ledger, step = Ledger(tmp_path), Transformer.step
    scorer = Scorer(open_model(locate(tiny_folder)), {MAIN: WINDOWS}, False, ledger, 1)
    point = our_points(tiny_packed, [0], ledger)[0]

    def run(version, gain=1):
        scored = []

        def counted(self, chunks):
            scored.extend(chunk for chunk in chunks if chunk.outputs == HALF)
            return step(self, chunks) * gain

        monkeypatch.setattr(Transformer, "step", counted)
        monkeypatch.setattr(frontier_quality, "engine_version", lambda: version)
        scorer.run_ours([point])
        return len(scored), [window["kl"] for window in scorer.results(point)[MAIN]]

    count, first = run("a")
    assert count == 2
    assert run("a") == (0, first)
    assert run("refactored") == (1, first)
    count, worse = run("broken", gain=2)
    assert count == 2
    assert min(worse) > max(first)


def test_differences_and_ratios_are_paired():
    kls = {"ours": [0.1, 0.5, 0.9], "Q4_0": [0.2, 0.7, 1.2]}
    scores = {name: {MAIN: [{"kl": kl, "top1": 1} for kl in kls[name]]} for name in kls}
    rounds = [
        {name: {"rate": rate, "disk_faults": 0} for name, rate in zip(kls, rates, strict=True)}
        for rates in ((10, 5), (30, 12), (20, 20))
    ]
    figures = compare("ours", rounds, scores)
    assert figures["speed"]["over"] == {"Q4_0": 2}
    assert figures["quality"][MAIN]["minus"]["Q4_0"] == pytest.approx(
        {"mean": -0.2, "standard_error": 0.1 / 3**0.5}
    )
