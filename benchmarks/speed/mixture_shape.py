"""A synthetic model of the shape of Qwen3-30B-A3B, Qwen3.5 or Nemotron 3 Nano, cut to a few layers.

`speed` times it beside llama.cpp on a twin file that routes alike. Their vocabulary is cut with the
layers, so that the head keeps its share of a token. `prepare` takes the time and memory of
preparing a bfloat16 checkpoint of the first. With 8 layers they need 9 and 16 GB of disk.
"""

import argparse
import ctypes
import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

from benchmarks.common import turns
from benchmarks.common.processes import watch
from benchmarks.common.shapes import SHAPES
from benchmarks.common.synthetic_gguf import write_twin
from benchmarks.common.synthetic_mixtures import SyntheticMixture
from hotcold.backends.cpu import CpuBackend
from hotcold.formats.packed import PackedFile
from hotcold.loading.loaded import LoadedModel
from hotcold.loading.options import LoadOptions
from hotcold.measure.baseline import LlamaCpp
from hotcold.measure.speed import _Ours, _prefill_rate
from hotcold.model.transformer import Chunk

STAGES = "files", "routing", "speed", "prepare"
TOKENS = 56  # in a round: a prompt of 8, and the rest decoded
CONTEXT = 32768  # so that `hotcold bench -d` can time the files too


def random_text(model: SyntheticMixture, tokens: int) -> list[int]:
    """Picks follow from the token, so real text in so small an alphabet would meet few experts."""
    return np.random.default_rng(0).integers(3, model.config.vocab_size, tokens).tolist()


def our_picks(loaded: LoadedModel, text: list[int]) -> list[set[int]]:
    """For each token, and each layer with experts."""
    transformer, found = loaded.transformer, []
    state = transformer.new_state(len(text))
    transformer.count_firings(True)
    for token in text:
        before = [tally.firings.copy() for tally in transformer.tallies()]
        transformer.step([Chunk(state, [token], outputs=0)])
        for tally, earlier in zip(transformer.tallies(), before, strict=True):
            if picks := set(np.flatnonzero(tally.firings - earlier).tolist()):
                found.append(picks)
    return found


def their_picks(path: Path, text: list[int], picks: int) -> list[set[int]]:
    """The same from llama.cpp, which shows each tensor that it computes to a callback."""
    import llama_cpp

    ggml, found = llama_cpp.llama_cpp._lib, []
    ggml.ggml_get_name.argtypes = ggml.ggml_get_data.argtypes = [ctypes.c_void_p]
    ggml.ggml_get_name.restype = ctypes.c_char_p
    ggml.ggml_get_data.restype = ctypes.POINTER(ctypes.c_int32)

    llama_cpp._logger.set_verbose(False)

    @llama_cpp.ggml_backend_sched_eval_callback
    def observe(tensor: int, asking: bool, _: object) -> bool:
        wanted = ggml.ggml_get_name(tensor).startswith(b"ffn_moe_topk")
        if wanted and not asking:
            found.append(set(ggml.ggml_get_data(tensor)[:picks]))
        return wanted or not asking

    loading, running = (
        llama_cpp.llama_model_default_params(),
        llama_cpp.llama_context_default_params(),
    )
    loading.use_extra_bufts = False  # repacking takes long, and changes no pick
    running.cb_eval, running.n_ctx, running.n_threads = observe, len(text), 1
    model = llama_cpp.llama_model_load_from_file(bytes(path), loading)
    context = llama_cpp.llama_init_from_model(model, running)
    for token in text:
        ids = (llama_cpp.llama_token * 1)(token)
        if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(ids, 1)):
            raise SystemExit(f"llama.cpp cannot run {path}")
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
    return found


