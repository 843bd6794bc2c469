"""What a token reads of a model. No weights are touched."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hotcold.config import ModelConfig
from hotcold.errors import InputError
from hotcold.formats import ngram_table
from hotcold.formats.manifest import Manifest
from hotcold.formats.packed import PackedFile
from hotcold.formats.profile import Profile
from hotcold.parts.common.layer import LayerSpec
from hotcold.parts.common.specs import NeuronSpec
from hotcold.parts.common.weights import LayerWeights, OuterWeights, Predictor, Site
from hotcold.rows.base import Rows

# Where a file records nothing: the share of neurons that fire, and the share that a predictor
# adds to them, which the paper's accuracy of 95% allows.
ASSUMED_FIRED = 0.1
ASSUMED_EXCESS = 0.05


class Read(NamedTuple):
    """One matrix's part in a token."""

    operator: str  # "dot" or "axpy"
    rows: Rows
    chance: np.ndarray | float = 1.0  # that a row is read: one for all, or one for each
    low: float | None = None  # that the CPU reads a row's low bits, if not `chance`
    in_prompts: np.ndarray | float = 1.0  # `chance`, for a token that no selector applies to
    times: float = 1  # how many such matrices a token meets: for an expert's, the picks
    copies: int = 1  # how many are stored

    @property
    def share(self) -> float:
        return float(np.mean(self.chance))

    @property
    def row_bytes(self) -> np.ndarray:
        """(rows,): what is read of each, on average."""
        return np.asarray(self.rows.row_bytes() * (self.times * self.chance), float)

    @property
    def bytes(self) -> float:
        if isinstance(self.chance, np.ndarray):
            return float(self.row_bytes.sum())
        return self.times * self.chance * self.rows.nbytes

    @property
    def cpu_bytes(self) -> float:
        if self.low is None:
            return self.bytes
        low = float(self.rows.low_bytes().sum())
        return self.times * (self.share * (self.rows.nbytes - low) + self.low * low)

    @property
    def weights(self) -> float:
        """That a token meets, whether it reads them or not."""
        return self.times * self.rows.count * self.rows.length


