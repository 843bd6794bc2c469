"""`hotcold prepare` or `pull`, `list` and `rm`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hotcold import api, store
from hotcold.cli import inspect, options
from hotcold.cli.output import print_json, table
from hotcold.engine.prompt_cache import folder as prompt_cache
from hotcold.errors import InputError, ModelError
from hotcold.formats.packed import PackedFile
from hotcold.formats.unfinished import Unfinished
from hotcold.offline.recipe import DEFAULT_BITS
from hotcold.progress import printable, say
from hotcold.sources.address import hub_address
from hotcold.system.paths import command_line, lexists, user_path

_SOURCE = "A Hugging Face id or link, a folder or a GGUF file."
_BITS = (
    f"From 2 to 8: the mean over block weights. By default {DEFAULT_BITS:g}, or fewer if only "
    "those fit in this machine's memory."
)


def prepare(
    model: Annotated[str | None, Argument(metavar="MODEL", help=_SOURCE)] = None,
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
    """List the packed models in the cache, and unfinished ones."""
    paths, works, encoders = store.paths(), store.unfinished(), store.encoders()
    if as_json:
        print_json([*map(_describe, paths), *map(_describe_unfinished, works)])
    elif paths or works:
        _print_models(paths, works)
    elif not encoders:
        say(f"No models in {store.folder()}")
    if encoders and not as_json:
        say(f"Embedding models: {', '.join(encoders)}")


def remove(
    models: Annotated[
        list[str] | None,
        Argument(metavar="MODEL...", help="A name from `list`, its beginning, or a source."),
    ] = None,
    only_prompts: Annotated[
        bool, Option("--prompts", help="Only stored prompts: without a MODEL, those of all.")
    ] = False,
) -> None:
    """Remove models and their stored prompts from the cache. Your own files stay."""
    if not (models or only_prompts):
        raise InputError("name a MODEL to remove: see `hotcold list`")
    doomed: set[Path] = set()
    encoders: set[Path] = set()
    counted: set[Path] = set()  # the user's own files, whose hot experts the cache knows
    prompts = set() if models else prompt_cache.model_folders()
    for model in models or ():
        address = hub_address(model)
        name = address.name if address else model
        paths, found = store.matching(name), prompt_cache.model_folders(name)
        found |= prompt_cache.model_folders() & set(map(prompt_cache.folder_of, paths))
        if (encoder := store.encoders().get(name)) and not only_prompts:
            encoders.add(encoder)
        is_counted = not only_prompts and lexists(store.hot_experts_path(user_path(name)))
        if is_counted and not store.is_cached(user_path(name)):
            counted.add(user_path(name))
        if not (paths or found or encoder or is_counted):
            raise ModelError(f"{model} is not in the cache: see `hotcold list`")
        doomed.update([] if only_prompts else paths)
        prompts |= found
    shown = [p if store.is_cached(p) and p.exists() else f"the unfinished {p}" for p in doomed]
    shown += (f"the prompts in {folder}" for folder in prompts)
    shown += map(str, encoders)
    shown += (f"the counts of experts for {path}" for path in counted)
    store.delete(doomed)
    for path in counted:
        store.forget_hot_experts(path)
    for folder in encoders:
        store.delete_encoder(folder)
    prompt_cache.remove(prompts)
    say("\n".join(sorted(f"Removed {each}" for each in shown)) or "No prompts are stored")


def _describe(path: Path) -> dict[str, object]:
    facts = {"name": store.name_of(path), "path": str(path), "bytes": path.stat().st_size}
    try:
        packed = PackedFile(path, check=False)
        facts |= {"improved_by": _improving_command(packed)} | inspect.facts(packed)
    except ModelError:
        facts["damaged"] = True
    if origin := store.origin(path):
        facts |= {"source": origin, "published": True, "claimed_source": facts.get("source")}
    return facts


def _describe_unfinished(work: Unfinished) -> dict[str, object]:
    return {
        "name": store.name_of(work.path),
        "path": str(work.folder),
        "bytes": work.size(),
        "unfinished": True,
        "share": work.share,
        "source": work.source,
        "revision": work.revision,
    }


def _print_models(paths: list[Path], works: list[Unfinished]) -> None:
    rows, improving = [], []
    for path in paths:
        try:
            packed = PackedFile(path, check=False)
            facts, command = _facts(packed), _improving_command(packed)
        except ModelError:
            facts, command = ["", "", "(damaged)"], None
        note = "(published)" if store.origin(path) else "(outdated)" if command else ""
        rows.append([store.name_of(path), _megabytes(path.stat().st_size), *facts, note])
        if command:
            improving.append(command)
    for work in works:
        note = f"(unfinished, {min(work.share, 0.99):.0%})"
        rows.append([store.name_of(work.path), _megabytes(work.size()), "", "", work.source, note])
    print(table(["name", "size", "bits", "auto sparsity", "source", ""], rows), flush=True)
    if improving:
        say("\nOutdated files run as they are. For more quality in a byte, prepare them again:")
        _say_commands(improving)
        say("`hotcold rm NAME` then removes an outdated file that is still listed.")
    if works:
        say("\nTo go on with an unfinished model, prepare it with the flags that it began with:")
        _say_commands([command_line(["hotcold", "prepare", w.source or "MODEL"]) for w in works])
        say("`hotcold rm NAME` gives it up.")


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"


def _say_commands(commands: list[str]) -> None:
    say("\n".join(f"  {command}" for command in dict.fromkeys(commands)))


def _facts(packed: PackedFile) -> list[str]:
    """Its bits, its `auto` sparsity and its source."""
    bits, auto = store.stored_bits(packed), packed.auto_sparsity
    sparsity = "its predictors'" if auto is None else f"{auto:g}"
    return ["" if bits is None else f"{bits:g}", sparsity, store.source_of(packed)]


def _improving_command(packed: PackedFile) -> str | None:
    """The one that prepares an outdated file again with the same settings."""
    if store.origin(packed.path) or not store.is_outdated(packed):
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
    return command_line([*words, "--calibrate"] if recipe.calibrate else words)
