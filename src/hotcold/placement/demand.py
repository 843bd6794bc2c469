"""What a token reads of a model, and what its parts take on a GPU. No weights are touched."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hotcold.config import ModelConfig
from hotcold.errors import InputError
from hotcold.formats.manifest import Manifest
from hotcold.formats.profile import Profile
from hotcold.parts.common.layer import LayerSpec
from hotcold.parts.common.specs import ExpertsSpec
from hotcold.parts.common.weights import LayerWeights, OuterWeights, Site
from hotcold.placement import memory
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
    times: float = 1  # how many such matrices a token meets: for an expert's, the picks
    copies: int = 1  # how many are stored

    @property
    def cpu_bytes(self) -> float:
        if self.low is None:
            return self.bytes
        low = float(self.rows.low_bytes().sum())
        return self.times * (self.share * (self.rows.nbytes - low) + self.low * low)

    @property
    def share(self) -> float:
        return float(np.mean(self.chance))

    @property
    def bytes(self) -> float:
        if isinstance(self.chance, np.ndarray):
            return float(self.row_bytes.sum())
        return self.times * self.chance * self.rows.nbytes

    @property
    def row_bytes(self) -> np.ndarray:
        """(rows,): what is read of each, on average."""
        return np.asarray(self.rows.row_bytes() * (self.times * self.chance), float)

    @property
    def weights(self) -> float:
        """That a token meets, whether it reads them or not."""
        return self.times * self.rows.count * self.rows.length


@dataclass(frozen=True, eq=False)
class LayerDemand:
    spec: LayerSpec
    weights: LayerWeights
    attention: tuple[Read, ...]  # the mixer's, and any shared expert's, which lies with it
    predictor: tuple[Read, ...]
    ffn: tuple[Read, ...]
    fired: np.ndarray  # (units,): the share of tokens for which each neuron fires or expert runs
    profiled: bool  # if not, `fired` is assumed
    router: tuple[Read, ...] = ()

    @property
    def reads(self) -> tuple[Read, ...]:
        return self.attention + self.router + self.predictor + self.ffn

    @property
    def routed(self) -> bool:
        return isinstance(self.spec.ffn, ExpertsSpec)

    @property
    def impact(self) -> np.ndarray:
        """(units,): the bytes of each that a token reads, for experts or rows stored by neuron."""
        if self.routed:
            return np.asarray(self.fired * sum(read.bytes / read.times for read in self.ffn))
        return np.asarray(np.sum([read.row_bytes for read in self.ffn], axis=0))


@dataclass(frozen=True, eq=False)
class Demand:
    config: ModelConfig
    outer: OuterWeights
    layers: tuple[LayerDemand, ...]
    sparse: bool = False

    def head(self, dense: bool = False) -> list[Read]:
        """What the CPU reads of it for a shortlist. A GPU reads it whole."""
        head, sketch = self.outer.head, self.outer.sketch
        if dense or not (sketch and self.sparse):
            return [Read("dot", head)]
        high, _ = head.planes()
        rescored = Read("dot", head, sketch.rescored / head.count)
        return [Read("dot", high), rescored, Read("dot", sketch.first), Read("axpy", sketch.second)]

    @property
    def skipped(self) -> float:
        """The share of block weights."""
        reads = [read for layer in self.layers for read in layer.attention + layer.ffn]
        return 1 - sum(r.share * r.weights for r in reads) / sum(r.weights for r in reads)

    def resident_bytes(self, index: int, kv_tokens: int) -> int:
        """What a layer takes on the GPU before any of its FFN."""
        layer = self.layers[index]
        cache = memory.kv_bytes(self.config, kv_tokens, index)
        return memory.attention_bytes(layer.spec, layer.weights) + cache


def demand_of(
    manifest: Manifest,
    outer: OuterWeights,
    layers: Sequence[LayerWeights],
    sparsity: float | str | None = "auto",
    counts: Profile | np.ndarray | None = None,
) -> Demand:
    """`counts`, (layers, units), replace the layers' own wherever they are not all zero."""
    config = manifest.config
    level = manifest.auto_sparsity if sparsity in ("auto", None) else float(sparsity or 0)
    setting = manifest.setting(level)
    fired = _firing_rates(manifest, layers, counts)
    predicted = _predicted_shares(manifest, layers, fired, setting)
    each = (
        _layer(spec, layers[index], setting, fired[index], predicted[index])
        for index, spec in enumerate(config.layer_specs)
    )
    demand = Demand(config, outer, tuple(each), sparse=setting > 0)
    return _with_thresholds(demand, level) if level else demand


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
    manifest: Manifest, layers: Sequence[LayerWeights], counts: Profile | np.ndarray | None
) -> list[np.ndarray | None]:
    """Half a firing is added to each count, so that one never seen is still worth free room."""
    sources: list[tuple[Sequence[np.ndarray | None], int]] = []
    if counts is not None:
        profile = counts if isinstance(counts, Profile) else Profile(counts, 0)
        if profile.counts.shape != (len(layers), manifest.config.ffn_units):
            raise InputError(f"counts of the shape {profile.counts.shape} do not fit this model")
        sources.append((list(profile.counts), profile.tokens))
    sources.append(([layer.counts for layer in layers], manifest.profiled_tokens))
    rates: list[np.ndarray | None] = [None] * len(layers)
    for rows, tokens in sources:
        usable = {i: row for i, row in enumerate(rows) if row is not None and _sound(row)}
        # Where the tokens were not counted, the hottest neuron is taken to fire for all of them.
        most = max([tokens, *(float(row.max()) for row in usable.values())])
        for index, row in usable.items():
            if rates[index] is None:
                rates[index] = (row.astype(np.float64) + 0.5) / (most + 1)
    return rates


