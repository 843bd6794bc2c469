"""What an embedding model's files say before it is loaded: its longest text, and its memory."""

import math
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from hotcold.errors import ModelError
from hotcold.sources import files
from hotcold.sources.encoder import encoder_folder, module_paths, weight_files
from hotcold.sources.safetensors_file import SafetensorsFile
from hotcold.sources.settings import Settings
from hotcold.weights.budget import MIB

BATCH_TOKENS = 512  # with padding. Larger batches are no faster on a CPU, and make others wait
FOR_REQUESTS = 64 * MIB  # of texts and vectors, which the server holds for one model
_LONGEST_UNSTATED = 8192  # tokens, for a model that names no limit
_LEAST_CHARACTERS, _CHARACTERS_A_TOKEN = 32_768, 16

# Bytes, rounded up from the peaks of real and synthetic models.
_LIBRARIES = 540 * MIB
_GPU_LIBRARIES = 330 * MIB  # which PyTorch's build for a GPU loads, even to run on the CPU
_VOCABULARY_BYTE = 40  # for each byte of the tokenizer's file
_CHARACTER = 1000  # while a text is tokenized
# These attend block by block. Others hold a score for each pair of tokens and each head.
_BLOCKWISE = frozenset(
    "bert distilbert roberta xlm-roberta camembert modernbert nomic_bert eurobert "  # noqa: SIM905
    "llama mistral qwen2 qwen3 gemma3_text".split()
)


@dataclass(frozen=True)
class EncoderFiles:
    name: str  # the Hub id, or a folder's last part
    folder: Path  # local and complete
    created: int  # seconds since 1970
    longest: int  # tokens of a text
    ram_bytes: int  # the most that its process holds, and the server for its requests


def find_encoder(model: str) -> EncoderFiles | None:
    """Downloads it if need be. None if it is no sentence-transformers model, or if that cannot be
    told, as without a network."""
    if not (found := encoder_folder(model)):
        return None
    name, folder = found
    paths = module_paths(name, folder)
    if not weight_files(folder, paths[0]):
        raise ModelError(f"{name} has no {files.WEIGHTS}")
    weights = [folder / file for path in paths for file in weight_files(folder, path)]
    transformer = folder / paths[0]
    config = Settings.read(transformer / files.CONFIG)
    longest = _longest(transformer, config)
    ram_bytes = _library_bytes() + FOR_REQUESTS + sum(map(_weight_bytes, weights))
    ram_bytes += _tokenizer_bytes(transformer, longest) + _batch_bytes(config, longest)
    return EncoderFiles(name, folder, int(weights[0].stat().st_mtime), longest, ram_bytes)


def most_characters(longest: int) -> int:
    """Of a text that is worth tokenizing, which takes far more memory than the text does."""
    return max(_LEAST_CHARACTERS, _CHARACTERS_A_TOKEN * longest)


def _longest(folder: Path, config: Settings) -> int:
    """The length at which the library would cut a text."""
    module, tokenizer = (
        Settings.read(folder / name) if (folder / name).is_file() else Settings({}, name)
        for name in ("sentence_bert_config.json", "tokenizer_config.json")
    )
    stated = (
        module.section("processing_kwargs").section("text").values.get("max_length"),
        module.values.get("max_seq_length") or tokenizer.values.get("model_max_length"),
        config.values.get("max_position_embeddings"),
    )
    # For no limit, a tokenizer has 1e30 and a config -1.
    limits = [limit for limit in stated if type(limit) is int and 0 < limit < 1 << 30]
    return min(limits, default=_LONGEST_UNSTATED)


def _library_bytes() -> int:
    torch = find_spec("torch")
    folders = map(Path, (torch and torch.submodule_search_locations) or ())
    names = (path.name for folder in folders for path in folder.glob("lib/*torch_*"))
    return _LIBRARIES + _GPU_LIBRARIES * any("cuda" in name or "hip" in name for name in names)


def _weight_bytes(path: Path) -> int:
    """Float32 is used where it lies in the mapped file. Other floats get a float32 copy."""
    if path.suffix != ".safetensors":  # only PyTorch can tell its types, so it may have halves
        return 3 * path.stat().st_size
    file = SafetensorsFile(path)
    arrays = map(file.array, file.names)
    return file.size + sum(4 * math.prod(each.shape) for each in arrays if each.dtype.itemsize < 4)


def _tokenizer_bytes(folder: Path, longest: int) -> int:
    whole = folder / "tokenizer.json"
    if whole.is_file():
        size = whole.stat().st_size
    else:  # one is made from the vocabulary, and has about three times its size
        parts = (*folder.glob("*.model"), *folder.glob("vocab.*"), *folder.glob("merges.txt"))
        size = 3 * sum(path.stat().st_size for path in parts if path.is_file())
    return _VOCABULARY_BYTE * size + _CHARACTER * most_characters(longest)


def _batch_bytes(config: Settings, longest: int) -> int:
    """One layer's activations, and the holes that they leave in the heap."""

    def size(*keys: str, default: int) -> int:
        return next((config.count(key) for key in keys if key in config), default)

    hidden = size("hidden_size", "dim", "d_model", "n_embd", default=1024)
    inner = size("intermediate_size", "hidden_dim", "d_ff", "n_inner", default=4 * hidden)
    heads = size("num_attention_heads", "n_heads", "num_heads", "n_head", default=16)
    floats = 10 * hidden + 3 * inner  # for each token
    if config.text("model_type", "") not in _BLOCKWISE:
        floats += 6 * heads * longest
    elif "sliding_window" in config or "local_attention" in config:
        floats += 4 * longest  # the window is a mask over all pairs
    return 4 * floats * max(longest, BATCH_TOKENS)
