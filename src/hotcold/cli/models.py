"""`hotcold prepare`, `list` and `rm`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hotcold import api, store
from hotcold.cli import inspect, options
from hotcold.cli.output import print_json, table
from hotcold.errors import InputError, ModelError
from hotcold.formats.packed import PackedFile
from hotcold.offline.recipe import DEFAULT_BITS
from hotcold.progress import printable, say

_BITS = (
    f"From 2 to 8: the mean over block weights. By default {DEFAULT_BITS:g}, or fewer if only "
    "those fit in this machine's memory."
)


def prepare(
    model: Annotated[
        str | None, Argument(metavar="MODEL", help="A Hugging Face id, a folder or a GGUF file.")
    ] = None,
    more_text: Annotated[list[Path] | None, Argument(hidden=True, metavar="FILE")] = None,
    model_option: options.ModelOption = None,
    output: Annotated[
        Path | None, Option("-o", "--output", help="By default, a file in the cache.")
    ] = None,
    weights: Annotated[str, Option(help="auto, q4 (4.25 bits), q8 or f16.")] = "auto",
    bits: Annotated[float | None, Option(help=_BITS)] = None,
    text: Annotated[
        list[Path] | None, Option(metavar="FILE...", help="Calibrate on these files.")
    ] = None,
    effort: Annotated[
        str, Option(help="quick, or full: a slower, closer fit, and trained predictors.")
    ] = "quick",
    selector: Annotated[
        str, Option(help="predictor, threshold, or auto: both for a ReLU model, else threshold.")
    ] = "auto",
    activation: Annotated[
        str | None, Option(help="Such as relu; by default, the one that the weights fit.")
    ] = None,
    predictors: Annotated[
        str | None, Option(metavar="FOLDER|ID", help="A PowerInfer predictor repository.")
    ] = None,
    calibrate: Annotated[
        bool, Option("--calibrate", help="With a model's own predictors: add input thresholds.")
    ] = False,
    hot_weights: Annotated[
        str | None, Option(help="f16: also store the hottest neurons at 16 bits, for a GPU.")
    ] = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Pack a model, measure each sparsity level, and print the file's path."""
    # `--text a b` leaves b among the arguments, and in MODEL's place if -m gave the model.
    files = [*(text or ()), *(more_text or ())]
    if text and model and model_option:
        files.insert(len(text), Path(model))
        model = None
    if more_text and not text:
        raise InputError(f"unexpected argument: {more_text[0]}")
    name = options.chosen_model(model, model_option)
    path = api.prepare(
        name,
        output,
        weights,
        effort,
        bits=bits,
        text=files,
        selector=selector,
        activation=activation,
        predictors=predictors,
        calibrate=calibrate,
        hot_weights=hot_weights,
        threads=threads,
    )
    if as_json:
        print_json(_describe(path))
    else:
        say(inspect.report(PackedFile(path, check=False), every_layer=False))
        print(printable(str(path)) if sys.stdout.isatty() else path)  # a script needs it exact


def list_models(as_json: options.Json = False) -> None:
    """List the packed models in the cache."""
    paths = store.paths()
    if as_json:
        print_json([_describe(path) for path in paths])
    elif not paths:
        say(f"No models in {store.folder()}")
    else:
        _print_models(paths)


def remove(
    models: Annotated[
        list[str],
        Argument(metavar="MODEL...", help="A name from `list`, its beginning, or a source."),
    ],
) -> None:
    """Remove packed models from the cache. Source checkpoints stay."""
    found = {model: store.matching(model) for model in models}
    for model, paths in found.items():
        if not paths:
            raise ModelError(f"{model} is not in the cache: see `hotcold list`")
    for path in sorted({path for paths in found.values() for path in paths}):
        store.delete(path)
        say(f"Removed {path}")


def _describe(path: Path) -> dict[str, object]:
    facts = {"name": path.stem, "path": str(path), "bytes": path.stat().st_size}
    try:
        packed = PackedFile(path, check=False)
        return facts | {"improved_by": _improving_command(packed)} | inspect.facts(packed)
    except ModelError:
        return facts | {"damaged": True}


def _print_models(paths: list[Path]) -> None:
    rows, advice = [], []
    for path in paths:
        try:
            packed = PackedFile(path, check=False)
            facts, command = _facts(packed), _improving_command(packed)
        except ModelError:
            facts, command = ["", "", "(damaged)"], None
        size = f"{path.stat().st_size / 1e6:,.0f} MB"
        rows.append([path.stem, size, *facts, "(outdated)" if command else ""])
        if command:
            advice.append(f"  {command}")
    print(table(["name", "size", "bits", "auto sparsity", "source", ""], rows), flush=True)
    if advice:
        say("\nOutdated files run as they are. For more quality in a byte, prepare them again:")
        say("\n".join(dict.fromkeys(advice)))
        say("`hotcold rm NAME` then removes an outdated file that is still listed.")


def _facts(packed: PackedFile) -> list[str]:
    """Its bits, its `auto` sparsity and its source."""
    bits, auto = store.stored_bits(packed), packed.auto_sparsity
    sparsity = "its predictors'" if auto is None else f"{auto:g}"
    return ["" if bits is None else f"{bits:g}", sparsity, packed.manifest.source]


def _improving_command(packed: PackedFile) -> str | None:
    """The one that prepares an outdated file again with the same settings."""
    if not store.is_outdated(packed):
        return None
    recipe = packed.manifest.recipe
    flags = {
        "--weights": recipe.weights == "q8" and "q8",
        "--bits": recipe.weights == "q4" and not store.is_default(packed) and f"{recipe.bits:g}",
        "--effort": recipe.effort == "full" and "full",
        "--selector": recipe.selector != "auto" and recipe.selector,
        "--activation": recipe.activation,
        "--predictors": recipe.predictors and recipe.predictors.rpartition("@")[0],
        "--hot-weights": recipe.hot_weights,
        "--text": recipe.text and "FILE",  # only a digest of it is recorded
    }
    words = ["hotcold", "prepare", packed.manifest.source]
    for flag, value in flags.items():
        words += [flag, value] if value else []
    return shlex.join([*words, "--calibrate"] if recipe.calibrate else words)
