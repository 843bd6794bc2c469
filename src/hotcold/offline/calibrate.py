"""One layer after another: profile, fit the selectors, and quantize."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hotcold.backends.cpu import CpuBackend
from hotcold.backends.reference_gradients import has_gradients
from hotcold.formats.manifest import Recipe
from hotcold.offline.experts import pack_experts
from hotcold.offline.profiling.layerwise import States
from hotcold.offline.profiling.profile import RESIDUAL, ROUTED, Recording, profile_site, record
from hotcold.offline.quantizing.neurons import quantize_neurons
from hotcold.offline.quantizing.quantize import centre_site, quantize_site, quantize_table
from hotcold.offline.resume import Arrays, Resume
from hotcold.offline.selectors import recall
from hotcold.offline.selectors.predictors.problem import Fitted, Problem
from hotcold.offline.selectors.predictors.sizing import fit_predictor
from hotcold.offline.selectors.thresholds import fit_fine, fit_thresholds, site_shares
from hotcold.offline.survey.allotment import Allotment, allot
from hotcold.offline.survey.sensitivity import survey
from hotcold.offline.text.corpus import Window
from hotcold.parts.common.specs import NeuronSpec, SiteSpec
from hotcold.parts.common.weights import SETTINGS, LayerWeights, Predictor, Site
from hotcold.rows.encode import exact_rows
from hotcold.sources.protocol import SourceModel, StoredModel

HELD_OUT = 5  # every fifth window sizes a predictor and sets its thresholds, and does not train it
_PREDICTOR_SHARE = 0.1  # of the model's parameters


class Selectors(NamedTuple):
    """Which ones a file gets."""

    thresholds: bool
    neurons: bool  # whether FFNs are stored by neuron
    own: Callable[[int], Predictor | None] | None  # a layer's predictor, if none is to be fitted

    @property
    def fits_predictors(self) -> bool:
        return self.neurons and not self.own


class PackedLayer(NamedTuple):
    weights: LayerWeights
    shares: np.ndarray  # of its weights, skipped at each of SETTINGS
    order: np.ndarray  # the source's number for each neuron


class Calibration:
    def __init__(
        self,
        model: SourceModel,
        recipe: Recipe,
        selectors: Selectors,
        windows: Sequence[Window],
        generated: Sequence[Window],
        threads: int,
        resume: Resume,
    ) -> None:
        """`generated` windows only train predictors and compensate for rounding."""
        self._model, self._recipe, self._selectors = model, recipe, selectors
        self._config = config = model.config
        self._resume, self.cpu = resume, CpuBackend(threads)
        outer = model.outer()
        self._states = States(config, outer, windows)
        self._generated = States(config, outer, generated) if generated else None
        self._budget = _PREDICTOR_SHARE * config.parameters  # what one layer leaves, the rest get
        self.tokens = len(self._states.hidden)
        self.by_neuron = selectors.neurons
        self._allotments: dict[tuple[int, str], Allotment] = {}
        # Predictors set their own shares, and they are fitted only as their layers are packed.
        surveyed = recipe.effort == "full" and selectors.thresholds and not selectors.neurons
        surveyed = surveyed and all(map(has_gradients, config.layer_specs))
        self.survey_steps = 2 * config.layers if surveyed else 0
        self.ffn_inputs = ("gate_up", RESIDUAL) if selectors.own else ("gate_up",)

    def survey(self, advance: Callable[[], None]) -> None:
        """Before the first layer is packed. Calls `advance` `survey_steps` times."""
        if self.survey_steps:
            sites = survey(self._model, self._states.windows, advance)
            self._allotments = allot(self._config, sites, self._recipe)

    def hidden(self) -> np.ndarray:
        """What the last packed layer's source gave, for all but each window's first token."""
        return np.asarray(self._states.hidden[self._states.positions > 0])

    def pack(self, index: int, source: LayerWeights) -> PackedLayer:
        layer = self._config.layer_specs[index]
        by_neuron = layer.neurons if self._selectors.neurons else None
        by_input = layer.fixed_sites if by_neuron else layer.sites
        wanted = {site.name for site in layer.sites}
        seen = record(
            self._model, index, source, self._states, {*wanted, *self.ffn_inputs, *ROUTED}
        )
        more = None
        if self._generated:
            wanted = {*(site.name for site in by_input), "gate_up", *ROUTED}
            more = record(self._model, index, source, self._generated, wanted)
        stored = None
        if isinstance(self._model, StoredModel) and self._selectors.neurons:
            stored = self._model.stored(index)

        sites, skipped = {}, np.zeros(len(SETTINGS))
        for spec in by_input:
            original = source.sites[spec.name]
            kept = stored.sites[spec.name] if stored else None
            sites[spec.name], shares = self._pack_site(index, spec, original, kept, seen, more)
            skipped += shares * spec.weights
        weights, order = replace(source, sites=sites), np.arange(len(seen.counts))
        if by_neuron:
            ffn, shares, order = self._by_neuron(index, by_neuron, source, stored, seen, more)
            weights = replace(ffn, sites={**sites, **ffn.sites})
            skipped += shares * by_neuron.weights
        if layer.experts and source.experts:
            planned = site_shares(layer) if self._selectors.thresholds else None
            passes = [seen, more] if more else [seen]
            experts, in_experts = pack_experts(
                layer.experts, source.experts, passes, self._recipe, planned
            )
            weights = replace(weights, experts=experts)
            skipped += in_experts
        weights = replace(
            weights,
            matrices={name: exact_rows(rows.decode()) for name, rows in source.matrices.items()},
            tables={name: quantize_table(t, self._recipe) for name, t in source.tables.items()},
            counts=np.concatenate([seen.counts[order], seen.counts[len(order) :]]),
        )
        return PackedLayer(weights, skipped / layer.weights, order)

    def _pack_site(
        self,
        index: int,
        spec: SiteSpec,
        source: Site,
        stored: Site | None,
        seen: Recording,
        more: Recording | None,
    ) -> tuple[Site, np.ndarray]:
        """And the share of its rows skipped at each of SETTINGS. It uses up the site's inputs."""
        recipe, layer = self._recipe, self._config.layer_specs[index]
        x, allotted = seen.inputs.pop(spec.name), self._allotments.get((index, spec.name))
        samples = [x] if recipe.effort == "full" else []
        if more:
            samples.append(more.inputs.pop(spec.name))
        profile, thresholded = profile_site(source, x, seen.later), self._selectors.thresholds
        if stored and stored.rows.published:  # quantizing it again would only add error
            site = centre_site(stored, source, profile)
        else:
            site = quantize_site(source, profile, recipe, thresholded, allotted, samples)
        if not thresholded:
            return site, np.zeros(len(SETTINGS))

        wanted = allotted.shares if allotted else site_shares(layer)[spec.name]
        rectified = self._config.rectified and spec.name == "down"
        thresholds, shares = fit_thresholds(profile.scores, wanted, rectified)
        stated = shares.astype(np.float32) if allotted else None
        site = replace(site, thresholds=thresholds, shares=stated)
        if site.rows.refined:
            site = replace(site, fine=fit_fine(site, x[np.flatnonzero(seen.later)[::16]]))
        return site, shares

    def _by_neuron(
        self,
        index: int,
        spec: NeuronSpec,
        source: LayerWeights,
        stored: LayerWeights | None,
        seen: Recording,
        more: Recording | None,
    ) -> PackedLayer:
        """Only the result's FFN is packed, and its shares are the FFN's."""
        own = self._selectors.own
        held_out = seen.later & (seen.windows % HELD_OUT == 1)
        predictor, resting = own and own(index), np.zeros(spec.count, np.float32)
        if not own and (fitted := self._fit(index, spec, source, seen, more, held_out)):
            first = Site.unquantized(fitted.first, fitted.first_bias)
            second = Site.unquantized(fitted.second, fitted.second_bias)
            predictor, resting = (
                Predictor(first, second, fitted.relu, True, SETTINGS),
                fitted.resting,
            )
        if stored and stored.neurons and stored.neurons.gate.rows.published:
            neurons, down, order = stored.neurons, stored.sites["down"], np.arange(len(resting))
        else:
            packed = quantize_neurons(spec, source, seen, self._recipe, predictor, resting)
            neurons, down, order = packed
        predictor = neurons.predictor
        outcomes = recall.observe(self.cpu, spec, source, order, predictor, seen, held_out)
        if predictor and not own:
            thresholds = recall.fit_predictor_thresholds(spec, outcomes)
            predictor = replace(predictor, thresholds=thresholds)
        weights = replace(
            source, sites={"down": down}, neurons=replace(neurons, predictor=predictor)
        )
        return PackedLayer(weights, recall.rows_skipped(spec, outcomes, predictor), order)

    def _fit(
        self,
        index: int,
        spec: NeuronSpec,
        source: LayerWeights,
        seen: Recording,
        more: Recording | None,
        held_out: np.ndarray,
    ) -> Fitted | None:
        config, effort, x = self._config, self._recipe.effort, seen.inputs["gate_up"]
        train = x[seen.later & ~held_out]
        if more:
            train = np.concatenate([train, more.inputs["gate_up"][more.later]])
        first, down = source.sites["gate_up"], source.sites["down"].rows.decode()
        norms = np.sqrt(np.einsum("rc,rc->r", down, down))
        problem = Problem(spec, first.rows.decode().T, first.bias, norms, train, x[held_out])
        per_unit = spec.width + spec.count
        ffns_left = sum(1 for layer in config.layer_specs[index:] if layer.neurons)
        most_width = int(self._budget / ffns_left / per_unit)

        def fit() -> Arrays:
            fitted = fit_predictor(problem, effort, most_width, self.cpu.threads)
            return {k: np.atleast_1d(v) for k, v in fitted._asdict().items()} if fitted else {}

        arrays = dict(self._resume.kept(f"predictor-{index}", fit) if effort == "full" else fit())
        if not arrays:
            return None
        self._budget -= len(arrays["first"]) * per_unit
        return Fitted(relu=bool(arrays.pop("relu")[0]), **arrays)