def routing(model: SyntheticMixture, path: Path, twin: Path, sparsity: float) -> dict[str, float]:
    routed = [layer.experts for layer in model.config.layer_specs if layer.experts]
    text, picks = random_text(model, TOKENS), routed[0].routing.picks
    options = LoadOptions(context=TOKENS, device="cpu", sparsity=sparsity)
    ours = our_picks(LoadedModel(PackedFile(path), options, CpuBackend(1)), text)
    theirs, layers = their_picks(twin, text, picks), len(routed)

    def met(found: list[set[int]]) -> float:
        return np.mean([len(set().union(*found[layer::layers])) for layer in range(layers)])

    return {
        "picks_in_common": np.mean([len(a & b) for a, b in zip(ours, theirs, strict=True)]) / picks,
        "experts_met_in_a_layer": met(ours),
        "experts_met_by_llama_cpp": met(theirs),
    }


def speed(
    model: SyntheticMixture, path: Path, twin: Path, options: argparse.Namespace
) -> dict[str, Any]:
    packed, backend, runners = PackedFile(path), CpuBackend(options.threads), {}
    context = max(TOKENS, options.prefill)
    for sparsity in (0, options.sparsity):
        loading = LoadOptions(context=context, device="cpu", sparsity=sparsity)
        runners[f"sparsity {sparsity:g}"] = _Ours(LoadedModel(packed, loading, backend))
    runners["llama.cpp"] = rival = LlamaCpp(twin, model.config.vocab_size, options.threads, context)
    timer = turns.Turns(backend, runners, random_text(model, TOKENS))
    timer.round(0)  # untimed: it maps the experts that the text meets
    rounds = [timer.round(number) for number in range(options.rounds)]
    prompt, pair = random_text(model, options.prefill), (runners["sparsity 0"], rival)
    prefills = [[_prefill_rate(one, prompt) for one in pair] for _ in rounds if prompt]
    return {
        "prefill_rates": prefills,
        "prefill_ratio": median(ours / theirs for ours, theirs in prefills) if prefills else None,
        "kernels": backend.kernels,
        "llama_cpp": f"{rival.version}; {rival.build}",
        "bandwidth": turns.bandwidth(rounds),
        "decode": {
            name: turns.summary(rounds, name) | {"ratio": turns.ratio(rounds, name, "llama.cpp")}
            for name in runners
        },
    }


