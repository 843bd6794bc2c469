"""What a step of a few generated tokens costs, and how much of a token more threads cannot shrink.

A stage's serial time is its wall time less the threads' mean time in tasks that they shared out.
So it includes work on one thread, the start and end of each round, and waiting for the last task.
"""

import argparse
import re
import time
from pathlib import Path
from statistics import median

import gguf

import hotcold
from hotcold.loading.loaded import LoadedModel
from hotcold.measure.baseline import LlamaCpp
from hotcold.measure.speed import _LEAD, _decode_rate, _real_text
from hotcold.model.transformer import Chunk

STEP_SIZES = (1, 2, 4, 8, 16)
PROMPT = 128  # tokens
GENERATED = 16  # tokens timed in each round
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}  # llama.cpp's defaults
DESKTOP_CORES, DESKTOP_BANDWIDTH = 8, 70e9  # bytes a second
OUTSIDE = "Python and sampling"


def step_seconds(model: LoadedModel, text: list[int], rounds: int) -> list[dict[int, float]]:
    """For each round, the time of a step of each size, whose tokens all get their logits."""
    state = model.transformer.new_state(len(text))
    model.prefill(state, text[:PROMPT])
    results = []
    for number in range(rounds):
        start, seconds = len(state.tokens), {}
        for size in sorted(STEP_SIZES, reverse=number % 2 == 1):
            state.rewind(start)
            began = time.perf_counter()
            tokens = text[start : start + size]
            model.step([Chunk(state, tokens, PROMPT, outputs=size)])
            seconds[size] = time.perf_counter() - began
        state.rewind(start + 1)
        results.append(seconds)
    return results


def token_seconds(llm: hotcold.Model, prompt: list[int], seed: int) -> dict[str, float]:
    """One reply's means for a token: its time, its bytes, and each stage's serial time."""
    cpu = llm.loaded.backend
    stream = llm.stream(prompt, 2 * GENERATED, seed=seed, ignore_eos=True, **SAMPLING)
    pieces = stream._pieces  # one for each token, even if it has no text
    next(pieces)  # past the prompt
    bytes_before = cpu.bytes_read
    cpu.native.start_timing()
    began = time.perf_counter()
    for _ in range(GENERATED):
        next(pieces)
    wall = time.perf_counter() - began
    stages = cpu.native.stop_timing()
    stream.close()

    totals = {name: seconds - busy / cpu.threads for name, seconds, busy in stages}
    totals[OUTSIDE] = wall - sum(seconds for _, seconds, _ in stages)
    totals |= {"serial": sum(totals.values()), "wall": wall, "bytes": cpu.bytes_read - bytes_before}
    return {name: total / GENERATED for name, total in totals.items()}


def rival_bytes(path: Path) -> float:
    """Of the weights that a token reads."""
    file = gguf.GGUFReader(path)
    sizes = {tensor.name: float(tensor.n_bytes) for tensor in file.tensors}
    sizes.setdefault("output.weight", sizes["token_embd.weight"])  # a tied head
    # Of a table it reads one row, and nothing of the layers that draft tokens.
    sizes = {name: sizes[name] for name in sizes if not re.search(r"_embd\.|nextn", name)}
    keys = {name.partition(".")[2]: field for name, field in file.fields.items()}
    for name in sizes:
        if "_exps" in name:
            sizes[name] *= keys["expert_used_count"].contents() / keys["expert_count"].contents()
    return sum(sizes.values())


def print_steps(rounds: list[dict[int, float]]) -> None:
    print("| Tokens in a step | ms | In single steps |\n|---|---|---|")
    for size in STEP_SIZES:
        milliseconds = 1e3 * median(seconds[size] for seconds in rounds)
        ratio = median(seconds[size] / seconds[1] for seconds in rounds)
        print(f"| {size} | {milliseconds:.1f} | {ratio:.2f} |")


def print_serial(rounds: list[dict[str, float]]) -> None:
    print("| Serial time | Microseconds | Of a token |\n|---|---|---|")
    for name in (name for name in rounds[0] if name not in ("wall", "bytes")):
        seconds = median(figures[name] for figures in rounds)
        share = median(figures[name] / figures["wall"] for figures in rounds)
        print(f"| {'all' if name == 'serial' else name} | {1e6 * seconds:.0f} | {share:.1%} |")


def print_predictions(engines: dict[str, list[float]], threads: int) -> None:
    """From a token's time, bytes and serial time. The rest of its time shrinks with the cores,
    until the memory's bandwidth stops it."""
    desktop = f"{DESKTOP_CORES} cores at {DESKTOP_BANDWIDTH / 1e9:.0f} GB/s"
    print(f"\n| | ms a token | MB | Tokens/s on {desktop}: predicted |\n|---|---|---|---|")
    for name, (wall, read, serial) in engines.items():
        shared = max((wall - serial) * threads / DESKTOP_CORES, read / DESKTOP_BANDWIDTH)
        print(f"| {name} | {1e3 * wall:.1f} | {read / 1e6:.0f} | {1 / (serial + shared):.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a packed file")
    parser.add_argument("--threads", type=int, default=2, help="at least 2")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--sparsity", type=float, help="by default the file's own level")
    parser.add_argument("--against", type=Path, help="a GGUF file, for llama.cpp's prediction")
    options = parser.parse_args()
    if options.threads < 2 or options.rounds < 1:
        parser.error("it takes at least 2 threads and 1 round")
    sparsity = "auto" if options.sparsity is None else options.sparsity
    llm = hotcold.load(
        options.model, options.threads, sparsity=sparsity, device="cpu", speculate="off"
    )
    text = _real_text(llm.loaded.tokenizer, PROMPT + options.rounds + max(STEP_SIZES))
    print(f"{options.model.name} at sparsity {llm.sparsity:g}, after {PROMPT} tokens.\n")
    print_steps(step_seconds(llm.loaded, text, options.rounds))
    print()
    rival, replies, theirs = None, [], []
    if options.against:
        vocab_size = llm.loaded.config.vocab_size
        rival = LlamaCpp(options.against, vocab_size, options.threads, PROMPT + _LEAD + GENERATED)
        rival.fill(text[:PROMPT])
    for seed in range(options.rounds):
        replies.append(token_seconds(llm, text[:PROMPT], seed))
        if rival:
            theirs.append(1 / _decode_rate(rival, text[: _LEAD + GENERATED]))
    print_serial(replies)
    engines = {
        "hotcold": [median(r[name] for r in replies) for name in ("wall", "bytes", "serial")]
    }
    if rival:  # its serial time is unknown, and counts as none
        engines["llama.cpp"] = [median(theirs), rival_bytes(options.against), 0]
    print_predictions(engines, options.threads)
