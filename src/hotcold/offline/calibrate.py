"""One layer after another: profile, fit the selectors, and quantize."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hotcold.backends.cpu import CpuBackend
from hotcold.config import ModelConfig
from hotcold.formats.manifest import Recipe
from hotcold.offline.experts import pack_experts
from hotcold.offline.profiling import profile
from hotcold.offline.profiling.layerwise import States
from hotcold.offline.quantizing.neurons import quantize_neurons
from hotcold.offline.quantizing.quantize import centre_site, quantize_site, quantize_table
from hotcold.offline.recipe import PREDICTOR_SHARE
from hotcold.offline.resume import Arrays, Resume
from hotcold.offline.selectors import recall
from hotcold.offline.selectors.predictors.problem import Fitted, Problem
from hotcold.offline.selectors.predictors.sizing import fit_predictor
from hotcold.offline.selectors.thresholds import fit_fine, fit_thresholds, site_shares
from hotcold.offline.spill import Spill
from hotcold.offline.text.corpus import Window
from hotcold.parts.common.specs import NeuronSpec
from hotcold.parts.common.weights import SETTINGS, Cutoff, LayerWeights, Predictor, Site
from hotcold.rows.encode import byte_rows, exact_rows
from hotcold.rows.widths import keeps_published
from hotcold.sources.protocol import SourceModel, StoredModel

HELD_OUT = 5  # every fifth window sizes a predictor and sets its thresholds, and does not train it


class Selectors(NamedTuple):
    """Which ones a file gets."""

    thresholds: bool
    neurons: bool = False  # whether FFNs are stored by neuron
    own: Callable[[int], Predictor | None] | None = None  # a layer's, if none is to be fitted

    @property
    def fits_predictors(self) -> bool:
        return self.neurons and not self.own


def runs_packed(config: ModelConfig, recipe: Recipe, by_neuron: bool) -> bool:
    """Whether each site is packed when the text reaches it, and the text goes on through the packed
    rows. Those are faster than the source's, but all of the text must then be one batch. A mixture
    would gain little, and its rounding would change the picks."""
    quick = recipe.weights == "trellis" and recipe.effort == "quick"
    return quick and not by_neuron and not config.routed


class PackedLayer(NamedTuple):
    weights: LayerWeights
    skipped: np.ndarray  # the number of its weights that a token skips at each of SETTINGS
    order: np.ndarray  # the source's number for each neuron


class _Recorded(NamedTuple):
    """A layer of the source, and what met it."""

    number: int
    source: LayerWeights
    stored: LayerWeights | None  # the same in the source's own rows, if those may be kept
    seen: profile.Recording
    generated: list[profile.Recording]  # one, if there is generated text


class Calibration:
    def __init__(
        self,
        model: SourceModel,
        recipe: Recipe,
        selectors: Selectors,
        windows: Sequence[Window],
        *,
        generated: Sequence[Window] = (),
        threads: int,
        resume: Resume,
    ) -> None:
        """`generated` windows only train predictors and compensate for rounding."""
        self.model, self.selectors = model, selectors
        self._config = config = model.config
        self._table_recipe, self._keeps_experts = recipe, keeps_published(recipe.bits)
        self._recipe, self._expert_recipe = (
            replace(recipe, bits=bits) for bits in config.split_bits(recipe.bits)
        )
        self._resume, self.cpu = resume, CpuBackend(threads)
        outer = model.outer()
        self.states = States(config, outer, windows)
        self._generated = [States(config, outer, generated)] if generated else []
        # These two are all that one layer hands on to the next, so resuming restores them.
        self.carried = [self.states, *self._generated]
        self.budget = PREDICTOR_SHARE * config.parameters  # what one layer leaves, the rest get
        self.ffn_inputs = ("gate_up", profile.RESIDUAL) if selectors.own else ("gate_up",)

    def pack(self, index: int, source: LayerWeights) -> PackedLayer:
        model, spec = self.model, self._config.layer_specs[index]
        by_neuron = spec.neurons if self.selectors.neurons else None
        stored = None
        if isinstance(model, StoredModel) and self.selectors.neurons:
            stored = model.stored(index)
        planned = site_shares(spec) if self.selectors.thresholds else {}
        sites, skipped = {}, np.zeros(len(SETTINGS))

        def pack_site(name: str, samples: list[np.ndarray]) -> None:
            kept = stored.sites[name] if stored else None
            sites[name], shares = self._pack_site(
                name, source.sites[name], kept, samples, planned.get(name)
            )
            skipped[:] += shares * spec.site(name).weights

        def pack_and_run(name: str, x: np.ndarray) -> np.ndarray:
            pack_site(name, [x])
            dense = self.cpu.flags(len(x), False)
            return self.cpu.project(self.cpu.load_site(sites[name]), x, Cutoff(0), dense)

        by_input = [site.name for site in (spec.fixed_sites if by_neuron else spec.sites)]
        if runs_packed(self._config, self._recipe, self.selectors.neurons):
            seen = profile.record(model, index, source, self.states, (), pack_and_run)
            generated = []
        else:
            wanted = {*by_input, "gate_up", *profile.ROUTED}
            of_ffn = {*self.ffn_inputs, "down"}
            seen = profile.record(model, index, source, self.states, wanted | of_ffn)
            generated = [profile.record(model, index, source, s, wanted) for s in self._generated]
            for name in by_input:
                pack_site(name, [each.inputs.pop(name) for each in (seen, *generated)])
        sites = {name: sites[name] for name in by_input}  # not in the order in which they ran
        layer = _Recorded(index, source, stored, seen, generated)
        weights, order = source, np.arange(len(seen.counts))
        if by_neuron:
            weights, in_neurons, order = self._pack_neurons(layer, by_neuron)
            sites["down"] = weights.sites["down"]
            skipped += in_neurons
        if spec.experts and source.experts:
            passes = [seen, *generated]
            given = source.experts if self._keeps_experts else replace(source.experts, stored=None)
            spill = Spill(self._resume)
            experts, in_experts = pack_experts(
                spec.experts, given, passes, self._expert_recipe, planned, spill
            )
            weights = replace(weights, experts=experts)
            skipped += in_experts
        in_bytes = () if self._recipe.weights == "f16" else spec.byte_matrices
        weights = replace(
            weights,
            sites=sites,
            matrices={
                name: (byte_rows if name in in_bytes else exact_rows)(rows.decode())
                for name, rows in source.matrices.items()
            },
            tables={
                name: quantize_table(rows, self._table_recipe)
                for name, rows in source.tables.items()
            },
            counts=np.concatenate([seen.counts[order], seen.counts[len(order) :]]),
        )
        return PackedLayer(weights, skipped, order)

    def _pack_site(
        self,
        name: str,
        source: Site,
        stored: Site | None,
        samples: list[np.ndarray],
        planned: np.ndarray | None,
    ) -> tuple[Site, np.ndarray]:
        """And the share of its rows skipped at each of SETTINGS, which `planned` has for a site
        with thresholds. The first of the `samples` of its inputs is that of `states`."""
        recipe, later = self._recipe, self.states.positions > 0
        x, rectified = samples[0], self._config.rectified and name == "down"
        found = profile.profile_site(source, x, profile.centres(x, rectified))
        if stored and stored.rows.published:
            site = centre_site(stored, source, found)
        else:
            thresholded = planned is not None
            site = quantize_site(source, found, recipe, thresholded=thresholded, inputs=samples)
        if planned is None:
            return site, np.zeros(len(SETTINGS))

        scores = profile.sorted_scores(found, x, later)
        thresholds, shares = fit_thresholds(scores, planned, rectified)
        stated = shares.astype(np.float32) if rectified else None
        site = replace(site, thresholds=thresholds, shares=stated)
        if site.rows.refined:
            site = replace(site, fine=fit_fine(site, x[np.flatnonzero(later)[::16]]))
        return site, shares

    def _pack_neurons(self, layer: _Recorded, spec: NeuronSpec) -> PackedLayer:
        """Only the result's neurons and its `down` site are packed, and count as skipped."""
        source, stored, seen, own = layer.source, layer.stored, layer.seen, self.selectors.own
        held_out = seen.later & (seen.windows % HELD_OUT == 1)
        predictor, resting = own and own(layer.number), np.zeros(spec.count, np.float32)
        if not own and (fitted := self._fit(layer, spec, held_out)):
            predictor, resting = fitted.predictor(), fitted.resting
        if stored and stored.neurons and stored.neurons.gate.rows.published:
            neurons, down, order = stored.neurons, stored.sites["down"], np.arange(spec.count)
        else:
            neurons, down, order = quantize_neurons(
                spec, source, seen, self._recipe, predictor, resting
            )
        predictor = neurons.predictor
        outcomes = recall.observe(self.cpu, spec, source, order, predictor, seen, held_out)
        if predictor and not own:
            predictor = replace(predictor, thresholds=outcomes.fit_thresholds())
        neurons = replace(neurons, predictor=predictor)
        weights = replace(source, sites={"down": down}, neurons=neurons)
        return PackedLayer(weights, outcomes.rows_skipped(predictor) * spec.weights, order)

    def _fit(self, layer: _Recorded, spec: NeuronSpec, held_out: np.ndarray) -> Fitted | None:
        effort, x = self._recipe.effort, layer.seen.inputs["gate_up"]
        generated = (seen.inputs["gate_up"][seen.later] for seen in layer.generated)
        train = np.concatenate([x[layer.seen.later & ~held_out], *generated])
        first, down = layer.source.sites["gate_up"], layer.source.sites["down"].rows.decode()
        norms = np.sqrt(np.einsum("rc,rc->r", down, down))
        problem = Problem(spec, first.rows.decode().T, first.bias, norms, train, x[held_out])
        per_unit = spec.width + spec.count
        ffns_left = [later for later in self._config.layer_specs[layer.number :] if later.neurons]
        most_width = int(self.budget / len(ffns_left) / per_unit)

        def fit() -> Arrays:
            fitted = fit_predictor(problem, effort, most_width, self.cpu.threads)
            return {k: np.atleast_1d(v) for k, v in fitted._asdict().items()} if fitted else {}

        name = f"predictor-{layer.number}"
        arrays = dict(self._resume.kept(name, fit) if effort == "full" else fit())
        if not arrays:
            return None
        self.budget -= len(arrays["first"]) * per_unit
        return Fitted(relu=bool(arrays.pop("relu")[0]), **arrays)
