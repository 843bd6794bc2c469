"""Which files make up a GGUF model, judged by their names, in a folder and on the Hub alike."""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from hotcold.errors import ModelError
from hotcold.sources import files
from hotcold.sources.hub import Folder

COUNTS = "activation"  # the folder beside a PowerInfer file
_PART = re.compile(r"(.+)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
# Image encoders, importance matrices and heads that draft tokens for a model are GGUF files too,
# and macOS leaves "._" ones. "MTP" later in a name marks a whole model that includes such a head.
_NO_MODEL = re.compile(r"mmproj|imatrix\.gguf$|(^|/)(\.|(eagle3|mtp|dflash)[-/])", re.IGNORECASE)
# An ordinary file is quantized again, so it should be precise: Q8_0 is, at half of F16's size.
_PREFERRED = ("Q8_0", "F16", "BF16", "FP16", "F32", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0")
_PREFERRED_POWERINFER = ("Q4_0", "Q4")  # these run as they are


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def holds_only_gguf(present: Collection[str]) -> bool:
    """Whether there is a GGUF model, and no original checkpoint to prefer to it."""
    original = "config.json" in present and any(
        re.fullmatch(r"(model[^/]*\.safetensors|pytorch_model[^/]*\.bin)", name) for name in present
    )
    return not original and bool(models(present))


def models(present: Collection[str]) -> dict[str, str]:
    """One file of each model, by its name without a part's number. A whole file wins."""
    found = {}
    for name in sorted(present, reverse=True):
        if is_gguf(name) and not _NO_MODEL.search(name):
            part = _PART.fullmatch(name)
            whole = part[1] + part[4] if part else name
            found[whole] = whole if whole in present else name
    return dict(sorted(found.items()))


def choose(repo: str, present: Collection[str], wanted: str) -> str:
    """A file of the model that `wanted` names, by quantization or in full; else of the best."""
    found = models(present)
    if not found:
        raise ModelError(f"{repo} has no GGUF file: leave out ':{wanted}'")
    if wanted in present and is_gguf(wanted):
        return wanted
    if not wanted and len(found) == 1:
        return found.popitem()[1]
    usual = _PREFERRED_POWERINFER if all("powerinfer" in n.lower() for n in found) else _PREFERRED
    fitting: list[str] = []
    for tag in [wanted] if wanted else usual:
        pattern = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)", re.IGNORECASE)
        if fitting := list(filter(pattern.search, found)):
            break
    if len(fitting) != 1:
        problem = f"no GGUF file for {wanted!r}" if wanted and not fitting else "several GGUF files"
        raise ModelError(f"{repo} has {problem}: use {repo}:NAME with {listed(fitting or found)}")
    return found[fitting[0]]


def listed(names: Collection[str], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return f"one of {', '.join(list(names)[:most])}{more}"


def parts(model: str, present: Collection[str], name: str) -> tuple[str, ...]:
    """All the files of a model, in order, given any of them."""
    part = _PART.fullmatch(name)
    if not part or not 0 < int(part[2]) <= int(part[3]):
        return (name,)
    names = [f"{part[1]}-{n:05}-of-{part[3]}{part[4]}" for n in range(1, int(part[3]) + 1)]
    for other in names:
        if other not in present:
            raise ModelError(f"{model} is missing the part {other!r}")
    return tuple(names)


def with_counts(folder: Folder) -> set[str]:
    """The files in a folder, and those in its folder of firing counts."""
    present = files.list_folder(folder)
    if isinstance(folder, Path) and (counts := folder / COUNTS).is_dir():
        present.update(f"{COUNTS}/{name}" for name in files.list_folder(counts))
    return present


def count_files(present: Collection[str], name: str) -> list[str]:
    """The firing counts that lie beside the GGUF file `name`."""
    pattern = PurePosixPath(name).with_name(COUNTS) / "activation_"
    return sorted(n for n in present if re.fullmatch(re.escape(str(pattern)) + r"\d+\.pt", n))
