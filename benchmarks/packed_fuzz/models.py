"""Sound files to start from: those of earlier releases, and random ones of every part and format.

The random ones have odd sizes, which no check refuses, to reach the ends of the kernels' loops.
"""

import io
import json
import lzma
from dataclasses import replace
from functools import cache
from pathlib import Path
from random import Random

import numpy as np
from tokenizers import Tokenizer

from benchmarks.common.synthetic_relu import byte_tokenizer
from hotcold.config import ModelConfig
from hotcold.formats import ngram_table
from hotcold.formats.manifest import Manifest, Quality, Recipe
from hotcold.formats.packed_writer import PackedWriter
from hotcold.parts.attention import AttentionSpec
from hotcold.parts.common import weights as w
from hotcold.parts.common.layer import BLOCKS, LayerSpec
from hotcold.parts.common.ngrams import NGramTable
from hotcold.parts.common.part import Part
from hotcold.parts.common.specs import (
    ACTIVATIONS,
    SCORINGS,
    ExpertsSpec,
    IndexSpec,
    NeuronSpec,
    Routing,
)
from hotcold.parts.delta import DeltaSpec
from hotcold.parts.ffn import FfnSpec
from hotcold.parts.hyper import HyperSpec
from hotcold.parts.latent_attention import LatentAttentionSpec
from hotcold.parts.layer_embedding import LayerEmbeddingSpec
from hotcold.parts.mamba import MambaSpec
from hotcold.parts.mixture import MixtureSpec
from hotcold.parts.ngram import NGramSpec
from hotcold.rows.base import GROUP, Rows
from hotcold.rows.stored import FORMATS

