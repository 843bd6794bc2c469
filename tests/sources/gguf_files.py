"""Small GGUF files, written by the gguf package."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
from sentencepiece import sentencepiece_model_pb2
from vocabularies import sentencepiece_model

from hotcold.backends.reference import ReferenceBackend
from hotcold.model.transformer import Chunk, Transformer
from hotcold.sources.opening import open_model
from hotcold.sources.source import locate

WIDTH, NEURONS, HEADS, HEAD, VOCABULARY, CONTEXT, THRESHOLD = 64, 160, 4, 16, 640, 64, 0.25
RANKS = (32, 64)  # of each layer's predictor
KINDS = gguf.GGMLQuantizationType


def open_gguf(path, activation=None):
    return open_model(locate(path), activation)


def convert(llama_cpp, folders):
    """See convert.py, which has a process of its own since it brings another gguf package."""
    command = [sys.executable, Path(__file__).with_name("convert.py"), llama_cpp, *folders]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-3000:]


def assert_same_model(path, plain):
    """Both files give the same config, and the same logits to the bit."""
    sources, tokens, logits = [open_gguf(path), open_gguf(plain)], list(range(40, 100)), []
    configs = [replace(s.config, norm_eps=np.float32(s.config.norm_eps)) for s in sources]
    assert configs[0] == configs[1]  # a file holds float32
    for source in sources:
        layers = [source.weights(index) for index in range(source.config.layers)]
        model = Transformer(ReferenceBackend(), source.config, source.outer(), layers)
        logits.append(model.step([Chunk(model.new_state(len(tokens)), tokens, 0, len(tokens))]))
    assert np.array_equal(*logits)


def write(path, metadata, tensors, kind="F32", magic=b"GGUF", **splitting):
    """`kind` is the type of the matrices, or a function of a name. Returns what the file holds."""
    metadata = {key: value for key, value in metadata.items() if value is not None}
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), **splitting)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    held = {}
    for name, values in tensors.items():
        if values is not None:
            chosen = KINDS["F32" if values.ndim == 1 else kind(name) if callable(kind) else kind]
            data = gguf.quantize(np.ascontiguousarray(values, np.float32), chosen)
            writer.add_tensor(name, data, raw_dtype=chosen)
            held[name] = gguf.dequantize(data, chosen)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    if magic != b"GGUF":
        path.write_bytes(magic + path.read_bytes()[4:])
    return held


def sentencepiece_metadata():
    pieces = sentencepiece_model_pb2.ModelProto.FromString(sentencepiece_model()).pieces
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [piece.piece for piece in pieces],
        "tokenizer.ggml.scores": [piece.score for piece in pieces],
        "tokenizer.ggml.token_type": [piece.type for piece in pieces],
    }


def metadata_of(architecture, **own):
    """`own` holds keys under the architecture's name."""
    layer_norm = architecture in ("falcon", "opt")
    sizes = {
        "context_length": CONTEXT,
        "embedding_length": WIDTH,
        "feed_forward_length": NEURONS,
        "block_count": len(RANKS),
        "attention.head_count": HEADS,
        "attention.head_count_kv": HEADS if architecture == "opt" else 2,
        f"attention.layer_norm{'' if layer_norm else '_rms'}_epsilon": 1e-5,
    }
    keys = {f"{architecture}.{key}": value for key, value in (sizes | own).items()}
    return {"general.architecture": architecture} | keys | sentencepiece_metadata()


def powerinfer_tensors(architecture):
    """Random ones, under upstream's names. Only Falcon's first layer has its second norm."""
    rng, tensors = np.random.default_rng(0), {}
    falcon, opt = architecture == "falcon", architecture == "opt"

    def matrix(name, rows, columns, outputs=0):
        tensors[f"{name}.weight"] = rng.normal(0, columns**-0.5, (rows, columns))
        if opt and outputs:
            tensors[f"{name}.bias"] = rng.normal(0, 0.2, outputs)

    def norm(name):
        tensors[f"{name}.weight"] = rng.uniform(0.5, 1.5, WIDTH)
        if falcon or opt:
            tensors[f"{name}.bias"] = rng.normal(0, 0.2, WIDTH)

    matrix("token_embd", VOCABULARY, WIDTH)
    matrix(*(("position_embd", CONTEXT + 2) if opt else ("output", VOCABULARY)), WIDTH)
    norm("output_norm")
    keys = WIDTH if opt else 2 * HEAD
    rows = {"qkv": WIDTH + 2 * keys} if falcon else {"q": WIDTH, "k": keys, "v": keys}
    for index, rank in enumerate(RANKS):
        layer = f"blk.{index}"
        norm(f"{layer}.attn_norm")
        if not (falcon and index):
            norm(f"{layer}.attn_norm_2" if falcon else f"{layer}.ffn_norm")
        for name, count in (rows | {"output": WIDTH}).items():
            matrix(f"{layer}.attn_{name}", count, WIDTH, count)
        for name in ["up"] if falcon or opt else ["gate", "up"]:
            matrix(f"{layer}.ffn_{name}", NEURONS, WIDTH, NEURONS)
        matrix(f"{layer}.ffn_down_t", NEURONS, WIDTH, WIDTH)
        matrix(f"{layer}.fc1", rank, WIDTH)
        matrix(f"{layer}.fc2", NEURONS, rank)
    return tensors


def write_powerinfer(path, architecture="llama", kind="Q4_0", metadata=None, tensors=None):
    keys = metadata_of(architecture) | {"powerinfer.sparse_threshold": THRESHOLD} | (metadata or {})
    return write(path, keys, powerinfer_tensors(architecture) | (tensors or {}), kind, b"PWRI")


def write_ordinary(path, kind="F16", metadata=None, tensors=None, **splitting):
    """A Llama without predictors."""
    plain = {
        name.replace("down_t", "down"): values.T if "down_t" in name else values
        for name, values in powerinfer_tensors("llama").items()
        if ".fc" not in name
    }
    keys = metadata_of("llama") | (metadata or {})
    return write(path, keys, plain | (tensors or {}), kind, **splitting)
