"""Experts in the integer program, the cost model and `hotcold plan`."""

import json
from dataclasses import replace

import numpy as np
import pytest
from commands import call
from small_mixtures import EVERY_OPTION, small_mixture

from hotcold.formats.packed import PackedFile
from hotcold.formats.profile import Profile
from hotcold.parts.common.layer import LayerSpec
from hotcold.parts.mixture import MixtureSpec
from hotcold.placement import memory
from hotcold.placement.blank import shape_demand
from hotcold.placement.costs import CostModel
from hotcold.placement.demand import packed_demand
from hotcold.placement.hardware import Hardware
from hotcold.placement.index import place_demand
from hotcold.sources import shapes
from hotcold.sources.shapes import Shape

FIELDS = {"layers": 2, "width": 256, "ffn_width": 64, "heads": 4, "kv_heads": 2, "vocab_size": 500}
FIELDS |= {"gated": True, "activation": "silu", "experts": 16, "picks": 4, "skew": 0.5}
DEMAND = shape_demand(Shape(**FIELDS), "f16")
EXPERT = 2 * 3 * 256 * 64  # bytes
PC = Hardware("pc", 10, 1, 1, 100, 5, sync_microseconds=3, launch_microseconds=0)


def with_room_for(experts):
    layer = DEMAND.layers[0]
    size = int(memory.unit_bytes(layer.spec, layer.weights)[0])
    return place_demand(DEMAND, PC, 1 << 30, 64, ffn=False).vram + experts * size


def test_the_most_picked_experts_of_any_layer_fill_the_budget():
    first, second = DEMAND.layers
    demand = replace(DEMAND, layers=(first, replace(second, fired=np.full(16, 0.25))))
    above_even = int((first.fired > 0.25).sum())
    for room, counts in ((3, [3, 0]), (above_even + 5, [above_even, 5]), (32, [16, 16])):
        placement = place_demand(demand, PC, with_room_for(room) + EXPERT // 2, 64)
        assert [len(layer.hot) for layer in placement.layers] == counts
        assert placement.layers[0].hot.tolist() == list(range(counts[0]))
        assert placement.vram == with_room_for(room)


def test_the_cpu_computes_cold_picks_while_the_gpu_computes_hot_ones():
    model = CostModel(DEMAND, PC, position=1)
    none, some, every = (
        model.hybrid(place_demand(DEMAND, PC, with_room_for(room), 64)) for room in (0, 8, 32)
    )
    cold = 2 * EXPERT * DEMAND.layers[0].fired[4:].sum()
    assert [none.cpu_bytes, some.cpu_bytes] == pytest.approx([2 * 4 * EXPERT, cold])
    assert every.gpu_bytes == pytest.approx(some.gpu_bytes + cold) and not every.cpu_bytes
    assert some.seconds == pytest.approx(none.gpu_bytes / 100e9 + cold / 10e9 + 4 * 3e-6)


def test_each_launch_takes_time():
    placement = place_demand(DEMAND, PC, with_room_for(32), 64)
    free, slow = (
        CostModel(DEMAND, replace(PC, launch_microseconds=each), 1).hybrid(placement)
        for each in (0, 4)
    )
    assert free.launches > 2 * 12
    assert slow.seconds - free.seconds == pytest.approx(4e-6 * free.launches)


def test_a_profile_chooses_a_packed_files_experts(tmp_path):
    packed = PackedFile(small_mixture(EVERY_OPTION).save(tmp_path / "mixture.hotcold"))
    layer = list(packed.layers())[1]
    budget = place_demand(packed_demand(packed, 0), PC, 1 << 30, 64).vram
    budget -= 4 * int(memory.unit_bytes(packed.config.layer_specs[1], layer)[0])
    counts = np.full((3, 12), 30)
    counts[0], counts[1, [2, 7, 9]], counts[2, 5] = 0, 1, 1
    demand = packed_demand(packed, 0, Profile(counts, 100))
    dense, *routed = place_demand(demand, PC, budget, 64).layers
    assert len(dense.hot) == packed.config.layer_specs[0].units
    assert [np.setdiff1d(range(12), layer.hot).tolist() for layer in routed] == [[2, 7, 9], [5]]


@pytest.mark.parametrize(("name", "billions"), [("qwen3-30b-a3b", 30.5), ("gpt-oss-120b", 116.8)])
def test_plan_shows_the_experts_of_a_named_shape(capsys, name, billions):
    assert shapes.NAMED[name].config.parameters / 1e9 == pytest.approx(billions, abs=0.1)
    report = call(capsys, "plan", name, "--hardware", "pc-low", "--json").json()
    assert sum(part["gpu_bytes"] for part in report["parts"]) == report["gpu_bytes"]
    assert 0 < report["gpu_experts"] < report["predicted_gpu_activations"] < 1
    held = [layer["gpu_experts"] for layer in report["layers"]]
    assert np.mean(held) / 128 == pytest.approx(report["gpu_experts"])
    ours, *others = (way["predicted_tokens_per_second"] for way in report["strategies"])
    assert ours > max(others)


def test_a_mixtures_shape_is_read_from_a_file_whatever_its_suffixs_case(capsys, tmp_path):
    (path := tmp_path / "shape.JSON").write_text(json.dumps(FIELDS))
    text = call(capsys, "plan", path, "--hardware", "a100").out
    assert "100.0% of experts" in text and "of picks on the GPU" in text and "routers" in text
    for change, cause in (({"picks": None}, "both experts and"), ({"picks": 17}, "pick 17 of 16")):
        path.write_text(json.dumps(FIELDS | change))
        assert cause in call(capsys, "plan", path, "--hardware", "a100").error()


class NewMixture(MixtureSpec):
    kind, on_gpu = "new", False


@pytest.mark.parametrize(("index", "on_gpu"), [(0, 1), (1, 0)])
def test_a_layer_with_a_part_that_the_gpu_lacks_stays_on_the_cpu(index, on_gpu):
    layers = list(DEMAND.layers)
    mixer, mixture = layers[index].spec.parts
    spec = LayerSpec((mixer, NewMixture(mixture.width, mixture.experts)))
    layers[index] = replace(layers[index], spec=spec)
    placement = place_demand(replace(DEMAND, layers=tuple(layers)), PC, 1 << 30, 64)
    assert sum(layer.on_gpu for layer in placement.layers) == on_gpu
    assert "parts of the kind 'new'" in placement.limit
    assert place_demand(DEMAND, PC, 1 << 30, 64).limit is None


def test_rows_that_the_gpu_cannot_read_keep_the_model_on_the_cpu(monkeypatch):
    monkeypatch.setattr(type(DEMAND.layers[0].units[0].rows), "gpu_kernel", None)
    placement = place_demand(DEMAND, PC, 1 << 30, 64)
    assert not placement.vram and "rows in the format 'f16'" in placement.limit
