"""Seeded random ReLU models of any shape, with planted sparsity and skew.

They are for tests and timing, and write nonsense. The residual's first block of channels is
constant, which gives every neuron an offset without a bias. Gates lean on the next few channels,
and so does the predictor: its masks are computed as a real one's are, and vary with the token.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtr, ndtri
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from hotcold.config import ModelConfig
from hotcold.errors import InputError
from hotcold.formats.container import locked, replacing
from hotcold.formats.manifest import Manifest, Prediction, Recipe
from hotcold.formats.packed_writer import PackedWriter
from hotcold.offline.profiling.skew import skew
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
from hotcold.rows.base import GROUP, Rows
from hotcold.rows.encode import exact_rows
from hotcold.sources.synthetic import block_rows, random_blocks

_NOISE = 0.15  # the part of a gate that the predictor cannot see, over the part that it can
_GROWTH = 0.1  # roughly what all layers add to the residual's variance
_TOKENS = 100_000  # that the planted firing counts stand for


@dataclass(frozen=True)
class SyntheticModel:
    config: ModelConfig
    active: float = 0.1  # the share of neurons that fire for a token
    predicted: float = 0.13
    skew: float = 0.26  # the share of neurons that gives 80% of firings
    predictor_width: int = 128
    weights: str = "q4_0"  # or "f16"
    seed: int = 0

    def __post_init__(self) -> None:
        config = self.config
        sizes = (
            config.width,
            config.ffn_units,
            config.layer_specs[0].site("out").inputs,
            self.predictor_width,
        )
        if any(size % GROUP for size in sizes) or min(config.width, self.predictor_width) < 96:
            raise InputError("a synthetic model's widths are multiples of 32, and at least 96")
        if not config.rectified or config.vocab_size < 256 or self.weights not in ("q4_0", "f16"):
            raise InputError("a synthetic model has a ReLU, 256 tokens or more, and q4_0 or f16")
        if not (0 < self.active <= self.predicted < 1 and self.active < self.skew < 0.8):
            raise InputError("a synthetic model needs active <= predicted, and active < skew < 0.8")

    def save(self, path: Path) -> Path:
        """Writes a packed file that runs on its own predictors."""
        config = self.config
        recipe = Recipe(self.weights, 16 if self.weights == "f16" else 4.5, "", None)
        manifest = Manifest(
            f"synthetic {config.width}x{config.ffn_units}x{config.layers}",
            f"{self.active}-{self.predicted}-{self.skew}-{self.predictor_width}-{self.seed}",
            recipe,
            config,
            profiled_tokens=_TOKENS,
            predictions=(self._prediction(),) * config.layers,
            own_predictors=True,
        )
        with locked(path), replacing(path) as file:
            writer = PackedWriter(file, config.layers)
            writer.add_tokenizer(byte_tokenizer())
            writer.add_outer(self.outer())
            for index in range(config.layers):
                writer.add_layer(index, self.layer(index))
            writer.finish(manifest)
        return path

    def outer(self) -> OuterWeights:
        config, random = self.config, np.random.default_rng([self.seed, 0])
        embedding = random_blocks(random, config.vocab_size, config.width, 1)
        _set_constant(embedding[:, 0], 1)
        head = random_blocks(random, config.vocab_size, config.width, 2 * config.width**-0.5)
        rows = self._rows(embedding)
        norm = Norm(np.ones(config.width, np.float32))
        return OuterWeights(rows, norm, rows if config.tied_head else self._rows(head))

    def layer(self, index: int) -> LayerWeights:
        spec = self.config.layer_specs[index]
        blocks, rates = self.blocks(index)
        zeros, norm = np.zeros(len(rates), np.float32), Norm(np.ones(self.config.width, np.float32))
        first, second, qkv, out = (
            Site.of(self._rows(blocks[name], by_input=True))
            for name in ("fc1", "fc2", "qkv", "out")
        )
        neurons = Neurons(
            Projection(self._rows(blocks["gate"]), zeros),
            Projection(self._rows(blocks["up"]), zeros)
            if spec.neurons and spec.neurons.gated
            else None,
            Predictor(first, second, True, False, np.zeros(len(SETTINGS), np.float32)),
        )
        sites = {"qkv": qkv, "out": out, "down": Site.of(self._rows(blocks["down"]))}
        counts = np.rint(rates * _TOKENS).astype(np.float32)
        norms = dict.fromkeys(spec.norms, norm)
        return LayerWeights(sites=sites, norms=norms, neurons=neurons, counts=counts)

    def blocks(self, index: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """A layer's matrices as Q4_0 blocks, (rows, blocks, 18), and its neurons' firing rates."""
        config, random = self.config, np.random.default_rng([self.seed, 1 + index])
        spec = config.layer_specs[index]
        width, neurons, mixed = config.width, spec.units, spec.site("out").inputs
        seen = min((self.predictor_width - GROUP) // 64, width // GROUP - 2)  # in blocks
        offsets, share = random.permutation(self._offsets), (_GROWTH / config.layers) ** 0.5

        gate = random_blocks(random, neurons, width, _NOISE * (width - GROUP * (1 + seen)) ** -0.5)
        gate[:, 1 : 1 + seen] = random_blocks(random, neurons, GROUP * seen, (GROUP * seen) ** -0.5)
        _set_constant(gate[:, 0], offsets / GROUP)

        # Hidden units: the constants, then the positive and the negative part of each channel seen.
        fc1 = np.zeros((self.predictor_width, width // GROUP, 18), np.uint8)
        units = np.arange(GROUP * (1 + 2 * seen))
        negative = units >= GROUP * (1 + seen)
        block, place = np.divmod(units - negative * GROUP * seen, GROUP)
        picks = np.full((len(units), 18), 0x88, np.uint8)
        picks[units, 2 + place % 16] += np.where(place < 16, 1, 16).astype(np.uint8)
        _scales(picks)[:] = np.where(negative, -1, 1)
        fc1[units, block] = picks
        fc2 = np.zeros((neurons, self.predictor_width // GROUP, 18), np.uint8)
        fc2[:, 1 : 1 + 2 * seen] = np.tile(gate[:, 1 : 1 + seen], (1, 2, 1))
        _scales(fc2)[:, 1 + seen :] *= -1
        _set_constant(fc2[:, 0], (offsets + self._margin) / GROUP)

        out = random_blocks(random, width, mixed, share * mixed**-0.5)
        down = random_blocks(random, neurons, width, share * (self.active * neurons) ** -0.5)
        out[:GROUP], down[:, 0] = 0, 0  # nothing writes to the constant channels
        qkv = random_blocks(random, spec.site("qkv").outputs, width, width**-0.5)
        up = random_blocks(random, neurons, width, width**-0.5)
        matrices = {"qkv": qkv, "out": out, "gate": gate, "up": up, "down": down}
        return matrices | {"fc1": fc1, "fc2": fc2}, ndtr(offsets / np.hypot(1, _NOISE))

    @cached_property
    def _offsets(self) -> np.ndarray:
        """Normally spread, as widely as gives the skew."""
        quantiles = ndtri((np.arange(self.config.ffn_units) + 0.5) / self.config.ffn_units)

        def spread(by: float) -> np.ndarray:
            return np.asarray(ndtri(self.active) * np.hypot(1, by) + by * quantiles)

        by = brentq(lambda by: skew(ndtr(spread(by))) - self.skew, 0, 50)
        return np.asarray(spread(by) * np.hypot(1, _NOISE))

    @cached_property
    def _margin(self) -> float:
        return float(brentq(lambda m: ndtr(self._offsets + m).mean() - self.predicted, -50, 50))

    def _prediction(self) -> Prediction:
        """What is planted, not a measurement."""
        signal, noise = np.random.default_rng(0).standard_normal((2, 64, len(self._offsets)))
        fired = signal + _NOISE * noise + self._offsets > 0
        recall = (signal + self._offsets + self._margin >= 0)[fired].mean()
        return Prediction(self.active, self.predicted, float(recall * self.active))

    def _rows(self, blocks: np.ndarray, by_input: bool = False) -> Rows:
        rows = block_rows(blocks).transposed() if by_input else block_rows(blocks)
        return exact_rows(rows.decode()) if self.weights == "f16" else rows


def _scales(blocks: np.ndarray) -> np.ndarray:
    return blocks.view(np.float16)[..., 0]


def _set_constant(blocks: np.ndarray, values: np.ndarray | float) -> None:
    blocks[:, 2:] = 0x99  # both nibbles stand for 1
    _scales(blocks)[:] = values


def byte_tokenizer() -> dict[str, bytes]:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return {"tokenizer.json": tokenizer.to_str().encode()}