_RELEASES = Path(__file__).parents[2] / "tests" / "release"
_SIZES = (1, 2, 7, 8, 31, 32, 32, 33, 63, 64, 64, 65, 96, 129, 257, 320)
_TEMPLATE = (
    "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}{% for m in messages %}"
    "{{ '<|im_start|>' + m.role + '\n' + m.content | trim ~ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


@cache
def released() -> dict[str, bytes]:
    return {
        name: lzma.decompress((listing.parent / f"{name}.xz").read_bytes())
        for listing in sorted(_RELEASES.glob("*/files.json"))
        for name in json.loads(listing.read_text())
    }


@cache
def _tokenizer_files() -> dict[str, bytes]:
    tokenizer = Tokenizer.from_buffer(byte_tokenizer()["tokenizer.json"])
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return {
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": b'{"eos_token": "<|im_end|>"}',
        "chat_template.jinja": _TEMPLATE.encode(),
        "suppressed_tokens.json": b'{"ids": [3]}',
    }


def random_file(draw: Random) -> bytes:
    config, file = _config(draw), io.BytesIO()
    weights, writer = _Weights(draw, config), PackedWriter(file, config.layers)
    writer.add_tokenizer(_tokenizer_files())
    writer.add_outer(weights.outer())
    for index, spec in enumerate(config.layer_specs):
        writer.add_layer(index, weights.layer(spec))
        if table := spec.ngrams:
            kind, values = draw.choice(list(ngram_table.BITS)), np.ones((table.count, table.length))
            rows = ngram_table.encode(kind, values, np.arange(table.count))
            writer.add_ngram_rows(index, table, kind, 0, rows)
    levels = tuple(Quality(s, s, s / 10, 0.9, 9.0, s) for s in (0.0, 0.3))
    recipe, shares = Recipe("trellis", 4, "quick", None), tuple(w.SETTINGS.tolist())
    writer.finish(Manifest("random/model", "0", recipe, config, levels, shares, 100))
    return file.getvalue()


def _config(draw: Random) -> ModelConfig:
    width, vocabulary = draw.choice(_SIZES), draw.choice((258, 259, 288, 301))
    activation, routed = draw.choice(ACTIVATIONS), draw.random() < 0.4

    def flags(*names: str) -> dict[str, bool]:
        return {name: draw.random() < 0.3 for name in names}

    def head() -> int:
        return draw.choice((8, 16, 24, 40, 72))

    def neurons(width: int) -> NeuronSpec:
        gated = activation == "drelu" or draw.random() < 0.7
        return NeuronSpec(width, draw.choice(_SIZES), activation, gated)

    def mixer() -> Part:
        few, size, kind = draw.randint(1, 3), head(), draw.randrange(6)
        many, taps = few * draw.randint(1, 3), draw.choice((1, 2, 4, 16))
        if kind == 0:
            return DeltaSpec(width, few, many, size, head(), taps)
        if kind == 1:
            return MambaSpec(width, many, size, few, head(), taps, 1e-5)
        if kind == 2:
            sizes = head(), head(), head(), (0.1,) * (size // 2)
            return LatentAttentionSpec(width, many, *sizes, 1e-5, draw.choice((0, 7, 32)))
        if kind == 3:
            index = IndexSpec(draw.randint(1, 3), size, 12, draw.choice((1, 3, 4)))
            return AttentionSpec(width, many, few, size, (0.1,) * (size // 2), index=index)
        return AttentionSpec(
            *(width, many, few, size, (0.1,) * (size // 2)),
            window=draw.choice((0, 0, 1, 5, 33)),
            qk_norms=draw.choice((None, "head", "whole")),
            **flags("gated", "sinks", "value_norm", "keys_as_values", "normed_output"),
        )

    def mixture() -> Part:
        count, latent = draw.randint(1, 6), draw.choice((width, width, -(-width // 2)))
        routing = Routing(count, draw.randint(1, count), draw.choice(SCORINGS))
        shared = neurons(width) if draw.random() < 0.5 else None
        names = "shared_gate", "preference", "router_bias", "normed_experts", "normed_output"
        return MixtureSpec(width, ExpertsSpec(neurons(latent), routing), shared, **flags(*names))

    def layer() -> LayerSpec:
        ffn = mixture() if routed and draw.random() < 0.8 else FfnSpec(neurons(width))
        parts = draw.choice(([mixer(), ffn], [mixer(), ffn], [mixer()], [ffn]))
        if draw.random() < 0.2:
            parts.append(LayerEmbeddingSpec(width, vocabulary, draw.choice(_SIZES), "gelu"))
        return LayerSpec(tuple(parts), draw.choice(("serial", *BLOCKS)), **flags("scaled"))

    def with_streams(spec: LayerSpec, streams: int) -> LayerSpec:
        if width % 8 == 0 and draw.random() < 0.4:
            table = NGramTable((3, 5, 7), (5, 7, 11, 13), draw.choice(_SIZES))
            return LayerSpec((NGramSpec(width, streams, table, draw.choice((2, 4, 16))),))
        parts = [
            replace(part, normed_output=False) if part.output_norm else part
            for part in spec.parts
            if part.input_norm
        ]
        names = tuple(part.input_norm for part in parts)
        hyper = HyperSpec(width, streams, draw.choice(_SIZES), names, **flags("merges"))
        return LayerSpec((*parts, hyper))

    specs, streams = [layer() for _ in range(draw.randint(1, 4))], draw.choice((1, 1, 1, 2, 3))
    return ModelConfig(
        vocab_size=vocabulary,
        width=width,
        context=draw.choice((64, 2048)),
        norm_eps=1e-5,
        layer_specs=tuple(with_streams(spec, streams) if streams > 1 else spec for spec in specs),
        end_tokens=(257,),
        **flags("tied_head", "masked"),
    )


class _Weights:
    def __init__(self, draw: Random, config: ModelConfig) -> None:
        self._draw, self._config = draw, config
        self._random = np.random.default_rng(draw.getrandbits(32))

    def outer(self) -> w.OuterWeights:
        config, draw = self._config, self._draw
        shape, rank = (config.vocab_size, config.width), draw.choice((0, 1, 8, 33))
        embedding, lengths = self._rows(*shape), (config.width, config.width, config.vocab_size)
        return w.OuterWeights(
            embedding,
            self._norm(config.width),
            embedding if config.tied_head else self._rows(*shape),
            self._rows(config.context, config.width) if draw.random() < 0.1 else None,
            w.Directions(*(self._rows(rank, n, "f16") for n in lengths)) if rank else None,
        )

    def layer(self, spec: LayerSpec) -> w.LayerWeights:
        sites = {site.name: self._site(site.inputs, site.outputs) for site in spec.sites}
        neurons = experts = None
        if spec.neurons and not self._config.routed and self._draw.random() < 0.5:
            neurons = self._neurons(spec.neurons)
            del sites["gate_up"]
        if spec.experts:
            expert = w.Expert(*(self._site(s.inputs, s.outputs) for s in spec.experts.expert.sites))
            experts = w.Experts([expert] * spec.units)
        return w.LayerWeights(
            sites=sites,
            norms={name: self._norm(size) for name, size in spec.norms.items()},
            vectors={name: -self._floats(*shape) for name, shape in spec.vectors.items()},
            matrices={name: self._rows(*shape, "f16") for name, shape in spec.matrices.items()},
            tables={name: self._rows(*shape) for name, shape in spec.tables.items()},
            neurons=neurons,
            experts=experts,
            counts=np.rint(100 * self._floats(self._config.ffn_units)),
        )

    def _neurons(self, spec: NeuronSpec) -> w.Neurons:
        gate, up = (
            w.Projection(self._rows(spec.count, spec.width), self._floats(spec.count)) for _ in "gu"
        )
        hidden, numbers = self._draw.choice(_SIZES), np.arange(0, spec.count, 3, dtype=np.int32)
        sites = self._site(spec.width, hidden), self._site(hidden, spec.count)
        predictor = w.Predictor(*sites, True, True, np.zeros(len(w.SETTINGS), np.float32))
        copies = self._rows(len(numbers), spec.width, "f16")
        hot = w.HotRows(numbers, copies, copies if spec.gated else None, copies)
        return w.Neurons(gate, up if spec.gated else None, predictor, hot)

    def _site(self, inputs: int, outputs: int) -> w.Site:
        transposed = () if inputs % GROUP else ("q4_0_t", "mxfp4_t")
        rows = self._rows(inputs, outputs, self._draw.choice((None, None, *transposed)))
        order, rising = self._random.permutation(inputs), w.SETTINGS.astype(np.float32)
        vectors = (self._floats(size) for size in (inputs, inputs, outputs))
        fine = np.stack([2 * rising, 1 - rising]) if rows.refined else None
        return w.Site(rows, order.astype(np.int32), *vectors, rising, fine)

    def _rows(self, count: int, length: int, name: str | None = None) -> Rows:
        name, widths = name or self._draw.choice(("rotated",) * 4 + ("f16", "q4_0")), {}
        if name == "rotated":
            kinds = self._draw.sample(range(8), self._draw.randint(1, 3))
            by_group = np.sort(self._random.choice(kinds, -(-count // GROUP)))
            each = np.bincount(by_group.repeat(GROUP)[:count], minlength=8).tolist()
            widths = {"wide": each[0], "six": each[1], "five": each[2], "coded": each[4:]}
        most = 256 if name == "rotated" else 40  # the others hold float16s, which must stay small
        tensors = {
            part: self._floats(*shape) / 8
            if len(shape) == 1
            else self._random.integers(0, most, shape, np.uint8)
            for part, shape in FORMATS[name].shapes(count, length, **widths).items()
        }
        return FORMATS[name].of_tensors(length, tensors)

    def _norm(self, size: int) -> w.Norm:
        return w.Norm(self._floats(size), self._floats(size) if self._draw.random() < 0.2 else None)

    def _floats(self, *shape: int) -> np.ndarray:
        return self._random.random(shape, np.float32)
