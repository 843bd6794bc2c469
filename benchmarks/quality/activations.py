"""Gives real models, and small ones that it trains, every activation in their configs, and reports
the one that `prepare` would use. It fails if the right one is changed or refused, or if a wrong
one is changed to another."""

import argparse
import time
from functools import partial
from pathlib import Path

import numpy as np
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.common.checkpoints import cached
from benchmarks.quality import train_relu
from hotcold import Error
from hotcold.offline.activation import fitting_activation, measure_losses
from hotcold.offline.text import corpus
from hotcold.offline.text.user_text import UserText, read_user_text
from hotcold.sources.opening import open_model
from hotcold.text.tokenizer import Tokenizer

PUBLISHED = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
)


def gated(activation: str) -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=train_relu.VOCABULARY,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=3,
        num_attention_heads=4,
        max_position_embeddings=train_relu.WINDOW,
        hidden_act=activation,
    )
    return LlamaForCausalLM(config)


def trained(work: Path, steps: int) -> list[str]:
    """They learn Python only, so most of the calibration text is foreign to them."""
    creators = {
        "opt-relu": train_relu.untrained,
        "llama-relu": partial(gated, "relu"),
        "llama-silu": partial(gated, "silu"),
    }
    folders = {work / f"{name}-{steps}": create for name, create in creators.items()}
    for folder, create in folders.items():
        if not (folder / "model.safetensors").exists():
            train_relu.train(create, train_relu.library_texts(), folder, steps)
    return list(map(str, folders))


def check(name: str, text: UserText | None) -> bool:
    """Prints a row for each activation that the config might name. Returns whether none fails."""
    source = cached(name)
    model = open_model(source)
    right, tokenizer = model.config.activation, Tokenizer(model.tokenizer_files)
    windows, _ = corpus.calibration(text, tokenizer, model.config.context, "quick", predictors=True)
    has_up = model.config.first_neurons.gated
    kinds = ["silu", "gelu_tanh", "relu", "relu2", *(["drelu"] if has_up else [])]
    losses = measure_losses(model, kinds, [window[:32] for window in windows[:8]])
    print(f"{name}, trained with {right}, on {'its own' if text else 'the built-in'} text")
    sound = True
    for named in kinds:
        start = time.process_time()
        try:
            used = fitting_activation(open_model(source, named), windows)
        except Error:
            used = "refused"
        sound &= used == right or (named != right and used in (named, "refused"))
        seconds = time.process_time() - start
        print(f"  {named:10} loss {losses[named].mean():5.2f}  {used:10} {seconds:5.1f} CPU s")
    return sound


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="by default, three published and three trained")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--work", type=Path, default=Path("build/benchmark"))
    options = parser.parse_args()
    cases: list[tuple[str, UserText | None]] = [(name, None) for name in options.models]
    if not cases:
        small = trained(options.work, options.steps)
        own = options.work / "python.txt"
        own.write_text("\n".join(train_relu.library_texts()), "utf-8")
        cases += [(name, text) for text in (read_user_text([own]), None) for name in small]
        cases += [(name, None) for name in PUBLISHED]
    with np.errstate(all="ignore"):
        wrong = [name for name, text in cases if not check(name, text)]
    if wrong:
        raise SystemExit(f"An activation was wrongly changed for {', '.join(wrong)}")
