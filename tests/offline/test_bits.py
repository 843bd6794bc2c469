"""A model's size: what `--bits` asks for, what the default is, and which cached file runs."""

import os
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
from commands import call, save_small

import hotcold
from hotcold import api, store
from hotcold.backends import gpu
from hotcold.formats.packed import PackedFile
from hotcold.offline import resources
from hotcold.offline.recipe import DEFAULT_BITS, for_source, make_recipe
from hotcold.offline.resources import fitting_bits, packed_bytes
from hotcold.rows.widths import PUBLISHED_BITS, table_bits
from hotcold.sources.shapes import NAMED
from hotcold.weights.budget import GIB

LLAMA_70B = NAMED["llama-70b"].config.with_activation("silu")  # and so without predictors
GPT_OSS = NAMED["gpt-oss-120b"].config


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_small(tmp_path_factory.mktemp("bits") / "small")


def size_of(recipe):
    return recipe.weights, recipe.bits


def load(model, **options):
    return hotcold.load(model, threads=1, device="cpu", quiet=True, **options).path


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({}, ("trellis", DEFAULT_BITS)),
        ({"weights": "q4"}, ("trellis", 4.25)),
        ({"bits": 2}, ("trellis", 2)),
        ({"bits": 3.1000001}, ("trellis", 3.1)),
        ({"weights": "q4", "bits": 8}, ("trellis", 8)),
        ({"weights": "q8"}, ("q8", 8)),
        ({"weights": "f16"}, ("f16", 16)),
    ],
)
def test_recipes(settings, size):
    assert size_of(make_recipe(**settings)) == size


@pytest.mark.parametrize(
    ("source", "ours"),
    [(1.6, 3), (2.6, 3.5), (4.5, 5.4), (6.6, 6), (8.5, DEFAULT_BITS), (16, DEFAULT_BITS)],
)
def test_the_default_follows_a_quantized_source(source, ours):
    assert for_source(source) == ours


@pytest.mark.parametrize("command", ["prepare", "run", "serve", "plan", "bench", "eval"])
def test_bits_out_of_range_get_one_line(command, folder, home, capsys):
    for bits in ("1", "9", "nan"):
        assert "from 2 to 8" in call(capsys, command, folder, "--bits", bits).error()
    assert not home.exists()


def test_each_size_is_prepared_once_and_the_default_comes_first(folder, monkeypatch, capsys):
    small = load(folder, bits=2.5)
    assert size_of(PackedFile(small).manifest.recipe) == ("trellis", 2.5)
    assert load(folder) == small  # it is all that there is
    default = hotcold.prepare(folder, quiet=True)
    assert hotcold.prepare(folder, bits=DEFAULT_BITS, quiet=True) == default
    q8 = hotcold.prepare(folder, weights="q8", quiet=True)

    monkeypatch.delattr(api, "_obtain")
    sizes = None, 2.5, DEFAULT_BITS, 8
    assert [load(folder, bits=bits) for bits in sizes] == [default, small, default, q8]
    assert load(small, bits=2.5) == load("small-q2.5", bits=2.5) == small
    for name in (small, small.stem):
        line = call(capsys, "run", name, "--bits", 3, "-p", "Hi").error()
        assert "at 2.5 bits, not 3" in line and line.endswith(str(folder))

    default.write_bytes(b"damaged")
    for later, earlier in ((q8, small), (small, q8)):
        os.utime(earlier, (1, 1))
        os.utime(later, (2, 2))
        assert load(folder) == later
    source = PackedFile(small).manifest.source
    assert store.find(source, "another revision") is store.find("/elsewhere/small") is None


def test_a_relu_model_has_the_same_default_and_is_found_again(tmp_path, monkeypatch):
    relu = save_small(tmp_path / "relu", hidden_act="relu")
    packed = PackedFile(load(relu))
    assert next(packed.layers()).neurons and packed.manifest.recipe == make_recipe()
    monkeypatch.delattr(api, "_obtain")
    assert load(relu) == packed.path