def write_checkpoint(model: SyntheticMixture, folder: Path) -> None:
    """As Qwen3-MoE is published, with the model's embedding and routers and so with its skew."""
    config, random, where = model.config, np.random.default_rng(0), {}
    attention, mixture = config.layer_specs[0].parts
    width, neurons, routing = config.width, mixture.experts.expert.count, mixture.experts.routing
    queries, keys = attention.queries, attention.keys
    noise = random.standard_normal(1 << 24, np.float32)
    sizes = width**-0.5, model.output_size(queries), model.output_size(neurons)
    usual, out, down = ((noise * size).astype(ml_dtypes.bfloat16) for size in sizes)

    def cut(values: np.ndarray, *shape: int) -> np.ndarray:
        values, size = values[random.integers(1 << 22) :], int(np.prod(shape))
        return values[:size].reshape(shape) if size <= len(values) else np.resize(values, shape)

    def save(name: str, prefix: str, tensors: dict[str, np.ndarray]) -> None:
        shard = {
            f"{prefix}{key}.weight": tensor.astype(ml_dtypes.bfloat16, copy=False)
            for key, tensor in tensors.items()
        }
        save_file(shard, folder / f"{name}.safetensors")
        where.update(dict.fromkeys(shard, f"{name}.safetensors"))

    table = config.vocab_size, width
    embedding = np.resize(model.embedding().astype(ml_dtypes.bfloat16), table)
    outer = {"model.embed_tokens": embedding, "model.norm": np.ones(width)}
    save("outer", "", outer | {"lm_head": cut(usual, *table)})
    for index in range(config.layers):
        layer = {
            "input_layernorm": np.ones(width),
            "post_attention_layernorm": np.ones(width),
            "self_attn.q_norm": np.ones(attention.head_dim),
            "self_attn.k_norm": np.ones(attention.head_dim),
            "self_attn.q_proj": cut(usual, queries, width),
            "self_attn.k_proj": cut(usual, keys, width),
            "self_attn.v_proj": cut(usual, keys, width),
            "self_attn.o_proj": cut(out, width, queries),
            "mlp.gate": model.router(index),
        }
        for number in range(routing.experts):
            layer[f"mlp.experts.{number}.gate_proj"] = cut(usual, neurons, width)
            layer[f"mlp.experts.{number}.up_proj"] = cut(usual, neurons, width)
            layer[f"mlp.experts.{number}.down_proj"] = cut(down, width, neurons)
        save(f"layer-{index}", f"model.layers.{index}.", layer)
    settings = {
        "model_type": "qwen3_moe",
        "hidden_size": width,
        "intermediate_size": neurons,
        "moe_intermediate_size": neurons,
        "num_experts": routing.experts,
        "num_experts_per_tok": routing.picks,
        "norm_topk_prob": True,
        "num_hidden_layers": config.layers,
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
        "vocab_size": config.vocab_size,
    }
    (folder / "config.json").write_text(json.dumps(settings))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
    shutil.copy(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"), folder)


def prepare(model: SyntheticMixture, work: Path, threads: int) -> dict[str, float]:
    billions = model.config.parameters / 1e9
    with tempfile.TemporaryDirectory(dir=work) as folder:
        write_checkpoint(model, Path(folder))
        run = watch(["prepare", folder, "-o", f"{folder}/out.hotcold", "-t", str(threads)])
    return {
        "billion_parameters": billions,
        "seconds": run.seconds,
        "cpu_seconds": run.cpu_seconds,
        "cpu_seconds_a_billion": run.cpu_seconds / billions,
        "mb_beyond_page_cache": run.anonymous / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--shape", choices=SHAPES, default="qwen3-30b-a3b")
    add("--prefill", type=int, default=0, help="tokens, also timed")
    add("--layers", type=int, help="by default 8, or for Nemotron 7: whole repeats of their mix")
    add("--sparsity", type=float, default=0.19, help="timed beside 0; SmolLM2-1.7B's default")
    add("--threads", type=int, default=2)
    add("--rounds", type=int, default=5)
    add("--only", nargs="+", choices=STAGES, default=STAGES, help="`files` keeps what it writes")
    add("--work", type=Path, default=Path("build/benchmark"))
    options = parser.parse_args()
    if options.layers is None:
        options.layers = 7 if options.shape.startswith("nemotron") else 8
    if min(options.layers, options.rounds) < 1:
        parser.error("--layers and --rounds must be at least 1")
    options.work.mkdir(parents=True, exist_ok=True)
    config, whole = SHAPES[options.shape](options.layers), SHAPES[options.shape]()
    if not any(layer.kv for layer in config.layer_specs):
        parser.error(f"the first {options.layers} layers have no attention: give more --layers")
    vocabulary = whole.vocab_size * config.layers // whole.layers // 64 * 64
    model = SyntheticMixture(replace(config, vocab_size=vocabulary, context=CONTEXT))
    path, twin = (
        options.work / f"{options.shape}-{options.layers}.{end}" for end in ("hotcold", "gguf")
    )
    results: dict[str, Any] = {}
    if "files" in options.only:
        files = model.save(path), write_twin(model, twin)
        results["file_mb"] = {file.name: file.stat().st_size / 1e6 for file in files}
    if "routing" in options.only and model.config.routed:
        results["routing"] = routing(model, path, twin, options.sparsity)
    if "speed" in options.only:
        results["speed"] = speed(model, path, twin, options)
    if "prepare" in options.only and not model.config.snapshot_bytes:
        results["prepare"] = prepare(SyntheticMixture(config), options.work, options.threads)
    print(json.dumps(results, indent=2))
