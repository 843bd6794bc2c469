"""A small random ReLU model, for `hotcold doctor` to run on each device."""

import numpy as np

from hotcold.config import ModelConfig
from hotcold.parts.attention import AttentionSpec
from hotcold.parts.common.layer import LayerSpec
from hotcold.parts.common.specs import NeuronSpec
from hotcold.parts.common.weights import (
    SETTINGS,
    LayerWeights,
    Neurons,
    Norm,
    OuterWeights,
    Predictor,
    Projection,
    Site,
)
from hotcold.parts.ffn import FfnSpec
from hotcold.rows.base import GROUP, Rows
from hotcold.rows.encode import exact_rows
from hotcold.rows.published import from_gguf

_NIBBLE_RMS = 21.5**0.5  # of -8 to 7


def relu_llama(
    width: int, neurons: int, layers: int, vocab_size: int = 32000, context: int = 2048
) -> ModelConfig:
    """ReluLLaMA's arithmetic at any size. The 7B model is (4096, 11008, 32)."""
    size = next(size for size in (128, 64, 32) if width % (2 * size) == 0 or size == 32)
    heads, frequencies = width // size, tuple((1e4 ** -(np.arange(0, size, 2) / size)).tolist())
    attention = AttentionSpec(width, heads, heads, head_dim=size, frequencies=frequencies)
    layer = LayerSpec((attention, FfnSpec(NeuronSpec(width, neurons, "relu"))))
    return ModelConfig(
        vocab_size=vocab_size,
        width=width,
        context=context,
        norm_eps=1e-5,
        layer_specs=(layer,) * layers,
    )


def small_model() -> tuple[ModelConfig, OuterWeights, list[LayerWeights]]:
    """One layer in Q4_0, which runs on a predictor."""
    width, count = 128, 256
    config, random = relu_llama(width, count, 1, vocab_size=256), np.random.default_rng(0)

    def rows(number: int, rms: float = width**-0.5) -> Rows:
        return block_rows(random_blocks(random, number, width, rms))

    (spec,), norm = config.layer_specs, Norm(np.ones(width, np.float32))
    gate, zeros = rows(count), np.zeros(count, np.float32)
    # It predicts the gates themselves, so a neuron on which two devices disagree is nearly zero.
    predictor = Predictor(
        first=Site.of(gate.transposed()),
        second=Site.of(exact_rows(np.eye(count, dtype=np.float32))),
        relu=True,
        normed=False,
        thresholds=np.full(len(SETTINGS), 1e-3, np.float32),
    )
    sites = {site.name: Site.of(rows(site.outputs).transposed()) for site in spec.fixed_sites}
    layer = LayerWeights(
        sites=sites | {"down": Site.of(rows(count))},
        norms=dict.fromkeys(spec.norms, norm),
        neurons=Neurons(Projection(gate, zeros), Projection(rows(count), zeros), predictor),
    )
    return config, OuterWeights(rows(config.vocab_size, 1), norm, rows(config.vocab_size)), [layer]


def block_rows(blocks: np.ndarray) -> Rows:
    parts = [("a synthetic matrix", blocks.reshape(len(blocks), -1))]
    return from_gguf("Q4_0", GROUP * blocks.shape[1], parts)


def random_blocks(random: np.random.Generator, rows: int, length: int, rms: float) -> np.ndarray:
    """A matrix as Q4_0 blocks, (rows, blocks, 18)."""
    size = rows * (length // GROUP) * 18
    raw = random.bit_generator.random_raw(-(-size // 8))
    blocks = np.asarray(raw).view(np.uint8)[:size].reshape(rows, -1, 18)
    words = blocks.view(np.uint16)[..., 0]
    words[:] = words & 0x8000 | np.float16(rms / _NIBBLE_RMS).view(np.uint16)  # a random sign
    return blocks
