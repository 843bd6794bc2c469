"""`hotcold inspect`, and the report that ends `prepare`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from hotcold import store
from hotcold.api import open_packed
from hotcold.cli import options
from hotcold.cli.output import print_json, quality_table, table
from hotcold.config import ModelConfig
from hotcold.formats.packed import PackedFile
from hotcold.measure.layers import LayerReport, layer_reports
from hotcold.measure.plots import plot_skew
from hotcold.offline.selectors.recall import reported_setting
from hotcold.progress import printable

_SCORES = ["accuracy", "never firing", "recall", "precision", "predicted"]


def inspect(
    model: options.ModelArgument = None,
    model_option: options.ModelOption = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE.png", help="Draw firings against neurons or experts.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show each layer's sparsity, skew and predictor, and each sparsity level's quality."""
    packed = open_packed(options.chosen_model(model, model_option))
    if plot:
        plot_skew(packed, plot)
    if as_json:
        print_json(facts(packed))
    else:
        config, source = packed.config, store.source_of(packed)
        print(printable(f"{source}: {_shape(config)}, {packed.size / 1e6:,.0f} MB"))
        print(report(packed, every_layer=True))


def _shape(config: ModelConfig) -> str:
    """Such as "24 layers of 4864 silu neurons", or "24 layers, 12 of 64 to 96 silu neurons"."""
    routed = [spec.experts for spec in config.layer_specs if spec.experts]
    counts = [spec.units for spec in config.layer_specs if spec.units]
    layers = f"{config.layers} layers"
    if not counts:
        return layers
    if len(counts) < config.layers:
        layers += f", {len(routed or counts)}"
    if not routed:
        sizes = " to ".join(map(str, sorted({min(counts), max(counts)})))
        return f"{layers} of {sizes} {config.activation} neurons"
    routing, expert = routed[0].routing, routed[0].expert
    active = config.parameters - sum(s.stored_weights - s.weights for s in config.layer_specs)
    return (
        f"{layers} that pick {routing.picks} of {routing.experts} "
        f"experts of {expert.count} {expert.activation} neurons, "
        f"{active / 1e6:,.0f} of {config.parameters / 1e6:,.0f} million weights a token"
    ) + (
        f", and {ngrams / 1e6:,.0f} million in n-grams" if (ngrams := config.ngram_weights) else ""
    )


def facts(packed: PackedFile) -> dict[str, object]:
    manifest = packed.manifest
    return {
        "source": manifest.source,
        "revision": manifest.revision,
        "recipe": asdict(manifest.recipe),
        "auto_sparsity": manifest.auto_sparsity,
        "levels": [asdict(level) for level in manifest.levels],
        "hot_kl": manifest.hot_kl,
        "profiled_tokens": manifest.profiled_tokens,
        "layers": [asdict(layer) for layer in layer_reports(packed)],
    }


def report(packed: PackedFile, every_layer: bool) -> str:
    """The layers' table is left out where it has no predictor to show, unless it is asked for."""
    manifest, layers, lines = packed.manifest, layer_reports(packed), []
    scored = bool(manifest.predictions)
    if every_layer and packed.config.routed:
        header = ["layer", "sparsity", "skew", "selector", "MB an expert", "unreached"]
        lines += [table(header, (_routed_row(i, layer) for i, layer in enumerate(layers)))]
        lines += ["Sparsity is the share of experts that a token does not pick."]
        lines += ["Skew is the share of experts that gives 80% of picks."]
        lines += ["Calibration never picked the unreached ones."]
    elif every_layer or scored:
        header = ["layer", "sparsity", "skew", "selector", "width", "MB"]
        if scored:
            header += _SCORES
        lines += [table(header, (_row(i, layer)[: len(header)] for i, layer in enumerate(layers)))]
        lines += _sparsity_note(packed.config)
        lines += ["Skew is the share of neurons that gives 80% of firings."]
    if scored and not manifest.levels:
        lines += ["The model is synthetic: its counts and scores are planted, not measured."]
    elif scored and not manifest.own_predictors:
        sparsity = manifest.shares[round(100 * reported_setting(packed.config.rectified))]
        lines += [f"Predictors are scored on held-out text, at sparsity {sparsity:.3g}."]
    if packed.config.routed and not manifest.levels:
        return "\n".join([*lines, "The model is synthetic, and its quality is unmeasured."])
    if not manifest.levels:
        lines += ["It runs on its own predictors, at their own threshold. Quality is unmeasured."]
        return "\n".join(lines)
    lines += ["Against the source model, on held-out calibration text:"]
    lines += [quality_table(manifest.levels, manifest.auto_sparsity)]
    if manifest.hot_kl is not None:
        change = f"from {manifest.levels[0].kl:.4f} to {manifest.hot_kl:.4f}"
        cost = sum(layer.hot_bytes for layer in layers) / 1e6
        lines += [f"On a GPU, hot weights take the dense KL {change} for {cost:,.1f} MB more VRAM."]
    return "\n".join(lines)


def _sparsity_note(config: ModelConfig) -> list[str]:
    """Only a rectifier makes a neuron that does not fire a zero, which can be skipped."""
    meaning = "A layer's sparsity is the share of its neurons that do not fire on average"
    if config.rectified:
        return [f"{meaning}:", "they give zero, so skipping them loses nothing."]
    return [
        f"{meaning}: their gate is negative.",
        f"Under {config.activation} they still count, so it is not the share that a run skips, "
        "which --sparsity sets.",
    ]


def _share(value: float | None) -> str:
    return "" if value is None else f"{value:.1%}"


def _routed_row(index: int, layer: LayerReport) -> list[str]:
    size = "" if layer.expert_bytes is None else f"{layer.expert_bytes / 1e6:.2f}"
    unreached = "" if layer.unreached_experts is None else str(layer.unreached_experts)
    return [str(index), _share(layer.sparsity), _share(layer.skew), layer.selector, size, unreached]


def _row(index: int, layer: LayerReport) -> list[str]:
    size = "" if layer.predictor_bytes is None else f"{layer.predictor_bytes / 1e6:.2f}"
    scores = layer.accuracy, layer.accuracy_never_firing, layer.recall, layer.precision
    predictor = [layer.selector, str(layer.predictor_width or ""), size]
    profile = [str(index), _share(layer.sparsity), _share(layer.skew)]
    return [*profile, *predictor, *map(_share, (*scores, layer.predicted))]
