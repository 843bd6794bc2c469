"""Tiny sentence-transformers models with random weights, and a stand-in for the library."""

import json
import os
import string
import sys
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

LONGEST, DIMENSIONS = 24, 12
PROMPT = "q : "  # of two tokens


def save_encoder(folder):
    """A real one, with a default prompt and a dense layer. Each letter is a token."""
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules
    from transformers import BertConfig, BertModel, BertTokenizer

    letters = string.ascii_lowercase
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *":/.中文", *letters]
    words += [f"##{letter}" for letter in letters]
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=len(words),
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=64,
        max_position_embeddings=64,
        initializer_range=0.5,  # or all texts would get nearly the same vector
    )
    bert = folder.with_name("bert")
    BertModel(config).save_pretrained(bert)
    BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(bert)
    stack = [
        modules.Transformer(str(bert), max_seq_length=LONGEST),
        modules.Pooling(32),
        modules.Dense(32, DIMENSIONS),
        modules.Normalize(),
    ]
    prompts = {"prompts": {"query": PROMPT}, "default_prompt_name": "query"}
    model = SentenceTransformer(modules=stack, device="cpu", **prompts)
    model.save(str(folder), create_model_card=False)
    return folder


def save_outline(folder, dtype=np.float32, **config):
    """The files that are read before the library starts, laid out as on the Hub."""
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    contents = {
        "modules.json": [
            {"path": path, "type": f"sentence_transformers.models.{kind}"}
            for path, kind in kinds.items()
        ],
        "config.json": {"model_type": "bert", "max_position_embeddings": 512} | config,
        "sentence_bert_config.json": {"max_seq_length": 256},
        "tokenizer.json": {},
        "1_Pooling/config.json": {},
    }
    (folder / "1_Pooling").mkdir(parents=True)
    for name, content in contents.items():
        (folder / name).write_text(json.dumps(content))
    save_file({"weight": np.zeros((64, 64), dtype)}, folder / "model.safetensors")
    return folder


class StandIn:
    """For `encoder_child.Library`. A character is a token, and a text's first word says what
    happens to it. It notes each batch's first word in the model's folder."""

    def __init__(self, folder, threads):
        self._folder = Path(folder)
        if (self._folder / "broken").exists():
            raise OSError(f"cannot read\n{folder}/model.safetensors")

    def limits(self):
        return 200, 4096

    def count(self, texts):
        print("chatter", flush=True)
        print("chatter", file=sys.stderr, flush=True)
        return [len(text) for text in texts]

    def encode(self, texts):
        word = texts[0].split()[0]
        with (self._folder / "batches").open("a") as log:
            print(word, file=log)
        if word == "crash":
            os._exit(3)
        if word == "raise":
            raise IndexError("out of range")
        while word == "wait" and not (self._folder / "go").exists():
            time.sleep(0.01)
        values = [np.nan if word == "nan" else len(text) for text in texts]
        return np.repeat(np.float32(values)[:, None], 4096, axis=1)
