"""A GPU's keys, values and snapshots, stored on disk and restored."""

import pytest
from gpu_parts import KIND
from small_mixtures import PLAIN, small_mixture
from stored_prompts import MIXERS, Recorded, files, load, run, start, words

from benchmarks.common.synthetic_mixtures import with_layers
from hotcold.engine.prompt_cache import blocks, restorer, saver, wanted
from hotcold.placement.hardware import Hardware


@pytest.fixture(autouse=True)
def short_prompts(monkeypatch):
    """The emulated GPU is slow."""
    hardware = Hardware("test", 50, 0, 1, 1000, 25, sync_microseconds=0)
    monkeypatch.setattr("hotcold.loading.devices.hardware_of", lambda *_, **__: hardware)
    for module in (blocks, restorer, saver):
        monkeypatch.setattr(module, "BLOCK", 32)
    monkeypatch.setattr(saver, "LEAST_STORED", 32)
    monkeypatch.setattr(wanted, "_FIRST_SNAPSHOT", 32)


def answer(model, prompt):
    (engine := start(model)).add(choice := Recorded(model, prompt, 1))
    run(engine)
    engine.scheduler.pool.drop_idle()
    return choice.usage.cached_tokens, choice.logits


def test_a_restore_gives_the_same_logits_and_another_device_is_a_miss(tmp_path):
    path, prompt = tmp_path / "m.hotcold", words(1, 37)
    small_mixture(with_layers(PLAIN, [[mixer] for mixer in MIXERS["hybrid"][:2]])).save(path)
    options = {"context": 64, "sparsity": 0}
    model = load(path, device=KIND, vram_budget=0.5, **options)
    (engine := start(model)).add(cold := Recorded(model, prompt, 1))
    run(engine)
    # A GPU's sums depend on a step's size, so the last token runs alone here too.
    engine.add(from_vram := Recorded(model, prompt, 1))
    run(engine)
    engine.scheduler.pool.drop_idle()
    assert (cold.usage.cached_tokens, from_vram.usage.cached_tokens) == (0, 36)

    restarted = load(path, device=KIND, vram_budget=0.5, **options)
    assert restarted.device == KIND and answer(restarted, prompt) == (36, from_vram.logits)

    for snapshot in (*files("*.shared"), *files("*.snapshot")):
        snapshot.write_bytes(b"cut")
    engine = start(restarted)
    engine.add(Recorded(restarted, prompt, 1))
    engine.step()
    while engine.scheduler.restoring:
        engine.step()
    assert not restarted.transformer._slots.table.any()  # the keys that were read in vain
    assert answer(load(path, **options), prompt)[0] == 0
