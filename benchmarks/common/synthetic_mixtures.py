"""Seeded random mixtures of experts of any shape, with planted skew.

They are for tests and timing, and write nonsense. The residual's first channels are constant,
which gives every expert an offset in its router. Layers add little to the residual, so the picks
follow mostly from the token, in any engine that is given the same embedding and routers.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy.optimize import bisect
from scipy.special import ndtri

from benchmarks.common.synthetic_relu import byte_tokenizer
from hotcold.backends.cpu import CpuBackend
from hotcold.backends.reference import ReferenceBackend
from hotcold.config import ModelConfig
from hotcold.errors import InputError
from hotcold.formats.container import locked, replacing
from hotcold.formats.manifest import Manifest, Recipe
from hotcold.formats.packed_writer import PackedWriter
from hotcold.offline.profiling.skew import skew
from hotcold.offline.quantizing.directions import fit_directions
from hotcold.offline.quantizing.quantize import encode
from hotcold.offline.recipe import make_recipe
from hotcold.offline.selectors.thresholds import fit_fine
from hotcold.parts.attention import AttentionSpec
from hotcold.parts.common.layer import LayerSpec
from hotcold.parts.common.part import Part
from hotcold.parts.common.specs import ExpertsSpec, NeuronSpec, Routing, SiteSpec
from hotcold.parts.common.weights import (
    SETTINGS,
    Expert,
    Experts,
    LayerWeights,
    Norm,
    OuterWeights,
    Router,
    Site,
)
from hotcold.parts.ffn import FfnSpec
from hotcold.parts.mixture import MixtureSpec
from hotcold.rows.base import Rows
from hotcold.rows.float16 import Float16
from hotcold.rows.plain import Plain
from hotcold.rows.widths import Widths, table_bits
from hotcold.sources.shapes import HOT_FIRINGS

_CONSTANT = 8  # channels
_GROWTH = 0.05  # roughly what all layers add to the residual's variance
_TOKENS = 4096  # behind the planted counts
_DISTINCT = 4096  # rows of the embedding and of the head
_SAMPLE = 64  # tokens behind the thresholds
# Of queries and keys. Attention then picks about one position, and its output has much the same
# size at any length of context, as fixed thresholds need.
_SHARPNESS = 3


def mixture_config(
    *,
    width: int,
    layers: int,
    experts: int,
    picks: int,
    neurons: int,
    heads: int = 4,
    kv_heads: int = 2,
    head_dim: int = 32,
    vocab_size: int = 256,
    context: int = 2048,
    head_norms: bool = False,
) -> ModelConfig:
    """Qwen3-MoE's arithmetic at any size, or with 0 experts Qwen3's."""
    frequencies = tuple((1e6 ** -(np.arange(0, head_dim, 2) / head_dim)).tolist())
    qk_norms = "head" if head_norms else None
    attention = AttentionSpec(width, heads, kv_heads, head_dim, frequencies, qk_norms=qk_norms)
    each = NeuronSpec(width, neurons, "silu")
    ffn = (
        MixtureSpec(width, ExpertsSpec(each, Routing(experts, picks))) if experts else FfnSpec(each)
    )
    specs = (LayerSpec((attention, ffn)),) * layers
    return ModelConfig(
        vocab_size=vocab_size, width=width, context=context, norm_eps=1e-6, layer_specs=specs
    )


def with_layers(config: ModelConfig, layers: Iterable[Iterable[Part]]) -> ModelConfig:
    """With other layers, each given as its parts."""
    return replace(config, layer_specs=tuple(LayerSpec(tuple(parts)) for parts in layers))


def qwen3_30b(layers: int = 48) -> ModelConfig:
    """Qwen3-30B-A3B's shape."""
    return mixture_config(
        width=2048,
        layers=layers,
        experts=128,
        picks=8,
        neurons=768,
        heads=32,
        kv_heads=4,
        head_dim=128,
        vocab_size=151936,
        head_norms=True,
    )


