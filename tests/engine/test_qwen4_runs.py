"""Qwen4, prepared as users do. `test_recurrent_state.py` covers checkpoints and speculation."""

import gc
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from budgets import assert_a_budget_changes_no_bit, count_only_the_model
from commands import call
from comparisons import TOKENS, assert_any_steps_give_the_same_bits, kl
from families import truth_of
from hubs import REPO
from platforms import linux_only
from qwen4_families import END, create_qwen4
from streaming import contents, prepare, size_of, spans
from tiny_transformers import save_model

import hotcold
from benchmarks.common.stand_in_hub import shared_bytes
from benchmarks.common.synthetic_qwen4 import FLASH_NEXT
from hotcold.backends.cpu import CpuBackend
from hotcold.errors import ModelError
from hotcold.formats.packed import PackedFile
from hotcold.loading.options import LoadOptions
from hotcold.loading.ram import Ram
from hotcold.model.transformer import Chunk
from hotcold.offline.resume import Resume
from hotcold.system.files import UncachedFile

TEXT = [*TOKENS[:21], END, *TOKENS[21:79]]  # past the index's budget


@pytest.fixture(scope="module")
def model():
    return create_qwen4("qwen4_exp", ngram_vocab_size_base=4000, max_position_embeddings=128)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return save_model(model, tmp_path_factory.mktemp("qwen4"))


@pytest.fixture(scope="module")
def path(folder):
    return prepare(folder, output=folder.with_suffix(".hotcold"))


@pytest.mark.parametrize("setting", [0, 0.3])
def test_cached_chunked_and_batched_runs_have_the_same_bits(path, setting):
    assert_any_steps_give_the_same_bits(PackedFile(path), TEXT, setting)


def test_the_default_size_is_near_the_source_and_says_how_near(model, path, folder, capsys):
    found = kl(truth_of(model)(TEXT), hotcold.load(path, 1, sparsity=0).logits(TEXT, 1)).mean()
    stated = PackedFile(path).manifest.levels[0].kl
    report = call(capsys, "eval", path, "--windows", 1, "--json").json()
    assert found < 0.03
    assert found / 3 < stated < 3 * found and found / 3 < report["levels"][0]["kl"] < 3 * found


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_ram_budget_changes_no_bit(path, share, monkeypatch):
    assert_a_budget_changes_no_bit(monkeypatch, path, share, TEXT)


def test_the_table_takes_none_of_the_budget_and_a_token_reads_only_its_rows(path, monkeypatch):
    count_only_the_model(monkeypatch)
    packed, reads, read = PackedFile(path), [], UncachedFile.read
    states = Ram(packed, CpuBackend(1), LoadOptions()).state_bytes(128)
    budget = (states + (packed.mapped_size + packed.size) / 2) / 2**30  # half of the table
    monkeypatch.setattr(UncachedFile, "read", lambda *given: reads.append(given[1]) or read(*given))
    loaded = hotcold.load(path, 1, 128, ram_budget=budget, device="cpu").loaded
    assert not loaded.ram.store and not reads
    loaded.step([Chunk(loaded.transformer.new_state(1), [9])])
    start, end = packed.file.span(*packed.ngram_tensors)
    assert len(reads) == 4 and all(start <= offset < end for offset in reads)


def test_a_damaged_row_is_an_error_that_names_the_file(folder, path, tmp_path):
    packed, damaged = PackedFile(path), shutil.copy(path, tmp_path / "damaged.hotcold")
    (name,), table = packed.ngram_tensors, packed.config.layer_specs[1].ngrams
    row = table.numbers(TEXT)[50, 2]
    with damaged.open("r+b") as file:
        file.seek(packed.file.span(name)[0] + row * packed.file.array(name).shape[1])
        file.write(bytes([packed.file.array(name)[row, 0] ^ 1]))
    llm = hotcold.load(damaged, 1)
    assert np.array_equal(llm.logits(TEXT[:50], 1), hotcold.load(path, 1).logits(TEXT[:50], 1))
    with pytest.raises(ModelError, match=rf"damaged\.hotcold is damaged .*row {row} of"):
        llm.logits(TEXT, 1)
    with pytest.raises(ModelError, match=r"damaged\.hotcold is damaged"):
        PackedFile(damaged).validate()
    llm.close()
    assert prepare(folder, output=damaged).read_bytes() == path.read_bytes()


@linux_only
def test_closing_unmaps_the_file_without_a_garbage_collection(path, tmp_path):
    own = shutil.copy(path, tmp_path / "own.hotcold")
    gc.disable()
    try:
        with hotcold.load(own, 1, device="cpu") as llm:
            llm.logits(TEXT[:5], 1)
            assert str(own) in Path("/proc/self/maps").read_text()
        del llm
        assert str(own) not in Path("/proc/self/maps").read_text()
    finally:
        gc.enable()


def test_a_download_reads_the_table_once_in_steps_and_may_be_interrupted(
    hub, folder, path, monkeypatch
):
    hub.commit(REPO, folder)
    table, save, saves = spans(folder, "ngram_embedding"), Resume.save, []

    def interrupting(self, name, *rest):
        save(self, name, *rest)
        saves.append(name)
        if name == "checkpoint" and saves.count(name) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(Resume, "save", interrupting)
    with pytest.raises(KeyboardInterrupt):
        prepare(REPO)

    def fetched():
        return sum(shared_bytes({each.file: [each.sent]}, table) for each in hub.transfers())

    assert 0 < fetched() < size_of(table)
    assert contents(prepare(REPO)) == contents(path)
    assert 0.99 < fetched() / size_of(table) < 1.5  # pieces that were under way come again


def test_it_is_inspected_and_planned_with_its_table_on_disk(path, tmp_path, capsys):
    assert "1 million in n-grams" in call(capsys, "inspect", path).out
    plan = call(capsys, "plan", path, "--hardware", "pc-low", "--json").json()
    (part,) = (part for part in plan["parts"] if part["name"] == "n-grams")
    assert part["disk_bytes"] == PackedFile(path).size - PackedFile(path).mapped_size


def test_the_published_shape_is_planned_for_a_pc(tmp_path, capsys):
    (config := tmp_path / "config.json").write_text(json.dumps(FLASH_NEXT))
    machine = {"name": "a PC", "cpu_bandwidth": 60, "ram": 32, "disk_bandwidth": 5}
    (described := tmp_path / "pc.json").write_text(json.dumps(machine))
    text = call(capsys, "plan", config, "--hardware", described).out
    assert re.search(r"n-grams +- +- +35,400", text)
    assert re.search(r"Predicted with that: \d+\.\d+ tokens/s", text)