def test_plan_prepares_no_size_that_it_is_asked_about(folder, tmp_path, capsys):
    def planned(model, bits):
        report = call(capsys, "plan", model, "--hardware", "pc-low", "--bits", bits, "--json")
        return report.json()["gpu_bytes"] + report.json()["cpu_bytes"]

    assert planned(folder, 5) < planned(folder, 8) and not store.paths()
    estimate = planned(folder, 8)
    hotcold.prepare(folder, bits=8, quiet=True)
    prepared = call(capsys, "plan", folder, "--hardware", "pc-low", "--bits", 8)
    assert prepared.status == 0 and "not prepared" not in prepared.out
    assert estimate == pytest.approx(planned(folder, 8), rel=0.02)

    shape = tmp_path / "shape.json"
    shape.write_text(
        '{"layers": 1, "width": 256, "ffn_width": 512, "heads": 4, "kv_heads": 4, "vocab_size": 64}'
    )
    assert planned(shape, 5) < planned(shape, 8)


def machine(monkeypatch, ram, vram=0):
    """In GiB."""
    monkeypatch.setattr(resources, "memory_bytes", lambda: ram and int(ram * GIB))
    monkeypatch.setattr(gpu, "has_driver", lambda: False)
    if vram:
        monkeypatch.setattr(gpu, "open_device", lambda _: SimpleNamespace(total_bytes=vram * GIB))


@pytest.mark.parametrize(
    ("ram", "vram", "bits"),
    [(64, 0, 4.6), (39.6, 0, 4.1), (31.6, 0, 3.1), (16, 24, 4.1), (32, 24, 4.6), (24, 0, 4.6)],
)
def test_the_default_is_the_most_that_fit_unless_not_even_3_do(ram, vram, bits, monkeypatch):
    machine(monkeypatch, ram, vram)
    assert fitting_bits(LLAMA_70B, 4.6) == bits


def test_unknown_memory_lowers_nothing(monkeypatch):
    machine(monkeypatch, None)
    assert fitting_bits(LLAMA_70B, 4.6) == 4.6


def test_published_experts_lower_nothing_where_they_fit_as_they_are(monkeypatch):
    machine(monkeypatch, 56)
    assert fitting_bits(GPT_OSS, 5) == fitting_bits(GPT_OSS, 5, kept_experts=True) < PUBLISHED_BITS
    room = packed_bytes(GPT_OSS, 5, kept_experts=True)
    monkeypatch.setattr(resources, "_ram_for_weights", lambda *_: room)
    assert fitting_bits(GPT_OSS, 5) < fitting_bits(GPT_OSS, 5, kept_experts=True) == 5


def test_the_estimate_counts_every_table_once():
    assert packed_bytes(LLAMA_70B, 4) == pytest.approx(LLAMA_70B.parameters / 2, rel=0.01)
    saved = packed_bytes(LLAMA_70B, 4) - packed_bytes(replace(LLAMA_70B, tied_head=True), 4)
    assert saved == pytest.approx(32000 * 8192 * table_bits(4) / 8, rel=0.01)


def test_a_smaller_default_is_explained_and_found_again(folder, monkeypatch, capsys):
    machine(monkeypatch, 8)
    # So small a model has one size for several tenths of a bit.
    monkeypatch.setattr(resources, "packed_bytes", lambda config, bits, kept: bits * GIB)
    monkeypatch.setattr(resources, "_ram_for_weights", lambda *_: 3.45 * GIB)
    done = call(capsys, "prepare", folder, "--json")
    default = done.json()
    (line,) = re.findall(".*would not fit.*", done.err)
    assert default["recipe"]["bits"] == 3.4
    assert f"has 3.4, and a KL of {default['levels'][0]['kl']:.3f}" in line

    asked = call(capsys, "prepare", folder, "--bits", DEFAULT_BITS, "--json")
    assert asked.json()["recipe"]["bits"] == DEFAULT_BITS and "would not fit" not in asked.err
    assert str(load(folder)) == default["path"]