def _sound(counts: np.ndarray) -> bool:
    return bool(counts.min() >= 0 and 0 < counts.max() < np.inf)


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
    if isinstance(spec.ffn, ExpertsSpec):
        return _routed_layer(spec, weights, setting, rates)
    fired = np.full(spec.ffn.neurons, min(ASSUMED_FIRED, predicted)) if rates is None else rates
    fired = fired[: spec.ffn.neurons]  # a profile has room for the widest layer
    sites, predictor = weights.sites, None

    def read(name: str, chance: float = 1.0) -> Read:
        return _read(sites[name], setting, chance)

    ffn: list[Read]
    if neurons := weights.neurons:
        active = with_mean(fired, predicted)
        # A rectifier's zeros spare the rows after the gate, with or without a predictor.
        later = np.minimum(active, fired) if spec.ffn.rectified else active
        ffn = [Read("dot", neurons.gate.rows, active), Read("axpy", sites["down"].rows, later)]
        if neurons.up:
            ffn.append(Read("dot", neurons.up.rows, later))
        predictor = neurons.predictor if predicted < 1 else None
    else:
        after = float(fired.mean()) if spec.ffn.rectified else 1.0  # the activation
        ffn = [read(site.name, 1.0 if site.normed else after) for site in spec.ffn.sites]
    scoring: tuple[Read, ...] = ()
    if predictor:  # about half of a ReLU's units are zero, and their rows go unread
        second = Read("axpy", predictor.second.rows, 0.5 if predictor.relu else 1)
        scoring = Read("axpy", predictor.first.rows), second
    attention = tuple(read(site.name) for site in spec.mixer.sites)
    return LayerDemand(spec, weights, attention, scoring, tuple(ffn), fired, rates is not None)


def _routed_layer(
    spec: LayerSpec, weights: LayerWeights, setting: float, rates: np.ndarray | None
) -> LayerDemand:
    assert isinstance(spec.ffn, ExpertsSpec) and weights.experts
    experts, picks = spec.ffn.routing.experts, spec.ffn.routing.picks
    fired = with_mean(np.ones(experts) if rates is None else rates, picks / experts)
    resident = tuple(_read(weights.sites[site.name], setting) for site in spec.sites)
    ffn = tuple(
        _read(site, setting)._replace(times=picks, copies=experts)
        for site in weights.experts.each[0]
    )
    routers = weights.experts.router, weights.experts.shared_gate
    router = tuple(Read("dot", found.rows) for found in routers if found)
    return LayerDemand(spec, weights, resident, (), ffn, fired, rates is not None, router)


def _read(site: Site, setting: float, chance: float = 1.0) -> Read:
    threshold, share = site.fine_at(setting)
    chance = min(chance, 1 - (site.share_at(setting) or 0))
    return Read("axpy", site.rows, chance, share if threshold else None)


def _with_thresholds(demand: Demand, sparsity: float) -> Demand:
    """Spreads what neurons leave of the sparsity evenly over the sites that have thresholds."""
    thinned = {
        site.rows
        for layer in demand.layers
        for name, site in layer.weights.sites.items()
        if site.thresholds.any() and not (name == "down" and layer.weights.neurons)
    }
    thinned |= {read.rows for layer in demand.layers if layer.routed for read in layer.ffn}
    reads = [read for layer in demand.layers for read in layer.attention + layer.ffn]
    open_to = sum(read.share * read.weights for read in reads if read.rows in thinned)
    missing = (sparsity - demand.skipped) * sum(read.weights for read in reads)
    if missing <= 0 or not open_to:
        return demand
    kept = max(0, 1 - missing / open_to)

    def thin(part: tuple[Read, ...]) -> tuple[Read, ...]:
        return tuple(r._replace(chance=kept * r.chance) if r.rows in thinned else r for r in part)

    layers = (replace(d, attention=thin(d.attention), ffn=thin(d.ffn)) for d in demand.layers)
    return replace(demand, layers=tuple(layers))
