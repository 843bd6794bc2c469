"""Compares GGUF files that llama.cpp made with their original: ids, greedy text and KL.

python -m benchmarks gguf-fidelity wiki.test.raw
"""

import argparse
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import tokenizers
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hotcold
from benchmarks.common.baseline_gguf import converter, make_q4_0
from benchmarks.common.checkpoints import on_disk
from hotcold.backends.reference import ReferenceBackend
from hotcold.model.transformer import Chunk, Transformer
from hotcold.offline.quality.score import Score, Truth
from hotcold.offline.text.corpus import cut
from hotcold.sources.opening import open_model
from hotcold.sources.source import locate
from hotcold.text.files import read_text
from hotcold.text.tokenizer import Tokenizer

UNICODE = [
    "It's 2024; we'LL pay $1,234,567.89 (or <= 5%).",
    "naïve café, cafe\u0301, Straße, ＦＵＬＬ width ﬁ ½ ²",
    "日本語のテキストと中文，한국어 ไทย",
    "Привет, мир! مرحبا ١٢٣٤ שלום हिन्दी Ελληνικά",
    "emoji 👩‍👩‍👧 🇯🇵 and 𝔘𝔫𝔦",
    "  def f(x):\n\tif x:\r\n        return 1  \n\n\n",
    "a\u00a0b\u200bc\u2028d <|im_start|>user<|im_end|><repo_name>",
]
QUESTIONS = [
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "Explique en français pourquoi le ciel est bleu.",
]
NEW_TOKENS, WINDOW = 48, 512


def convert(model: str, work: Path, kind: str) -> Path:
    result, unfinished = work / f"{Path(model).name}-{kind}.gguf", work / "partial.gguf"
    if not result.exists():
        options = ["--outtype", kind.lower(), "--outfile", unfinished]
        command = [sys.executable, converter(work), on_disk(model), *options]
        subprocess.run(command, check=True, stdout=sys.stderr)
        unfinished.replace(result)
    return result


def compare_ids(ours: Tokenizer, folder: Path, text: str) -> None:
    # The file itself, because AutoTokenizer drops the step in which SmolLM2's cuts out digits.
    theirs = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = [*UNICODE, *text.splitlines()]
    same = sum(ours.encode(line) == theirs.encode(line).ids for line in texts)
    print(f"Same token ids: {same} of {len(texts)} texts, {len(UNICODE)} of them varied Unicode")


def compare_greedy(llm: hotcold.Model, original, tokenizer) -> None:
    same = tokens = 0
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        ids = original.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)
        answer = ids[0, prompt["input_ids"].shape[1] :]
        expected = tokenizer.decode(answer, skip_special_tokens=True)
        same += llm.chat(messages, NEW_TOKENS).text == expected
        tokens += len(answer)
    print(f"Same greedy text at F16: {same} of {len(QUESTIONS)} answers, {tokens} tokens in all")


def unpacked(path: Path) -> Callable[[list[int]], np.ndarray]:
    """The file's own weights, run in float32."""
    model = open_model(locate(path))
    layers = map(model.weights, range(model.config.layers))
    net = Transformer(ReferenceBackend(), model.config, model.outer(), layers)
    return lambda window: net.step([Chunk(net.new_state(WINDOW), window, outputs=WINDOW // 2)])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="scored in its first windows of 512 tokens")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=3)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--work", type=Path, default=Path("build/benchmark"))
    options = parser.parse_args()
    model, work, text = options.model, options.work, read_text(options.text)
    work.mkdir(parents=True, exist_ok=True)
    sources = {kind: convert(model, work, kind) for kind in ("F16", "Q8_0")}
    sources |= {"Q4_0": make_q4_0(model, work), "original": model}

    folder = on_disk(model)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    original = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ours = Tokenizer(open_model(locate(sources["F16"])).tokenizer_files)
    compare_ids(ours, folder, text)
    windows = cut(ours.encode_plain(text), WINDOW, ours.start_tokens)[: options.windows]
    halves = (original(torch.tensor([w])).logits[0, WINDOW // 2 :].numpy() for w in windows)
    truths = list(map(Truth, windows, halves))

    def report(title: str, logits: Callable[[list[int]], np.ndarray]) -> None:
        score = Score()
        for window, truth in zip(windows, truths, strict=True):
            score.add(truth, logits(window)[-(WINDOW // 2) :])
        print(f"{title}: KL {score.quality().kl:.4f}", flush=True)

    for kind, source in sources.items():
        if kind.startswith("Q"):
            report(f"{kind} as it is", unpacked(source))
        weights = "f16" if kind == "F16" else "q4"
        packed = work / f"{Path(model).name}-{kind}-{weights}.hotcold"
        hotcold.prepare(source, packed, weights, threads=options.threads)
        with hotcold.load(packed, options.threads, sparsity=0) as llm:
            if kind == "F16":
                compare_greedy(llm, original, tokenizer)
            report(f"{kind} prepared at {weights}", partial(llm.logits, prompt_length=WINDOW // 2))
