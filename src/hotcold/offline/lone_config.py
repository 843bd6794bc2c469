"""A transformers config.json without its weights, as the job that preparing them would be."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hotcold.config import ModelConfig
from hotcold.errors import ModelError
from hotcold.formats.manifest import Recipe
from hotcold.offline.forecast import stored_by_neuron
from hotcold.offline.job import Job
from hotcold.offline.recipe import DEFAULT_BITS
from hotcold.rows.widths import PUBLISHED_BITS
from hotcold.sources import families, files
from hotcold.sources.download import HELD_LAYERS
from hotcold.sources.settings import Settings
from hotcold.system.paths import user_path

_OWN_KEYS = ("model_type", "architectures", "hidden_size")  # a shape's file has none of them
_MOST_BYTES = 16 << 20
_WEIGHTS = (".safetensors", ".bin", ".gguf", ".pt", ".pth")


def find_config(name: str) -> Path | None:
    """The config that `name` is, or that it holds without any weights."""
    path = user_path(name)
    with suppress(ModelError, OSError, ValueError):  # whatever else it may be names the cause
        if path.is_dir():
            present = files.list_folder(path)
            alone = files.CONFIG in present and not any(n.endswith(_WEIGHTS) for n in present)
            return path / files.CONFIG if alone else None
        if path.suffix.lower() == ".json" and path.is_file() and path.stat().st_size <= _MOST_BYTES:
            return path if Settings.read(path).values.keys() & _OWN_KEYS else None
    return None


def config_job(path: Path, recipe: Recipe, threads: int) -> Job:
    """Its download is estimated from its parameters."""
    settings = Settings.read(path)
    layout = families.describe(settings)
    # Projections fold into an embedding and a head that then differ.
    config = replace(layout.config, tied_head=layout.config.tied_head and not layout.projections)
    sections = settings, settings.section("text_config")
    quantized = [part.section("quantization_config") for part in sections]
    is_mxfp4 = any(method.text("quant_method", "") == "mxfp4" for method in quantized)
    types = [part.values.get(key) for part in sections for key in ("dtype", "torch_dtype")]
    floats = 32 if "float32" in types else 16
    # Any other quantization than these two has been refused.
    sites = 8 if any(method.values for method in quantized) and not is_mxfp4 else floats
    layers = _layer_bytes(config, floats, sites, experts=PUBLISHED_BITS if is_mxfp4 else sites)
    table = config.vocab_size * config.width * floats // 8
    source_bytes = sum(layers) + table * (1 if config.tied_head else 2)
    source_bytes += sites * config.ngram_weights // 8
    return Job(
        name=str(path),
        config=config,
        recipe=recipe,
        threads=threads,
        usual_bits=DEFAULT_BITS,
        kept_experts=is_mxfp4,
        by_neuron=stored_by_neuron(config),
        source_bytes=source_bytes,
        download_bytes=source_bytes,
        held_bytes=min(source_bytes, HELD_LAYERS * max(layers)),
    )


def _layer_bytes(config: ModelConfig, floats: float, sites: float, experts: float) -> list[int]:
    """The arguments are the bits of each kind of weight."""
    sizes = []
    for spec in config.layer_specs:
        others = sum(count * length for count, length in (spec.tables | spec.matrices).values())
        in_experts = spec.units * spec.experts.expert.weights if spec.experts else 0
        in_sites = sum(site.weights for site in spec.sites)
        sizes.append(round((floats * others + sites * in_sites + experts * in_experts) / 8))
    return sizes
