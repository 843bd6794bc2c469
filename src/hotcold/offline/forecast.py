"""The file that a preparation would give, and what a load would do with it. No weight is read."""

import math
from dataclasses import replace
from typing import cast

from hotcold.backends.cpu import CpuBackend
from hotcold.config import ModelConfig
from hotcold.errors import ModelError
from hotcold.formats.manifest import Manifest
from hotcold.formats.packed import PackedFile
from hotcold.formats.packed_writer import header_bytes
from hotcold.loading.options import LoadOptions
from hotcold.loading.ram import Ram
from hotcold.offline.job import Job
from hotcold.offline.quantizing.directions import DIRECTIONS
from hotcold.offline.recipe import PREDICTOR_SHARE
from hotcold.parts.common.specs import NeuronSpec
from hotcold.parts.common.weights import SETTINGS
from hotcold.placement.blank import Blank, blank_layers, blank_outer, by_neuron
from hotcold.placement.blank_file import BlankFile
from hotcold.rows.widths import table_bits
from hotcold.sources.published import Published
from hotcold.weights.contents import Contents

# Only calibration tells this and the predictors' size, so both are upper bounds.
_HOT_SHARE = 0.8  # of neurons, which get 16-bit copies if all fire alike
_Q4_0_BITS = 4.5
_LONGEST_SIDE, _LONGEST_TABLE = 1 << 20, 1 << 22
# Bytes of tokenizer.json for each token. Large vocabularies list several merges for each.
_TOKEN, _LARGE_TOKEN, _LARGE_VOCABULARY = 40, 100, 1 << 16


class BlankRam(Ram):
    """Decides as the load of the real file will, but cannot open it."""

    def __init__(self, file: BlankFile, cpu: CpuBackend, options: LoadOptions) -> None:
        # Deciding asks only for the config, the size and the sizes.
        self._packed, self._contents = cast(PackedFile, file), cast(Contents, file)
        self._cpu, self._options, self._given = cpu, options, options.ram_budget is not None
        self.measure()


def file_bytes(job: Job) -> int:
    return predicted_file(job).size


def predicted_file(job: Job) -> BlankFile:
    config, bits, size = job.config, job.recipe.bits, None
    _check_sizes(job.name, config)
    tokenizer = job.tokenizer_bytes or _tokenizer_bytes(config)
    if job.imported:
        source_bits = 8 * job.source_bytes / config.parameters  # with its predictors'
        bits = 16 if source_bits >= 16 else 8 if source_bits >= 8 else _Q4_0_BITS
        if job.source_bytes:  # only float32 is not copied as it is
            weights = job.source_bytes // 2 if source_bits >= 32 else job.source_bytes
            size = header_bytes(config.layers) + tokenizer + weights
    kinds = blank_layers(config, bits, job.kept_experts)
    for spec, layer in kinds.items():
        if job.by_neuron and (neurons := spec.neurons):
            hot = round(_HOT_SHARE * neurons.count) if job.recipe.hot_weights else 0
            kinds[spec] = by_neuron(layer, neurons, bits, _widest_predictor(config, neurons), hot)
    has_directions = table_bits(bits) < 8 and config.width >= 4 * DIRECTIONS and not job.imported
    outer = blank_outer(config, bits, DIRECTIONS if has_directions else 0)
    manifest = Manifest(job.name, "", job.recipe, config, shares=tuple(SETTINGS))
    layers = [kinds[spec] for spec in config.layer_specs]
    return BlankFile(Blank(manifest, outer, layers), tokenizer, size)


def published_file(published: Published) -> BlankFile:
    """With its real size and manifest. Its tensors are taken to be those of a preparation here."""
    manifest, size = published.manifest, published.size
    imported, config = published.bits is None, manifest.config
    job = Job(
        name=published.name,
        config=config,
        recipe=manifest.recipe,
        threads=1,
        usual_bits=manifest.recipe.bits,
        by_neuron=manifest.own_predictors or any(manifest.predictions),
        imported=imported,
        source_bytes=size if imported else 0,
    )
    # A manifest does not say whether experts were kept, but the size does.
    guesses = (predicted_file(replace(job, kept_experts=kept)) for kept in (False, True))
    nearest = min(guesses, key=lambda file: abs(file.size - size))
    return BlankFile(nearest.blank._replace(manifest=manifest), _tokenizer_bytes(config), size)


def stored_by_neuron(config: ModelConfig) -> bool:
    """Whether its FFNs are, unless the user chooses a selector or brings predictors."""
    return (config.rectified or config.masked) and not config.routed


def _check_sizes(name: str, config: ModelConfig) -> None:
    """No tensor may have vouched for a config, and predicting takes memory by its sides."""
    sides, tables = [config.width], [config.vocab_size]
    for spec in set(config.layer_specs):
        sites = (*spec.sites, *(spec.experts.expert.sites if spec.experts else ()))
        sides += [spec.units, *(max(site.inputs, site.outputs) for site in sites)]
        sides += [math.prod(shape) for shape in spec.vectors.values()]
        tables += [max(shape) for shape in spec.tables.values()]
    if max(sides) > _LONGEST_SIDE or max(tables) > _LONGEST_TABLE:
        side = max(sides) if max(sides) > _LONGEST_SIDE else max(tables)
        raise ModelError(f"{name} has a matrix with a side of {side:,}, far beyond any model's")


def _widest_predictor(config: ModelConfig, spec: NeuronSpec) -> int:
    each = PREDICTOR_SHARE * config.parameters / sum(bool(s.neurons) for s in config.layer_specs)
    return max(1, min(int(each / (spec.width + spec.count)), spec.width, spec.count))


def _tokenizer_bytes(config: ModelConfig) -> int:
    return config.vocab_size * (_LARGE_TOKEN if config.vocab_size > _LARGE_VOCABULARY else _TOKEN)
