"""Trains a small ReLU decoder of OPT's architecture for some minutes, takes it through
`prepare --effort full`, and reports its perplexity dense and sparse.

The text is the source of Python's standard library. Every twentieth file is kept for evaluation.
"""

import argparse
import json
import sysconfig
from collections.abc import Callable
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import OPTConfig, OPTForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

from benchmarks.common.processes import report

VOCABULARY, WINDOW, BATCH = 1024, 256, 6


def library_texts() -> list[str]:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return [file.read_text("utf-8", "replace") for file in files]


def untrained() -> OPTForCausalLM:
    sizes = {"hidden_size": 192, "ffn_dim": 768, "num_hidden_layers": 4, "num_attention_heads": 6}
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    config = OPTConfig(
        vocab_size=VOCABULARY, max_position_embeddings=WINDOW, dropout=0.0, **sizes, **ids
    )
    return OPTForCausalLM(config)


def train(
    create: Callable[[], PreTrainedModel],
    texts: list[str],
    folder: Path,
    steps: int,
    batch: int = BATCH,
    window: int = WINDOW,
) -> None:
    torch.manual_seed(0)
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, VOCABULARY, show_progress=False, special_tokens=["</s>"])
    tokens = torch.tensor([i for text in tokenizer.encode_batch(texts) for i in (*text.ids, 0)])
    model = create()
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 3e-3, steps, pct_start=0.1, cycle_momentum=False
    )
    for _ in range(steps):
        starts = torch.randint(len(tokens) - window, (batch, 1))
        windows = tokens[starts + torch.arange(window)]
        model(windows, labels=windows).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer).save_pretrained(folder)
    model.save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--work", type=Path, default=Path("build/benchmark"))
    options = parser.parse_args()
    texts, folder = library_texts(), options.work / f"relu-{options.steps}"
    training = [text for index, text in enumerate(texts) if index % 20]
    if not (folder / "model.safetensors").exists():
        train(untrained, training, folder, options.steps)
    seen, unseen, packed = (folder.with_suffix(end) for end in (".seen", ".unseen", ".hotcold"))
    seen.write_text("\n".join(training), "utf-8")
    unseen.write_text("\n".join(text[:4000] for text in texts[::20]), "utf-8")
    packed.unlink(missing_ok=True)
    settings = ["--effort", "full", "--weights", "f16", "--selector", "predictor", "--text", seen]
    layers = report("prepare", folder, "-o", packed, *settings)["layers"]
    quality = report("eval", packed, "--text", unseen, "--windows", 40)
    print(json.dumps({"layers": layers, "quality": quality}, indent=2))
