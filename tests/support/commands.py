"""The `hotcold` command as a user runs it, and tiny models whose answers can be read."""

import json
import re
import string
import subprocess
import sys
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file, save_file
from tiny import CHATML, byte_pair_tokenizer, save_llama
from tokenizers import Tokenizer

from hotcold.cli.main import main

HOTCOLD = [sys.executable, "-m", "hotcold"]
PATIENCE = 120  # seconds before a test gives up on a process
BYTES_ONLY = 259  # a vocabulary with no merges, so that a text has only one spelling
# A short context shortens the calibration text, so such a model is quick to prepare.
SMALL = {"num_hidden_layers": 1, "max_position_embeddings": 48}


class Result(NamedTuple):
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def error(self):
        """The one line of a failure."""
        assert self.status != 0 and self.out == ""
        *before, line = self.err.splitlines()
        assert line.startswith("hotcold: ") and all(b.startswith("Preparing") for b in before)
        return line


def call(capsys, *arguments):
    """Runs the command in this process."""
    capsys.readouterr()
    return Result(main([str(argument) for argument in arguments]), *capsys.readouterr())


def spawn(*arguments, **options):
    """Runs the command in a process of its own."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "input": ""}
    done = subprocess.run(
        [*HOTCOLD, *map(str, arguments)], encoding="utf-8", timeout=PATIENCE, **pipes | options
    )
    return Result(done.returncode, done.stdout or "", done.stderr)


def token_counts(text):
    """The prefilled and the cached tokens in the closing line."""
    found = re.search(r"\[prefill (\d+) tokens at [\d.]+/s(?: \((\d+) cached\))?", text)
    assert found, text
    return int(found[1]), int(found[2] or 0)


def user(content):
    return {"role": "user", "content": content}


def save_small(folder, **config):
    return save_llama(folder, **SMALL | config)


def save_speller(folder, **config):
    """A random model that says only small letters, so its text maps back to the same tokens."""
    save_small(folder, vocab_size=BYTES_ONLY, **config)
    vocabulary = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    weights = load_file(folder / "model.safetensors")
    letters = [vocabulary[letter] for letter in string.ascii_lowercase]
    weights["lm_head.weight"][np.setdiff1d(range(BYTES_ONLY), letters)] *= 1e-3
    save_file(weights, folder / "model.safetensors")
    return folder


def save_scripted(folder, *scripts, words=()):
    """A model that follows each token of a script with the next one, whatever came before.

    Each of `words` is one more token."""
    save_small(folder, vocab_size=BYTES_ONLY + len(words))
    tokenizer = byte_pair_tokenizer(BYTES_ONLY)
    tokenizer.add_tokens(list(words))
    tokenizer.save(str(folder / "tokenizer.json"))
    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        if "o_proj" in name or "down_proj" in name or "lm_head" in name:
            weight *= 1e-3
    weights["model.norm.weight"][:] = 1
    for script in scripts:
        ids = tokenizer.encode(script).ids
        for token, successor in zip(ids, ids[1:], strict=False):
            weights["lm_head.weight"][successor] += weights["model.embed_tokens.weight"][token]
    save_file(weights, folder / "model.safetensors")
    return folder


def save_thinker(folder):
    """A model that thinks "Um", unless that is turned off, and answers "A!"."""
    save_scripted(folder, "\n<think>Um</think>A!<|im_end|>", words=["<think>", "</think>"])
    switch = "{% if enable_thinking is false %}<think></think>{% endif %}"
    (folder / "chat_template.jinja").write_text(CHATML + switch)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
