"""`hotcold prepare`, `list` and `rm`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hotcold import api, store
from hotcold.cli import inspect, options
from hotcold.cli.output import print_json, table
from hotcold.errors import InputError, ModelError
from hotcold.formats.packed import PackedFile
from hotcold.progress import printable, say


def prepare(
    model: Annotated[
        str | None, Argument(metavar="MODEL", help="A Hugging Face id, a folder or a GGUF file.")
    ] = None,
    more_text: Annotated[list[Path] | None, Argument(hidden=True, metavar="FILE")] = None,
    model_option: options.ModelOption = None,
    output: Annotated[
        Path | None, Option("-o", "--output", help="By default, a file in the cache.")
    ] = None,
    weights: Annotated[
        str, Option(help="auto (5.6 bits, or q4 for a ReLU model), q4, q8 or f16.")
    ] = "auto",
    bits: Annotated[
        float | None, Option(help="Mix 4- and 8-bit rows to this many bits a weight; q4 has 4.25.")
    ] = None,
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
        print(table(["name", "size", "bits", "auto sparsity", "source"], map(_row, paths)))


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
        return facts | inspect.facts(PackedFile(path, check=False))
    except ModelError:
        return facts | {"damaged": True}


def _row(path: Path) -> list[str]:
    size = f"{path.stat().st_size / 1e6:,.0f} MB"
    try:
        packed = PackedFile(path, check=False)
        neurons = next(packed.layers()).neurons
    except ModelError:
        return [path.stem, size, "", "", "(damaged)"]
    manifest = packed.manifest
    if manifest.auto_sparsity is None:
        return [path.stem, size, "", "its predictors'", manifest.source]
    bits = manifest.recipe.bits
    if neurons and (rows := neurons.gate.rows).published:  # kept, whatever the recipe says
        bits = 8 * rows.nbytes / (rows.count * rows.length)
    return [path.stem, size, f"{bits:g}", f"{manifest.auto_sparsity:g}", manifest.source]
