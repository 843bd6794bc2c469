"""Which files make up a checkpoint, in a folder and on the Hub alike."""

from collections.abc import Collection
from pathlib import Path

from hotcold.checkpoint.settings import Settings
from hotcold.errors import ModelError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_FILES = (
    TOKENIZER,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SMALL_FILES = (CONFIG, GENERATION_CONFIG, *TOKENIZER_FILES, INDEX)


def list_folder(folder: Path) -> set[str]:
    """The names of the files in a folder, without links that lead nowhere."""
    try:
        return {path.name for path in folder.iterdir() if path.is_file()}
    except OSError as error:
        raise ModelError(f"{folder} cannot be read: {error.strerror}") from error


def require_config(model: str, present: Collection[str]) -> None:
    """Refuse a set of files that does not describe a whole model."""
    if "adapter_config.json" in present:
        raise ModelError(f"{model} holds a LoRA adapter: merge it into its base model first")
    if CONFIG not in present:
        raise ModelError(_other_format(model, present) or f"{model} has no {CONFIG}")


def weight_files(model: str, present: Collection[str], folder: Path) -> list[str]:
    """The files of weights, once nothing is found missing. `folder` holds the index, if any."""
    if WEIGHTS in present:  # wins over an index, as in transformers
        shards = [WEIGHTS]
    elif INDEX in present:
        index = Settings.read(folder / INDEX).section("weight_map")
        shards = sorted({index.text(tensor) for tensor in index.values})
        if not shards:
            raise ModelError(f"{index.where} lists no shards")
    else:
        raise ModelError(_other_format(model, present) or f"{model} has no {WEIGHTS} or {INDEX}")
    if missing := [shard for shard in shards if shard not in present]:
        more = f" and {len(missing) - 1} more" if missing[1:] else ""
        raise ModelError(f"{model} is missing the shard {missing[0]!r}{more}")
    if TOKENIZER not in present:
        advice = "load its tokenizer with transformers and call save_pretrained to make one"
        raise ModelError(f"{model} has no {TOKENIZER}: {advice}")
    return shards


def _other_format(model: str, present: Collection[str]) -> str | None:
    suffixes = {Path(name).suffix.lower() for name in present}
    if ".safetensors" in suffixes:
        return None
    if ".gguf" in suffixes:
        return f"{model} has only GGUF weights, which are not supported yet: use the original model"
    if pickles := sorted(suffixes & {".bin", ".pt", ".pth"}):
        return f"{model} has only {pickles[0]} weights: convert them to safetensors"
    return None
