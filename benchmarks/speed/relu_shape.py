"""A synthetic model of ReluLLaMA-7B's shape: the import of its PowerInfer file, and its decode
rate beside llama.cpp on a dense Q4_0 file of the same shape. Needs 12 GB of disk."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

import hotcold
from benchmarks.common import turns
from benchmarks.common.processes import watch
from benchmarks.common.synthetic_gguf import begin_gguf
from benchmarks.common.synthetic_relu import SyntheticModel
from benchmarks.speed.attention_thresholds import Thresholded, WatchedBackend
from hotcold.formats.packed import PackedFile
from hotcold.loading.loaded import LoadedModel
from hotcold.loading.options import LoadOptions
from hotcold.measure.baseline import LlamaCpp
from hotcold.measure.speed import _Ours, _prefill_rate
from hotcold.offline.text.corpus import built_in
from hotcold.sources.synthetic import relu_llama
from hotcold.text.tokenizer import Tokenizer

Q4_0, Q6_K = gguf.GGMLQuantizationType.Q4_0, gguf.GGMLQuantizationType.Q6_K
PREFILLED, DECODED = 64, 48  # tokens in a round
ATTENTION_SHARE = 0.3  # of the rows of qkv and out, to skip
THRESHOLDED = f"predictors with attention thresholds at {ATTENTION_SHARE:.0%}"


def tensors(model: SyntheticModel, sparse: bool) -> Iterator[tuple[str, np.ndarray, object]]:
    config, outer = model.config, model.outer()
    ones = np.ones(config.width, np.float32)
    # As in real Q4_0 files, the head is Q6_K: blocks of 210 bytes that end in their scale.
    head = np.random.default_rng(0).integers(
        0, 256, (config.vocab_size, config.width // 256, 210), np.uint8
    )
    head.view(np.float16)[:, :, -1] = 2e-5
    yield "token_embd", outer.embedding.data, Q4_0
    yield "output_norm", ones, None
    yield "output", head.reshape(config.vocab_size, -1), Q6_K
    for index in range(config.layers):
        blocks, _ = model.blocks(index)
        parts = dict(zip(("attn_q", "attn_k", "attn_v"), np.split(blocks["qkv"], 3), strict=True))
        parts |= {"attn_output": blocks["out"], "ffn_gate": blocks["gate"], "ffn_up": blocks["up"]}
        if sparse:
            parts |= {"ffn_down_t": blocks["down"], "fc1": blocks["fc1"], "fc2": blocks["fc2"]}
        else:  # other values, which a dense engine's time does not depend on
            parts["ffn_down"] = blocks["down"].reshape(config.width, -1)
        for name, matrix in parts.items():
            yield f"blk.{index}.{name}", matrix.reshape(len(matrix), -1), Q4_0
        for name in ("attn_norm", "ffn_norm"):
            yield f"blk.{index}.{name}", ones, None


def write_gguf(model: SyntheticModel, path: Path, sparse: bool) -> Path:
    if path.exists():
        return path
    config, partial = model.config, path.with_suffix(".partial")
    writer = begin_gguf(partial, "llama", config)
    for name, data, kind in tensors(model, sparse):
        writer.add_tensor_info(f"{name}.weight", data.shape, data.dtype, data.nbytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for _, data, _ in tensors(model, sparse):
        writer.write_tensor_data(data)
    writer.close()
    if sparse:
        with partial.open("r+b") as file:
            file.write(b"PWRI")
    return partial.replace(path)


def predicted_share(path: Path) -> float:
    """Of neurons, on text like the benchmark's."""
    with hotcold.load(path, sparse_prefill=True) as llm:
        llm.logits(llm.tokenize("The committee met on Tuesday, to discuss a new harbour wall."), 0)
        tallies, width = llm.loaded.transformer.tallies(), llm.loaded.config.ffn_units
    return 1 - sum(t.ruled_out for t in tallies) / sum(t.tokens for t in tallies) / width


def speed(path: Path, dense: Path, threads: int, count: int) -> dict[str, Any]:
    packed, backend = PackedFile(path), WatchedBackend(threads)
    tokenizer = Tokenizer(packed.tokenizer_files())
    text, prompt = (turns.timed_text(tokenizer, n) for n in (DECODED, PREFILLED))
    # Other text, in windows as long as the timed one: attention's output shrinks as they grow.
    windows = [document[: len(text)] for document in built_in("fit", tokenizer)[:8]]
    auto = LoadOptions(context=PREFILLED, device="cpu")
    exact = LoadOptions(context=PREFILLED, device="cpu", sparsity=0)
    fitted = LoadedModel(Thresholded(path, windows, ATTENTION_SHARE, threads), auto, backend)
    backend.watch(fitted.transformer.layers)
    rival = LlamaCpp(dense, packed.config.vocab_size, threads, PREFILLED)
    runners = {
        "exact gates": _Ours(LoadedModel(packed, exact, backend)),
        "predictors": _Ours(LoadedModel(packed, auto, backend)),
        THRESHOLDED: _Ours(fitted),
        "llama.cpp": rival,
    }
    timer, decodes, prefills = turns.Turns(backend, runners, text), [], []
    for number in range(count):
        names = ("exact gates", "llama.cpp")[:: -1 if number % 2 else 1]
        prefills.append({n: {"rate": _prefill_rate(runners[n], prompt[:PREFILLED])} for n in names})
        decodes.append(timer.round(number))

    def rows(rounds: list[turns.Round]) -> dict[str, Any]:
        return {
            name: turns.summary(rounds, name) | {"ratio": turns.ratio(rounds, name, "llama.cpp")}
            for name in rounds[0]
        }

    decode = rows(decodes)
    decode[THRESHOLDED]["attention_rows_skipped"] = backend.rows_skipped()
    return {
        "threads": threads,
        "kernels": backend.kernels,
        "llama_cpp": f"{rival.version}; {rival.build}",
        "bandwidth": turns.bandwidth(decodes),
        "prefill": rows(prefills),
        "decode": decode,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--work", type=Path, default=Path("build/benchmark"))
    options = parser.parse_args()
    if min(options.layers, options.rounds) < 1:
        parser.error("--layers and --rounds must be at least 1")
    options.work.mkdir(parents=True, exist_ok=True)
    model = SyntheticModel(relu_llama(4096, 11008, options.layers), predictor_width=1024)
    stem = options.work / f"synthetic-{options.layers}"
    source = write_gguf(model, stem.with_suffix(".powerinfer.gguf"), sparse=True)
    dense = write_gguf(model, stem.with_suffix(".gguf"), sparse=False)
    packed = stem.with_suffix(".hotcold")
    packed.unlink(missing_ok=True)
    run = watch(["prepare", str(source), "-o", str(packed), "-t", str(options.threads)])
    results = {
        "import": {
            "source_mb": source.stat().st_size / 1e6,
            "seconds": run.seconds,
            "mb_beyond_page_cache": run.anonymous / 1e6,
        },
        "predicted": predicted_share(packed),
        "speed": speed(packed, dense, options.threads, options.rounds),
    }
    print(json.dumps(results, indent=2))