Reads = tuple[Read, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class LayerDemand:
    spec: LayerSpec
    weights: LayerWeights
    fixed: Reads  # of the sites that lie wherever the layer does
    matrices: Reads
    predictor: Reads
    units: Reads  # of its neurons or experts
    by_neuron: bool  # whether each neuron has rows of its own, and so can be placed by itself
    fired: np.ndarray  # (units,): the share of tokens for which each neuron fires or expert runs
    profiled: bool  # if not, `fired` is assumed

    @property
    def resident(self) -> Reads:
        return self.fixed + self.matrices + self.predictor

    @property
    def impact(self) -> np.ndarray:
        """(units,): the bytes of each that a token reads."""
        if self.by_neuron:
            return np.asarray(np.sum([read.row_bytes for read in self.units], axis=0))
        shares = self.fired if self.spec.experts else np.ones(len(self.fired))
        return np.asarray(shares / shares.sum() * sum(read.bytes for read in self.units))

    def dense(self) -> "LayerDemand":
        fixed, units = evenly(self.fixed, 1), evenly(self.units, 1)
        return replace(self, fixed=fixed, units=units, predictor=(), by_neuron=False)


@dataclass(frozen=True, eq=False)
class Demand:
    config: ModelConfig
    outer: OuterWeights
    layers: tuple[LayerDemand, ...]
    head: Reads
    ngram_bytes: int = 0  # of its tables of n-grams, which stay on disk

    @property
    def sites(self) -> list[Read]:
        """Those of block weights."""
        return [read for layer in self.layers for read in layer.fixed + layer.units]

    @property
    def skipped(self) -> float:
        return 1 - sum(r.share * r.weights for r in self.sites) / sum(r.weights for r in self.sites)

    def dense(self) -> "Demand":
        return replace(self, layers=tuple(layer.dense() for layer in self.layers))


def packed_demand(
    packed: PackedFile, sparsity: float | str | None, counts: Profile | None = None
) -> Demand:
    return demand_of(packed.manifest, packed.outer(), list(packed.layers()), sparsity, counts)


def demand_of(
    manifest: Manifest,
    outer: OuterWeights,
    layers: Sequence[LayerWeights],
    sparsity: float | str | None = "auto",
    counts: Profile | None = None,
) -> Demand:
    """`counts` replace the layers' own wherever they are not all zero."""
    config = manifest.config
    level = manifest.auto_sparsity if sparsity in ("auto", None) else float(sparsity or 0)
    setting = manifest.setting(level)
    fired = _firing_rates(manifest, layers, counts)
    predicted = _predicted_shares(manifest, layers, fired, setting)
    each = (
        _layer(spec, layers[index], setting, fired[index], predicted[index])
        for index, spec in enumerate(config.layer_specs)
    )
    ngrams = ngram_table.all_bytes(config, manifest.recipe.bits)
    demand = Demand(config, outer, tuple(each), head_reads(outer), ngrams)
    return _with_thresholds(demand, level) if level else demand


def site_read(site: Site, setting: float, chance: float = 1.0) -> Read:
    threshold, share = site.fine_at(setting)
    chance = min(chance, 1 - (site.share_at(setting) or 0))
    return Read("axpy", site.rows, chance, low=share if threshold else None)


def head_reads(outer: OuterWeights) -> Reads:
    if not outer.directions:
        return (Read("dot", outer.head),)
    amounts, *summed = outer.directions
    return Read("dot", outer.head), Read("dot", amounts), *(Read("axpy", rows) for rows in summed)


def evenly(reads: Iterable[Read], chance: float) -> Reads:
    return tuple(read._replace(chance=chance, low=None) for read in reads)


def stored_bytes(reads: Iterable[Read]) -> int:
    return sum(read.copies * read.rows.nbytes for read in reads)


def with_mean(weights: np.ndarray, mean: float) -> np.ndarray:
    """Chances with this mean, in proportion to positive `weights` until they reach 1."""
    if mean >= 1:
        return np.ones(len(weights))
    falling = np.sort(weights)[::-1]
    rest = np.cumsum(falling[::-1])[::-1]
    scales = (mean * len(weights) - np.arange(len(weights))) / rest  # if the first n reach 1
    chances: np.ndarray = np.minimum(1, weights * scales[np.argmax(scales * falling <= 1)])
    return chances


def _firing_rates(
    manifest: Manifest, layers: Sequence[LayerWeights], counts: Profile | None
) -> list[np.ndarray | None]:
    """Half a firing is added to each count, so that one never seen is still worth free room."""
    sources = [([layer.counts for layer in layers], manifest.profiled_tokens)]
    if counts is not None:
        if counts.counts.shape != (len(layers), manifest.config.ffn_units):
            raise InputError(f"counts of the shape {counts.counts.shape} do not fit this model")
        sources.append((list(counts.counts), counts.tokens))
    rates: list[np.ndarray | None] = [None] * len(layers)
    for rows, tokens in sources:  # the later replaces the earlier
        usable = {i: row for i, row in enumerate(rows) if row is not None and _sound(row)}
        # Where the tokens were not counted, the hottest neuron is taken to fire for all of them.
        most = max([tokens, *(float(row.max()) for row in usable.values())])
        for index, row in usable.items():
            rates[index] = (row.astype(np.float64) + 0.5) / (most + 1)
    return rates


def _sound(counts: np.ndarray) -> bool:
    return bool(counts.any() and counts.min() >= 0 and counts.max() < np.inf)


def _predicted_shares(
    manifest: Manifest,
    layers: Sequence[LayerWeights],
    fired: Sequence[np.ndarray | None],
    setting: float,
) -> np.ndarray:
    """(layers,): the share of neurons that pass each predictor; 1 where none runs."""
    shares = np.ones(len(layers))
    running = np.array([bool(setting and w.neurons and w.neurons.predictor) for w in layers])
    for index in np.flatnonzero(running).tolist():
        if manifest.predictions and (measured := manifest.predictions[index]):
            shares[index] = measured.predicted
        else:
            rates = fired[index]
            shares[index] = (ASSUMED_FIRED if rates is None else rates.mean()) + ASSUMED_EXCESS
    shares = np.clip(shares, 1e-6, 1)
    # Each layer's share is known at one setting, and their mean at every measured level.
    known = np.array([(level.setting, level.neurons_skipped) for level in manifest.levels])
    if running.any() and len(known) and known[:, 1].any():
        mean = 1 - np.interp(setting, *known.T) / running.mean()
        shares[running] = with_mean(shares[running], max(mean, 1e-6))
    return shares


def _layer(
    spec: LayerSpec,
    weights: LayerWeights,
    setting: float,
    rates: np.ndarray | None,
    predicted: float,
) -> LayerDemand:
    fired = np.full(spec.units, min(ASSUMED_FIRED, predicted)) if rates is None else rates
    fired = fired[: spec.units]  # a profile has room for the widest layer
    units: Reads = ()
    if spec.experts and weights.experts:
        picks = spec.experts.routing.picks
        fired = with_mean(fired, picks / spec.units)
        reads = (site_read(site, setting) for site in weights.experts.each[0])
        units = tuple(read._replace(times=picks, copies=spec.units) for read in reads)
    elif spec.neurons:
        units = _neuron_reads(spec.neurons, weights, setting, fired, predicted)
    predictor = weights.neurons and weights.neurons.predictor
    return LayerDemand(
        spec=spec,
        weights=weights,
        fixed=tuple(site_read(weights.sites[site.name], setting) for site in spec.fixed_sites),
        matrices=tuple(Read("dot", rows) for rows in weights.matrices.values()),
        predictor=_predictor_reads(predictor) if predictor and predicted < 1 else (),
        units=units,
        by_neuron=weights.neurons is not None,
        fired=fired,
        profiled=rates is not None,
    )


def _neuron_reads(
    spec: NeuronSpec, weights: LayerWeights, setting: float, fired: np.ndarray, predicted: float
) -> Reads:
    """A rectifier's zeros spare the rows after the gate, in prompts too."""
    nonzero = fired if spec.rectified else np.ones(len(fired))
    if not (neurons := weights.neurons):
        gate_up, down = (weights.sites[site.name] for site in spec.sites)
        last = site_read(down, setting, float(nonzero.mean()))
        return site_read(gate_up, setting), last._replace(in_prompts=nonzero)
    active = with_mean(fired, predicted)
    last = Read("axpy", weights.sites["down"].rows, np.minimum(active, nonzero), in_prompts=nonzero)
    up = [last._replace(operator="dot", rows=neurons.up.rows)] if neurons.up else []
    return Read("dot", neurons.gate.rows, active), last, *up


def _predictor_reads(predictor: Predictor) -> Reads:
    """About half of a ReLU's units are zero, and their rows go unread."""
    first = Read("axpy", predictor.first.rows, in_prompts=0)
    return first, first._replace(rows=predictor.second.rows, chance=0.5 if predictor.relu else 1)


def _with_thresholds(demand: Demand, sparsity: float) -> Demand:
    """Spreads the rest of the sparsity evenly over sites with thresholds but no stored shares."""
    thinned: set[Rows] = set()
    for layer in demand.layers:
        sites = {site.rows: site for site in layer.weights.sites.values()}
        if layer.by_neuron:
            del sites[layer.weights.sites["down"].rows]
        elif experts := layer.weights.experts:
            sites |= zip((read.rows for read in layer.units), experts.each[0], strict=True)
        thinned |= {rows for rows, s in sites.items() if s.thresholds.any() and s.shares is None}
    open_to = sum(read.share * read.weights for read in demand.sites if read.rows in thinned)
    missing = (sparsity - demand.skipped) * sum(read.weights for read in demand.sites)
    if missing <= 0 or not open_to:
        return demand
    kept = max(0, 1 - missing / open_to)

    def thin(reads: Reads) -> Reads:
        return tuple(r._replace(chance=kept * r.chance) if r.rows in thinned else r for r in reads)

    layers = (replace(d, fixed=thin(d.fixed), units=thin(d.units)) for d in demand.layers)
    return replace(demand, layers=tuple(layers))
