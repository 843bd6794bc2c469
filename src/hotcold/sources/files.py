"""Which files make up a checkpoint, in a folder and on the Hub alike."""

from collections.abc import Collection
from pathlib import Path

from hotcold.errors import ModelError
from hotcold.sources.hub import File, Folder, Repository
from hotcold.sources.settings import Settings
from hotcold.text import settings as text

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
PICKLE = "pytorch_model.bin"
PICKLE_INDEX = "pytorch_model.bin.index.json"
# What text.Tokenizer takes as it is, and what a tokenizer.json can be made from.
TOKENIZER_FILES = (text.VOCABULARY, text.CONFIG, text.TOKEN_MAP, *text.TEMPLATES)
PIECES, WORDS, MERGES, ADDED = "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json"
TEKKEN = "tekken.json"

UNQUANTIZED = "use the original model, which its card names as the base; hotcold quantizes it"


def list_folder(folder: Folder) -> set[str]:
    """The names of the files in a folder, without links that lead nowhere. Of the files in its
    subfolders, it has the one that a checkpoint may need, or on the Hub all."""
    if isinstance(folder, Repository):
        return folder.present
    try:
        names = [*(path.name for path in folder.iterdir()), text.TOOL_TEMPLATE]
        return {name for name in names if (folder / name).is_file()}
    except OSError as error:
        raise ModelError(f"{folder} cannot be read: {error.strerror}") from error


def small_files(present: Collection[str]) -> list[str]:
    """All but the weights, of those that reading the checkpoint would open."""
    wanted = [CONFIG, GENERATION_CONFIG, *tokenizer_files(present)]
    if (listing := _listing(present)) in (INDEX, PICKLE_INDEX):
        wanted.append(listing)
    return [name for name in wanted if name in present]


def tokenizer_files(present: Collection[str]) -> list[str]:
    """Those that reading the tokenizer would open."""
    wanted = list(TOKENIZER_FILES)
    # Without its config, tokenizer.json does not say which tokens begin and end a text.
    if TEKKEN in present and not {text.VOCABULARY, text.CONFIG} <= set(present):
        wanted.remove(text.VOCABULARY)
        wanted += [TEKKEN, ADDED]
    elif text.VOCABULARY not in present:
        wanted += [PIECES, WORDS, MERGES, ADDED]
    if text.TEMPLATE in present:
        wanted.remove(text.PROCESSOR_TEMPLATE)
    return [name for name in wanted if name in present]


def require_config(model: str, present: Collection[str]) -> None:
    """Refuse a set of files that does not describe a whole model."""
    if "adapter_config.json" in present:
        raise ModelError(
            f"{model} holds a LoRA adapter: merge it into its base model (PEFT's "
            "merge_and_unload, then save_pretrained) and use the merged folder"
        )
    for name, method in (("quantize_config.json", "GPTQ"), ("quant_config.json", "AWQ")):
        if name in present:
            raise ModelError(f"{model} is already quantized with {method}: {UNQUANTIZED}")
    if CONFIG not in present:
        raise ModelError(_other_format(model, present) or f"{model} has no {CONFIG}")


def weight_files(model: str, present: Collection[str], folder: Folder) -> list[str]:
    """The files of weights, once nothing is found missing. `folder` holds the index, if any."""
    chosen = _listing(present)
    if chosen is None:
        raise ModelError(_other_format(model, present) or f"{model} has no {WEIGHTS} or {INDEX}")
    shards = _shards(folder / chosen) if chosen in (INDEX, PICKLE_INDEX) else [chosen]
    if missing := [shard for shard in shards if shard not in present]:
        more = f" and {len(missing) - 1} more" if missing[1:] else ""
        raise ModelError(f"{model} is missing the shard {missing[0]!r}{more}")
    whole = (text.VOCABULARY, TEKKEN, PIECES)
    if set(whole).isdisjoint(present) and not {WORDS, MERGES} <= set(present):
        raise ModelError(f"{model} has no {', '.join(whole)}, or {WORDS} with {MERGES}")
    return shards


def _listing(present: Collection[str]) -> str | None:
    """The one file of weights, or the index of several, with the precedence of transformers."""
    return next((name for name in (WEIGHTS, INDEX, PICKLE, PICKLE_INDEX) if name in present), None)


def _shards(path: File) -> list[str]:
    index = Settings.read(path).section("weight_map")
    if not index.values:
        raise ModelError(f"{index.where} lists no shards")
    return sorted({index.text(tensor) for tensor in index.values})


def _other_format(model: str, present: Collection[str]) -> str | None:
    suffixes = {Path(name).suffix.lower() for name in present}
    weights = [name for name in present if name.endswith(".safetensors")]
    if "params.json" in present and weights and all(w.startswith("consolidated") for w in weights):
        return f"{model} has only Mistral's own weights: use a copy saved by transformers, or GGUF"
    if weights:
        return None
    if any(name.startswith("pytorch_model-") for name in present):
        return None if PICKLE_INDEX in present else f"{model} has .bin shards but no {PICKLE_INDEX}"
    if others := sorted(suffixes & {".pt", ".pth", ".h5", ".msgpack", ".onnx", ".nemo"}):
        return f"{model} has only {others[0]} weights: use a copy saved by transformers in PyTorch"
    return None
