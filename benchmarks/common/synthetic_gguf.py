"""GGUF files of synthetic models, for llama.cpp to be timed on."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import gguf
import numpy as np

from benchmarks.common.synthetic_mixtures import SyntheticMixture
from hotcold.config import ModelConfig
from hotcold.parts.attention import AttentionSpec
from hotcold.parts.common.specs import NeuronSpec
from hotcold.parts.delta import DeltaSpec
from hotcold.parts.ffn import FfnSpec
from hotcold.parts.mamba import MambaSpec
from hotcold.parts.mixture import MixtureSpec

T = TypeVar("T")
Kind = gguf.GGMLQuantizationType
_CODE_BITS = {Kind.Q4_K: 4, Kind.Q5_0: 5, Kind.Q6_K: 6, Kind.Q8_0: 8}
# What llama.cpp's quantizer falls back on for rows whose length is no multiple of 256.
_FALLBACKS = {Kind.Q4_K: Kind.Q5_0, Kind.Q6_K: Kind.Q8_0}
_SHARPNESS = 3  # of the norms of queries and keys, as in the packed file
_WINDOWS = 1 << 16  # places at which a tensor may begin in its draw of blocks


class _Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: Kind
    make: Callable[[], np.ndarray]  # its bytes


def _first(config: ModelConfig, kind: type[T]) -> T | None:
    parts = (part for layer in config.layer_specs for part in layer.parts)
    return next((part for part in parts if isinstance(part, kind)), None)


def begin_gguf(path: Path, architecture: str, config: ModelConfig) -> gguf.GGUFWriter:
    """With the sizes that every architecture has, and a vocabulary of bytes and fillers."""
    attention, neurons = _first(config, AttentionSpec), config.first_neurons
    assert attention and neurons
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.width)
    writer.add_block_count(config.layers)
    writer.add_head_count(attention.heads)
    if _first(config, MambaSpec):  # a layer's kind shows in two lists
        layers = config.layer_specs
        writer.add_feed_forward_length([neurons.count if each.units else 0 for each in layers])
        writer.add_head_count_kv([attention.kv_heads if each.kv else 0 for each in layers])
    else:
        writer.add_feed_forward_length(neurons.count)
        writer.add_head_count_kv(attention.kv_heads)
    writer.add_rope_dimension_count(attention.head_dim)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    kinds = gguf.TokenType
    fillers = [f"▁{number}" for number in range(config.vocab_size - 260)]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(
        ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), "▁", *fillers]
    )
    writer.add_token_scores([0.0] * config.vocab_size)
    types = [kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.BYTE] * 256]
    writer.add_token_types(types + [kinds.NORMAL] * (config.vocab_size - len(types)))
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    return writer


def write_twin(model: SyntheticMixture, path: Path) -> Path:
    """A file of Qwen3-MoE, Qwen3.5 or Nemotron 3 in Q4_K_M's types, written a tensor at a time.

    It has the model's embedding and routers, and so picks nearly the same experts for the same
    token ids. Its other weights are random codes.
    """
    config, unfinished = model.config, path.with_suffix(".partial")
    attention, delta = _first(config, AttentionSpec), _first(config, DeltaSpec)
    assert attention
    qwen = ("qwen35" if delta else "qwen3") + ("moe" if config.routed else "")
    mamba = _first(config, MambaSpec)
    writer = begin_gguf(unfinished, "nemotron_h_moe" if mamba else qwen, config)
    writer.add_key_length(attention.head_dim)
    writer.add_value_length(attention.head_dim)
    writer.add_rope_freq_base(1e6)
    if mixture := _first(config, MixtureSpec):
        writer.add_expert_count(mixture.experts.routing.experts)
        writer.add_expert_used_count(mixture.experts.routing.picks)
        writer.add_expert_feed_forward_length(mixture.experts.expert.count)
        if mixture.shared:
            writer.add_expert_shared_feed_forward_length(mixture.shared.count)
    if delta:
        _add_recurrence(writer, delta, delta.key_dim, delta.key_heads, delta.value_heads)
        writer.add_rope_dimension_sections([attention.head_dim // 2, 0, 0, 0])
    if mamba:
        _add_recurrence(writer, mamba, mamba.state_size, mamba.groups, mamba.heads)
        writer.add_layer_norm_eps(config.norm_eps)
        writer.add_expert_weights_norm(True)
    tensors = list(_tensors(model))
    for name, shape, kind, _ in tensors:
        stored = gguf.quant_shape_to_byte_shape(shape, kind)
        size = int(np.prod(stored))
        full_name = name if name.endswith(("ssm_a", "ssm_d", ".bias")) else f"{name}.weight"
        writer.add_tensor_info(full_name, stored, np.dtype(np.uint8), size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors:
        writer.write_tensor_data(tensor.make())
    writer.close()
    return unfinished.replace(path)


def _add_recurrence(
    writer: gguf.GGUFWriter, spec: DeltaSpec | MambaSpec, state_size: int, groups: int, heads: int
) -> None:
    writer.add_ssm_conv_kernel(spec.taps)
    writer.add_ssm_state_size(state_size)
    writer.add_ssm_group_count(groups)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_inner_size(spec.values)


def _tensors(model: SyntheticMixture) -> Iterator[_Tensor]:
    config, random = model.config, np.random.default_rng(model.seed)
    width, ffn_norm = config.width, "post_attention_norm" if config.snapshot_bytes else "ffn_norm"

    blocks = cache(partial(_blocks, random))

    def window(shape: tuple[int, ...], kind: Kind, rms: float) -> np.ndarray:
        """Drawing codes takes longer than writing them, so like tensors are cut from one draw."""
        count = int(np.prod(shape)) // gguf.GGML_QUANT_SIZES[kind][0]
        first = int(random.integers(_WINDOWS))
        return blocks(count + _WINDOWS, kind, rms)[first : first + count]

    def matrix(name: str, *shape: int, kind: Kind = Kind.Q4_K, rms: float = width**-0.5) -> _Tensor:
        kind = _FALLBACKS[kind] if shape[-1] % 256 else kind
        return _Tensor(name, shape, kind, partial(window, shape, kind, rms))

    def norm(name: str, *shape: int, value: float = 1) -> _Tensor:
        return _Tensor(name, shape, Kind.F32, partial(np.full, shape, value, np.float32))

    def ffn(
        layer: str, suffix: str, *stacked: int, spec: NeuronSpec, finer: Kind
    ) -> Iterator[_Tensor]:
        neurons = spec.count
        if spec.gated:
            yield matrix(f"{layer}.ffn_gate{suffix}", *stacked, neurons, width)
        yield matrix(f"{layer}.ffn_up{suffix}", *stacked, neurons, width)
        size = model.output_size(neurons)
        yield matrix(f"{layer}.ffn_down{suffix}", *stacked, width, neurons, kind=finer, rms=size)

    def attention(layer: str, spec: AttentionSpec, finer: Kind) -> Iterator[_Tensor]:
        queries, keys = spec.queries, spec.keys
        yield matrix(f"{layer}.attn_q", 2 * queries if spec.gated else queries, width)
        yield matrix(f"{layer}.attn_k", keys, width)
        yield matrix(f"{layer}.attn_v", keys, width, kind=finer)
        if spec.qk_norms:
            yield norm(f"{layer}.attn_q_norm", spec.head_dim, value=_SHARPNESS)
            yield norm(f"{layer}.attn_k_norm", spec.head_dim, value=_SHARPNESS)
        yield matrix(f"{layer}.attn_output", width, queries, rms=model.output_size(queries))

    def delta_net(layer: str, spec: DeltaSpec, finer: Kind) -> Iterator[_Tensor]:
        yield matrix(f"{layer}.attn_qkv", spec.channels, width, kind=finer)
        yield matrix(f"{layer}.attn_gate", spec.values, width)
        yield matrix(f"{layer}.ssm_beta", spec.value_heads, width)
        yield matrix(f"{layer}.ssm_alpha", spec.value_heads, width)
        yield norm(f"{layer}.ssm_conv1d", spec.channels, spec.taps, value=0.5)
        yield norm(f"{layer}.ssm_dt.bias", spec.value_heads, value=0)
        yield norm(f"{layer}.ssm_a", spec.value_heads, value=-0.1)
        yield norm(f"{layer}.ssm_norm", spec.value_dim)
        yield matrix(f"{layer}.ssm_out", width, spec.values, rms=model.output_size(spec.values))

    def mamba(layer: str, spec: MambaSpec) -> Iterator[_Tensor]:
        yield matrix(f"{layer}.ssm_in", spec.values + spec.channels + spec.heads, width)
        yield norm(f"{layer}.ssm_conv1d", spec.channels, spec.taps, value=0.5)
        yield norm(f"{layer}.ssm_conv1d.bias", spec.channels, value=0)
        yield norm(f"{layer}.ssm_dt.bias", spec.heads, value=0)
        yield norm(f"{layer}.ssm_a", spec.heads, 1, value=-0.1)
        yield norm(f"{layer}.ssm_d", spec.heads, 1)
        yield norm(f"{layer}.ssm_norm", spec.groups, spec.values // spec.groups)
        yield matrix(f"{layer}.ssm_out", width, spec.values, rms=model.output_size(spec.values))

    def mixture(layer: str, spec: MixtureSpec, index: int, finer: Kind) -> Iterator[_Tensor]:
        experts, router = spec.experts.routing.experts, partial(model.router, index)
        yield _Tensor(f"{layer}.ffn_gate_inp", (experts, width), Kind.F32, router)
        yield from ffn(layer, "_exps", experts, spec=spec.experts.expert, finer=finer)
        if spec.preference:
            yield norm(f"{layer}.exp_probs_b.bias", experts, value=0)
        if spec.shared_gate:
            yield norm(f"{layer}.ffn_gate_inp_shexp", width, value=0)
        if spec.shared:
            yield from ffn(layer, "_shexp", spec=spec.shared, finer=finer)

    def embedding() -> np.ndarray:
        rows = gguf.quantize(model.embedding(), Kind.Q8_0)
        return np.resize(rows, (config.vocab_size, rows.shape[1]))

    # A token reads one row of it, so its type has no bearing on speed.
    yield _Tensor("token_embd", (config.vocab_size, width), Kind.Q8_0, embedding)
    yield norm("output_norm", width)
    yield matrix("output", config.vocab_size, width, kind=Kind.Q6_K, rms=2 * width**-0.5)
    for index in range(config.layers):
        layer, finer = f"blk.{index}", _finer_kind(index, config.layers)
        parts = config.layer_specs[index].parts
        for name, part in zip(("attn_norm", ffn_norm), parts, strict=False):
            yield norm(f"{layer}.{name}", width)
            match part:
                case AttentionSpec():
                    yield from attention(layer, part, finer)
                case DeltaSpec():
                    yield from delta_net(layer, part, finer)
                case MambaSpec():
                    yield from mamba(layer, part)
                case MixtureSpec():
                    yield from mixture(layer, part, index, finer)
                case FfnSpec():
                    yield from ffn(layer, "", spec=part.neurons, finer=finer)


def _finer_kind(index: int, layers: int) -> Kind:
    """Q4_K_M gives 6 bits to the values and to down in the first and the last eighth of the layers,
    and in every third between them."""
    first = layers // 8
    finer = index < first or index >= 7 * layers // 8 or (index - first) % 3 == 2
    return Kind.Q6_K if finer else Kind.Q4_K


def _blocks(random: np.random.Generator, count: int, kind: Kind, rms: float) -> np.ndarray:
    """Random codes, under scales that centre them and give them this RMS."""
    _, size = gguf.GGML_QUANT_SIZES[kind]
    rms_of_codes = ((4 ** _CODE_BITS[kind] - 1) / 12) ** 0.5  # evenly spread
    step = rms / rms_of_codes
    raw = random.bit_generator.random_raw(-(-count * size // 8)).view(np.uint8)
    blocks = raw[: count * size].reshape(count, size)
    if kind == Kind.Q4_K:  # two float16s, then eight scales and eight offsets of 6 bits, all 1
        halves = np.array([step, 7.5 * step], np.float16)
        blocks[:, :16] = [*halves.view(np.uint8), *[1] * 8, *[0x11] * 4]
    elif kind == Kind.Q6_K:  # sixteen int8 scales, here 1 and -1 in turn, then a float16
        blocks[:, -18:] = [*[1, 255] * 8, *np.array([step], np.float16).view(np.uint8)]
    else:  # a float16 comes first. Its sign alternates, since the codes' mean is -0.5
        blocks[:, :2] = np.resize(np.array([step, -step], np.float16).view(np.uint8), (count, 2))
    return blocks