@dataclass(frozen=True)
class SyntheticMixture:
    """At a setting, each of its sites skips about that share of its rows.

    Its layers may have any parts. All that have experts must route alike.
    """

    config: ModelConfig
    skew: float = 0.5  # the share of experts that gives 80% of picks
    recipe: Recipe = field(default_factory=make_recipe)  # only its weights and bits matter
    seed: int = 0

    def __post_init__(self) -> None:
        config = self.config
        if config.vocab_size < 256 or config.width < 4 * _CONSTANT:
            raise InputError("a synthetic mixture has 256 tokens and 32 channels at least")
        if not config.routed:
            return
        least = np.ceil(HOT_FIRINGS * self._routing.picks) / self._routing.experts
        if not least <= self.skew <= HOT_FIRINGS:
            raise InputError(f"this mixture's skew can be from {least:.2g} to {HOT_FIRINGS}")

    def save(self, path: Path) -> Path:
        """Writes a packed file, in memory that does not grow with the layers or the experts."""
        config = self.config
        manifest = Manifest(
            f"synthetic {'mixture' if config.routed else 'model'} "
            f"{config.width}x{config.ffn_units}x{config.layers}",
            f"{self.skew}-{self.seed}",
            self.recipe,
            config,
            shares=tuple(SETTINGS.tolist()),
            profiled_tokens=_TOKENS,
        )
        with locked(path), replacing(path) as file:
            writer = PackedWriter(file, config.layers)
            writer.add_tokenizer(byte_tokenizer())
            writer.add_outer(self.outer())
            for index in range(config.layers):
                writer.add_layer(index, self.layer(index))
            writer.finish(manifest)
        return path

    def embedding(self) -> np.ndarray:
        """(tokens, width). A larger vocabulary repeats these rows."""
        tokens = min(self.config.vocab_size, _DISTINCT)
        return self._inputs(np.random.default_rng([self.seed, 0]), tokens)

    def router(self, index: int) -> np.ndarray:
        """(experts, width). An expert's logit is its offset plus noise of size 1."""
        random, width = np.random.default_rng([self.seed, 1, index]), self.config.width
        matrix = _normal(random, self._routing.experts, width, (width - _CONSTANT) ** -0.5)
        matrix[:, :_CONSTANT] = random.permutation(self._offsets)[:, None] / _CONSTANT
        return matrix

    def outer(self) -> OuterWeights:
        config, random = self.config, np.random.default_rng([self.seed, 2])
        matrix, bits = self.embedding(), table_bits(self.recipe.bits)
        widths, tokens = Widths.alike(len(matrix), bits), np.arange(config.vocab_size) % len(matrix)
        distinct = encode(matrix, self.recipe, widths)
        embedding = head = _repeated(distinct, tokens)
        sizes = np.ones(config.vocab_size, np.float32)
        if not config.tied_head:
            matrix = _normal(random, len(matrix), config.width, 2 * config.width**-0.5)
            distinct = encode(matrix, self.recipe, widths)
            head = _repeated(distinct, tokens)
            if (scales := head.row_scales) is not None:
                sizes[len(matrix) :] = random.random(len(sizes[len(matrix) :]))  # no ties
                scales *= sizes
        outer = OuterWeights(embedding, Norm(np.ones(config.width, np.float32)), head)
        short, hidden = replace(outer, head=distinct), self._inputs(random, _SAMPLE)
        found = bits < 8 and fit_directions(
            CpuBackend(1), short, Plain(matrix), config.norm_eps, hidden
        )
        if not found:
            return outer
        logits = Float16.encode(found.logits.decode()[:, tokens] * sizes)
        return replace(outer, directions=found._replace(logits=logits))

    def layer(self, index: int) -> LayerWeights:
        """Quantizing takes long, so all sites of one kind have the same rows. Each feeds them its
        inputs in an order of its own."""
        config, random = self.config, np.random.default_rng([self.seed, 3, index])

        def shuffled(site: Site) -> Site:
            return replace(site, order=random.permutation(site.order))

        spec, experts, counts = config.layer_specs[index], None, np.zeros(config.ffn_units, int)
        matrices = {
            name: _normal(random, *shape, shape[1] ** -0.5) for name, shape in spec.matrices.items()
        }
        if spec.experts:
            matrices["router"], expert = self.router(index), self._experts[spec.experts]
            experts = Experts([Expert(*map(shuffled, expert)) for _ in range(spec.units)])
            picks, _ = _route(matrices["router"], spec.experts.routing, self._tokens)
            counts = np.bincount(picks.ravel(), minlength=config.ffn_units)
        sharp = dict.fromkeys(("query_norm", "key_norm"), _SHARPNESS)
        return LayerWeights(
            sites={
                n: shuffled(site) for part in spec.parts for n, site in self._sites[part].items()
            },
            norms={
                n: Norm(np.full(size, sharp.get(n, 1), np.float32))
                for n, size in spec.norms.items()
            },
            vectors={name: _vector(random, name, shape) for name, shape in spec.vectors.items()},
            matrices={name: Float16.encode(matrix) for name, matrix in matrices.items()},
            tables={
                n: Float16.encode(_normal(random, *shape, 1)) for n, shape in spec.tables.items()
            },
            experts=experts,
            counts=counts.astype(np.float32),
        )

    def output_size(self, inputs: int) -> float:
        """The RMS of a matrix that adds to the residual."""
        return float((_GROWTH / self.config.layers / inputs) ** 0.5)

    @cached_property
    def _tokens(self) -> np.ndarray:
        return self._inputs(np.random.default_rng([self.seed, 4]), _TOKENS)

    @cached_property
    def _sites(self) -> dict[Part, dict[str, Site]]:
        random = np.random.default_rng([self.seed, 5])
        parts = dict.fromkeys(part for layer in self.config.layer_specs for part in layer.parts)
        return {part: self._part(random, part) for part in parts}

    def _part(self, random: np.random.Generator, part: Part) -> dict[str, Site]:
        if part.kv or part.snapshot_bytes:
            return self._mixer(random, part)
        sites = {}
        if neurons := part.shared if isinstance(part, MixtureSpec) else part.neurons:
            sites = self._ffn(random, neurons, np.ones((_SAMPLE, 1), np.float32))._asdict()
        for site in part.sites:
            if site.name not in sites:  # it leads to experts of another width, or back from them
                matrix = self._inward(random, site) if site.normed else self._output(random, site)
                sites[site.name] = self._site(matrix, _normal(random, _SAMPLE, site.inputs, 1))
        return sites

    def _mixer(self, random: np.random.Generator, spec: Part) -> dict[str, Site]:
        first, second = spec.sites
        qkv = self._inward(random, first)
        mixed = _normal(random, _SAMPLE, second.inputs, 0.9)
        gates = _normal(random, _SAMPLE, second.inputs, 1) if getattr(spec, "gated", True) else None
        if isinstance(spec, AttentionSpec):
            qkv[:, : spec.queries + spec.keys] *= _SHARPNESS
        if gates is not None:
            mixed = ReferenceBackend().activate(gates, mixed, "sigmoid" if spec.kv else "silu")
        return {
            "qkv": self._site(qkv, self._tokens[:_SAMPLE]),
            "out": self._site(self._output(random, second), mixed),
        }

    @cached_property
    def _experts(self) -> dict[ExpertsSpec, Expert]:
        random = np.random.default_rng([self.seed, 6])
        _, weights = _route(self.router(0), self._routing, self._tokens[:_SAMPLE])
        specs = dict.fromkeys(layer.experts for layer in self.config.layer_specs)
        return {spec: self._ffn(random, spec.expert, weights, True) for spec in specs if spec}

    def _ffn(
        self,
        random: np.random.Generator,
        spec: NeuronSpec,
        weights: np.ndarray,
        routed: bool = False,
    ) -> Expert:
        """`weights` are the router's, (_SAMPLE, picks)."""
        first, second = spec.sites
        x = self._tokens[:_SAMPLE]
        if spec.width != self.config.width:
            x = _normal(random, _SAMPLE, spec.width, 1)
        x, weights = np.repeat(x, weights.shape[1], axis=0), weights.reshape(-1, 1)
        gate_up = self._inward(random, first)
        values = ReferenceBackend().activate_halves(x @ gate_up, spec)
        down = self._output(random, second)
        pairs = (gate_up, x), (down, values)
        return Expert(*(self._site(matrix, seen * weights, routed) for matrix, seen in pairs))

    def _inward(self, random: np.random.Generator, spec: SiteSpec) -> np.ndarray:
        """A matrix that keeps the size of its input."""
        return _normal(random, spec.inputs, spec.outputs, spec.inputs**-0.5)

    def _site(self, matrix: np.ndarray, x: np.ndarray, routed: bool = False) -> Site:
        """With thresholds for inputs like x. `routed` says that it is an expert's."""
        others, experts = self.config.split_bits(self.recipe.bits)
        recipe = replace(self.recipe, bits=experts if routed else others)
        thresholds = np.quantile(np.abs(x), SETTINGS).astype(np.float32)
        thresholds[0] = 0
        site = replace(Site.of(encode(matrix, recipe)), thresholds=thresholds)
        return replace(site, fine=fit_fine(site, x)) if site.rows.refined else site

    def _output(self, random: np.random.Generator, spec: SiteSpec) -> np.ndarray:
        """A matrix that adds to the residual, but not to its constant channels."""
        matrix = _normal(random, spec.inputs, spec.outputs, self.output_size(spec.inputs))
        matrix[:, :_CONSTANT] = 0
        return matrix

    def _inputs(self, random: np.random.Generator, tokens: int) -> np.ndarray:
        x = _normal(random, tokens, self.config.width, 1)
        x[:, :_CONSTANT] = 1
        return x

    @property
    def _routing(self) -> Routing:
        return next(layer.experts.routing for layer in self.config.layer_specs if layer.experts)

    @cached_property
    def _offsets(self) -> np.ndarray:
        """Normally spread, as widely as gives the skew."""
        experts, picks = self._routing.experts, self._routing.picks
        quantiles = ndtri((np.arange(experts) + 0.5) / experts)
        noise = np.random.default_rng(0).standard_normal((_TOKENS, experts))

        def excess(spread: float) -> float:
            picked = np.argpartition(-noise - spread * quantiles, picks - 1, axis=1)[:, :picks]
            return skew(np.bincount(picked.ravel(), minlength=experts)) - self.skew - 1e-9

        if excess(0) < 0:
            return np.zeros(experts)
        return np.asarray(bisect(excess, 0, 100, xtol=0.01) * quantiles)


def _vector(random: np.random.Generator, name: str, shape: tuple[int, ...]) -> np.ndarray:
    if name.endswith("convolution"):
        taps, channels = shape
        return _normal(random, taps, channels, taps**-0.5)
    if name.endswith("decay_scale"):
        return -np.geomspace(0.01, 1, *shape, dtype=np.float32)
    multiplies = name.endswith(("norm", "scale", "skip"))
    return np.full(shape, 1 if multiplies else 0, np.float32)


def _route(router: np.ndarray, routing: Routing, x: np.ndarray) -> Sequence[np.ndarray]:
    return ReferenceBackend().route((Router(Float16.encode(router)), routing), x)


def _repeated(rows: Rows, which: np.ndarray) -> Rows:
    """The rows all have one width, and only for that reason need `which` not rise."""
    return rows.take(which)


def _normal(random: np.random.Generator, rows: int, length: int, rms: float) -> np.ndarray:
    matrix = random.standard_normal((rows, length), np.float32)
    matrix *= np.float32(rms)
    return matrix
