"""A GGUF file as a source model, read a site at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hotcold.parts.common import weights as new
from hotcold.parts.common.weights import Norm, OuterWeights, Predictor
from hotcold.rows.base import Rows
from hotcold.sources.deferred import deferred_sites
from hotcold.sources.flat import (
    EXPERT_NORMS,
    HEAD_NORMS,
    AttentionSpec,
    DeltaSpec,
    DeltaWeights,
    ExpertsSpec,
    LayerWeights,
    as_parts,
    config_of_parts,
)
from hotcold.sources.flat import FfnSpec as NeuronSpec
from hotcold.sources.folds import rotary_order
from hotcold.sources.gguf.architectures import architecture, refuse_variants
from hotcold.sources.gguf.experts import RoutedBlock
from hotcold.sources.gguf.file import GgufFile
from hotcold.sources.gguf.gemma4 import LayerInputs
from hotcold.sources.gguf.linear import Linear, bias_of, read_bias, read_linear, read_parts
from hotcold.sources.gguf.metadata import describe
from hotcold.sources.gguf.recurrent import RecurrentBlock, gated_qkv
from hotcold.sources.gguf.tensors import FLOATS, Tensor, stack
from hotcold.sources.gguf.tokenizer import EmbeddedTokenizer
from hotcold.sources.sampling import read_sampling
from hotcold.sources.source import Source


@dataclass(frozen=True, eq=False)
class Block:
    """A layer's norms, and each site's matrices in the order in which their outputs are fused."""

    attention_norm: Norm
    ffn_norm: Norm
    more_norms: dict[str, Norm]
    sites: dict[str, list[Linear]]
    routed: RoutedBlock | None
    delta: DeltaWeights | None
    sinks: np.ndarray | None
    output_scale: np.ndarray | None


class GgufModel:
    """An ordinary file. Opening checks every name, shape and type, so that work fails early."""

    def __init__(self, source: Source, file: GgufFile, activation: str | None = None) -> None:
        self.source, self._file = source, file
        refuse_variants(file.metadata)
        name = file.metadata.text("general.architecture")
        self._kind = kind = architecture(str(file.path), name, file.is_powerinfer)
        config, self._scales = describe(file, name, kind)
        self._tokenizer = EmbeddedTokenizer(file.metadata, name, config.vocab_size)
        config = config if activation is None else replace(config, activation=activation)
        self._flat = replace(config, end_tokens=self._tokenizer.end_tokens)
        self.sampling = read_sampling(file.metadata.values)

        self._embedding = file.tensor("token_embd.weight", config.vocab_size, config.width)
        self._head = file.optional("output.weight", config.vocab_size, config.width)
        self._final_norm = self._norm("output_norm", config.width)
        self._final_norm.weight[:] *= self._scales.logits
        self._positions = None
        if kind.learned_positions:
            table = file.tensor("position_embd.weight", None, config.width)
            first = kind.position_offset
            self._positions = table.take(slice(first, first + config.context))
        self._blocks = [self._block(index) for index in range(config.layers)]
        self._inputs = LayerInputs(file, config) if config.layer_input_size else None
        self.source_bits = 16.0  # of each weight that we quantize again, on average
        self.notes: list[str] = []  # for the user, before the work starts
        self._finish_opening()
        file.refuse_unused()
        self.config = config_of_parts(self._flat, self.weights)

    @cached_property
    def tokenizer_files(self) -> dict[str, bytes]:
        return self._tokenizer.files()

    def outer(self) -> OuterWeights:
        return self._plain_outer

    def weights(self, layer: int) -> new.LayerWeights:
        return as_parts(self._weights(layer))

    def _weights(self, layer: int) -> LayerWeights:
        block = self._blocks[layer]
        biases = {
            site: self._scaled(layer, site, bias_of(parts)) for site, parts in block.sites.items()
        }

        def read(site: str) -> np.ndarray:
            matrix = self._scaled(layer, site, self._matrix(site, block.sites[site]))
            if site == "gate_up" and self._folds_ffn_norm:
                matrix *= block.ffn_norm.weight
            return matrix

        sites = deferred_sites(self._flat.layer(layer), read, biases)
        ffn_norm = block.ffn_norm
        if self._folds_ffn_norm:
            ffn_norm = Norm(np.ones_like(ffn_norm.weight))
        return LayerWeights(
            block.attention_norm,
            ffn_norm,
            sites,
            more_norms=block.more_norms,
            experts=block.routed.read(self._scales.outputs) if block.routed else None,
            delta=block.delta,
            sinks=block.sinks,
            layer_input=self._inputs.read(layer, self.outer().embedding) if self._inputs else None,
            output_scale=block.output_scale,
        )

    def predictor(self, layer: int) -> Predictor | None:
        return None

    def _finish_opening(self) -> None:
        matrices = [p.weight for b in self._blocks for parts in b.sites.values() for p in parts]
        routed = [block.routed for block in self._blocks if block.routed]
        matrices += [matrix for layer in routed if not layer.is_kept for matrix in layer.matrices]
        weights = sum(math.prod(matrix.shape) for matrix in matrices)
        self.source_bits = 8 * sum(matrix.data.size for matrix in matrices) / weights
        if kinds := sorted({matrix.kind.name for matrix in matrices}.difference(FLOATS)):
            self.notes.append(
                f"{self._file.path.name} is already quantized ({', '.join(kinds)}). The KL "
                "reported is what we add to the file's own error. The original weights would give "
                "a lower total."
            )

    @property
    def _folds_ffn_norm(self) -> bool:
        """Gemma 4's FFN, router and experts each scale the normed residual in their own way."""
        return self._kind.gemma4 and self._flat.mixture is not None

    @cached_property
    def _plain_outer(self) -> OuterWeights:
        return self._outer(Tensor.table)

    def _outer(self, convert: Callable[[Tensor], Rows]) -> OuterWeights:
        embedding = convert(self._embedding)
        head = convert(self._head) if self._head else embedding
        positions = convert(self._positions) if self._positions else None
        return OuterWeights(embedding, self._final_norm, head, positions)

    def _matrix(self, site: str, parts: Sequence[Linear]) -> np.ndarray:
        """Float32 (outputs, inputs)."""
        matrix, inputs = stack([part.arranged() for part in parts]), parts[0].inputs
        return matrix if inputs is None else matrix.take(inputs, axis=1)

    def _scaled(self, index: int, site: str, array: np.ndarray) -> np.ndarray:
        """A site's matrix or bias, with the file's scales folded in."""
        block = self._blocks[index]
        if site == "qkv" and not block.delta and "query_norm" not in block.more_norms:
            gains = np.tile(self._query_gains(index), self._flat.heads)
            if (gains != 1).any():
                queries = array[: len(gains)].T
                queries *= gains
        if site in ("out", "down") and self._scales.outputs != 1:
            array *= self._scales.outputs
        return array

    def _query_gains(self, index: int) -> np.ndarray:
        """(head_dim,), in our order: what multiplies a head of this layer's queries."""
        config, scales = self._flat, self._scales
        gains = np.full(config.head_dim, scales.scores, np.float32)
        local = self._kind.local_base and config.windows and config.windows[index]
        if not local and index not in config.without_positions:
            gains[: scales.turned or None] *= scales.turned_scores
        return gains.take(self._spread)

    @cached_property
    def _spread(self) -> np.ndarray:
        """Our order of a head's dimensions, if the file has those that turn first."""
        return rotary_order(self._flat.head_dim, self._scales.turned or self._flat.head_dim)

    def _block(self, index: int) -> Block:
        config, kind, width = self._flat, self._kind, self._flat.width
        layer, mixer, spec = f"blk.{index}", config.layer(index).mixer, config.layer(index).ffn
        if kind.block == "parallel":  # Falcon, whose second norm, if it has one, is attention's
            attention = ffn = self._norm(f"{layer}.attn_norm", width)
            if f"{layer}.attn_norm_2.weight" in self._file:
                attention = self._norm(f"{layer}.attn_norm_2", width)
        else:
            attention, ffn = (
                self._norm(f"{layer}.{n}", width) for n in ("attn_norm", kind.ffn_norm)
            )
        more, delta = {}, None
        if isinstance(mixer, DeltaSpec):
            recurrent = RecurrentBlock(self._file, layer, mixer, kind.tiled_heads)
            sites, delta = recurrent.sites, recurrent.weights
        else:
            queries = mixer.heads * mixer.head_dim
            optional = kind.optional_head_norms and f"{layer}.attn_q_norm.weight" in self._file
            more = self._head_norms(index) if kind.head_norms or optional else {}
            out = self._linear(f"{layer}.attn_output", width, queries)
            sites = {"qkv": self._qkv(layer, mixer), "out": [out]}
        if kind.output_norms:
            more["attention_output_norm"] = self._norm(f"{layer}.post_attention_norm", width)
            more["ffn_output_norm"] = self._norm(f"{layer}.post_ffw_norm", width)
        routed = None
        if isinstance(spec, ExpertsSpec):
            routed = RoutedBlock(self._file, layer, spec, kind)
            if shared := spec.shared:
                suffix = "" if kind.gemma4 else "_shexp"
                sites["gate_up"] = self._gate_up(layer, shared, suffix)
                sites["down"] = [self._linear(f"{layer}.ffn_down{suffix}", width, shared.neurons)]
            for number, name in enumerate(EXPERT_NORMS if kind.gemma4 else (), 1):
                more[name] = self._norm(f"{layer}.post_ffw_norm_{number}", width)
        else:
            sites |= {"gate_up": self._gate_up(layer, spec), "down": [self._down(layer, spec)]}
        sinks = scale = None
        if kind.sinks:
            sinks = self._file.tensor(f"{layer}.attn_sinks.weight", config.heads).vector()
        if kind.gemma4 and (found := self._file.optional(f"{layer}.layer_output_scale.weight", 1)):
            scale = found.vector()
        return Block(attention, ffn, more, sites, routed, delta, sinks, scale)

    def _head_norms(self, index: int) -> dict[str, Norm]:
        names = dict(zip(HEAD_NORMS, ("attn_q_norm", "attn_k_norm"), strict=True))
        if self._flat.attention(index).lender is not None:
            del names["key_norm"]
        norms = {
            ours: self._norm(f"blk.{index}.{theirs}", self._flat.norm_size(ours, index))
            for ours, theirs in names.items()
        }
        if self._kind.gemma4:  # its scores are not divided by the root of the head's size
            norms["query_norm"].weight[:] *= len(norms["query_norm"].weight) ** 0.5
            return norms
        for name, norm in norms.items():
            heads = norm.weight.reshape(-1, self._flat.head_dim)
            heads[:] = heads[:, self._spread]
            if name == "query_norm":  # it would undo a scaled matrix
                heads *= self._query_gains(index)
        return norms

    def _gate_up(self, layer: str, spec: NeuronSpec, suffix: str = "") -> list[Linear]:
        if self._kind.fused_gate_up:
            return [self._linear(f"{layer}.ffn_up", 2 * spec.neurons, spec.width)]
        halves = ("gate", "up") if spec.gated else ("up",)
        return [self._linear(f"{layer}.ffn_{h}{suffix}", spec.neurons, spec.width) for h in halves]

    def _qkv(self, layer: str, spec: AttentionSpec) -> list[Linear]:
        config, size = self._flat, spec.head_dim
        if config.gated_attention:
            return gated_qkv(self._file, layer, config, self._spread)
        heads = {"q": spec.heads, "k": spec.kv_heads, "v": spec.kv_heads}
        if spec.keys_as_values:
            del heads["v"]
        outputs = {f"{layer}.attn_{name}": count * size for name, count in heads.items()}
        if spec.lender is not None and f"{layer}.attn_qkv.weight" not in self._file:
            outputs = {f"{layer}.attn_q": spec.heads * size}
        parts = read_parts(self._file, f"{layer}.attn_qkv", outputs, config.width)
        if spec.lender is not None:  # some files keep the weights that it has no use for
            self._file.pass_over((f"{layer}.attn_k", f"{layer}.attn_v"))
            return parts[:1]
        turning, values = parts[:2], parts[2:]
        if self._kind.paired or self._scales.turned:
            head = np.arange(size).reshape(-1, 2).T.ravel() if self._kind.paired else self._spread
            turning = [
                replace(part, order=np.arange(len(part.bias)).reshape(-1, size)[:, head].ravel())
                for part in turning
            ]
        return [*turning, *values]

    def _down(self, layer: str, spec: NeuronSpec) -> Linear:
        return self._linear(f"{layer}.ffn_down", spec.width, spec.neurons)

    def _linear(self, name: str, outputs: int, inputs: int) -> Linear:
        return read_linear(self._file, name, outputs, inputs)

    def _bias(self, name: str, size: int) -> np.ndarray:
        return read_bias(self._file, name, size)

    def _norm(self, name: str, size: int) -> Norm:
        parts = ("weight", "bias") if self._kind.layer_norm else ("weight",)
        return Norm(*(self._file.tensor(f"{name}.{part}", size).vector() for part in parts))
