"""Gemma 4's per-layer embeddings stay on disk, where a token reads one row of each."""

import shutil
from dataclasses import dataclass, replace

import numpy as np
import pytest
from budgets import budget_for, count_only_the_model
from small_mixtures import ATTENTION, PLAIN, PLAIN_MIXTURE
from test_ram_budget import flip

import hotcold
from benchmarks.common.synthetic_mixtures import SyntheticMixture, with_layers
from hotcold.errors import ModelError, WeightsLost
from hotcold.formats.packed import PackedFile
from hotcold.offline.quantizing.quantize import quantize_table
from hotcold.offline.recipe import make_recipe
from hotcold.parts.ffn import FfnSpec
from hotcold.parts.layer_embedding import LayerEmbeddingSpec
from hotcold.rows.plain import Plain

VOCABULARY, SIZE, LAYERS, CONTEXT = 4096, 192, 3, 128
OWN = LayerEmbeddingSpec(PLAIN.width, VOCABULARY, SIZE, "silu")
MIXTURE, DENSE = (
    with_layers(replace(PLAIN, vocab_size=VOCABULARY), [(ATTENTION, ffn, OWN)] * LAYERS)
    for ffn in (PLAIN_MIXTURE, FfnSpec(PLAIN_MIXTURE.experts.expert))
)
TOKENS = [0, VOCABULARY - 1, 7, 7, *np.random.default_rng(0).integers(0, VOCABULARY, 60).tolist()]


@dataclass(frozen=True)
class WithTables(SyntheticMixture):
    def layer(self, index):
        table = np.random.default_rng(index).standard_normal((VOCABULARY, SIZE), np.float32) / 8
        tables = dict.fromkeys(OWN.tables, quantize_table(Plain(table), self.recipe))
        return replace(super().layer(index), tables=tables)


@pytest.fixture(autouse=True)
def only_the_model(monkeypatch):
    count_only_the_model(monkeypatch)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    models = {name: WithTables(DENSE, recipe=make_recipe(name)) for name in ("auto", "q8", "f16")}
    models["mixture"] = WithTables(MIXTURE, recipe=make_recipe(bits=6))
    return {name: model.save(folder / f"{name}.hotcold") for name, model in models.items()}


def load(path, share=None):
    budget = None if share is None else budget_for(path, share, CONTEXT)
    return hotcold.load(path, 1, CONTEXT, 0.3, device="cpu", ram_budget=budget, quiet=True)


@pytest.mark.parametrize("name", ["auto", "q8", "f16", "mixture"])
@pytest.mark.parametrize("share", [0, 0.8])
def test_logits_keep_their_bits(files, name, share):
    whole, tiered = load(files[name]), load(files[name], share)
    assert len(tiered.loaded.ram.store.tiers.tables) in ([LAYERS] if share == 0 else [1, 2])
    assert np.array_equal(tiered.logits(TOKENS, 30), whole.logits(TOKENS, 30))
    replies = [llm.generate(TOKENS, 8, temperature=1, seed=1).token_ids for llm in (whole, tiered)]
    assert replies[0] == replies[1]


def test_a_token_reads_a_row_of_each_table_and_no_layer(files):
    llm = load(files["auto"], 0.2)
    usage = llm.generate([5], 20, temperature=1, seed=1).usage
    # A row lies on one page or two.
    assert 0 < usage.disk_bytes <= (20 + usage.drafted_tokens) * LAYERS * 2 * 4096


@pytest.mark.parametrize(
    ("weights", "plane"), [("auto", "trellis5"), ("auto", "scales"), ("q8", "rows")]
)
def test_damage_is_found_while_loading(files, tmp_path, weights, plane):
    path, name = (
        shutil.copy(files[weights], tmp_path / "m.hotcold"),
        f"layers.1.input.table.{plane}",
    )
    flip(path, PackedFile(path).file.span(name)[1] - 1)
    with pytest.raises(ModelError, match=f"m.hotcold is damaged.*{name}"):
        load(path, 0)


def test_a_table_that_changes_in_use_is_named(files, tmp_path):
    path = shutil.copy(files["auto"], tmp_path / "m.hotcold")
    llm = load(path, 0.2)
    flip(path, PackedFile(path).file.span("layers.0.input.table.trellis5")[0])
    with pytest.raises(WeightsLost, match="m.hotcold"):
        llm.generate([0], 1)
