"""How many operations a step queues on the GPU. The count does not depend on a layer's size."""

from dataclasses import replace

import numpy as np
import pytest
from gpu_parts import KIND, new_device
from random_weights import CONFIG, config_of, dense_layer, random_model
from synthetic_layers import KINDS, synthetic
from test_gpu_families import placement_of

from hotcold.backends.cpu import CpuBackend
from hotcold.formats.manifest import Manifest, Recipe
from hotcold.model.gpu.placed import PlacedTransformer
from hotcold.model.transformer import Chunk
from hotcold.placement.costs import CostModel
from hotcold.placement.demand import demand_of
from hotcold.placement.hardware import NAMED

pytestmark = pytest.mark.skipif(KIND != "emulated", reason="only the emulated device counts")


def operations(config, outer, layers, share="all", batch=1, setting=0.3):
    placement, device = placement_of(config, share), new_device()
    model = PlacedTransformer(CpuBackend(1), device, config, outer, layers, setting, placement, 64)
    counted = []
    device._enqueue = counted.append  # nothing need run
    model.step([Chunk(model.new_state(1), [1]) for _ in range(batch)])
    return len(counted)


def swiglu(layers):
    """With the 7B model's 32 query heads and 8 key heads, in the default format."""
    config = config_of(*[dense_layer("silu", heads=32, kv_heads=8)] * layers)
    return config, *random_model(config, "rotated", by_neuron=False)


def test_a_swiglu_layer_takes_12_in_decode():
    assert operations(*swiglu(3)) - operations(*swiglu(2)) == 12


def test_a_step_of_32_layers_takes_at_most_600_at_batch_32():
    assert operations(*swiglu(32), batch=32) <= 600


@pytest.mark.parametrize("share", ["none", "some", "all"])
@pytest.mark.parametrize("kind", ["swiglu", "relu", *KINDS])
def test_the_cost_model_counts_what_the_engine_queues(kind, share):
    if kind == "relu":
        parts = CONFIG, *random_model(CONFIG, "q4_0", by_neuron=True)
    else:
        parts = swiglu(2) if kind == "swiglu" else synthetic(kind)
    manifest = Manifest("", "", Recipe("", 4, "", None), parts[0], own_predictors=kind == "relu")
    demand = demand_of(manifest, *parts[1:], "auto" if kind == "relu" else 0)
    placement = replace(placement_of(parts[0], share), vram=1)
    predicted = CostModel(demand, NAMED["pc-high"], 1).hybrid(placement).launches
    np.testing.assert_allclose(predicted, operations(*parts, share), rtol=0.05)
