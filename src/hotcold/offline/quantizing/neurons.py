"""An FFN stored by neuron, with its predictor quantized and its hottest rows kept at 16 bits."""

from dataclasses import replace

import numpy as np

from hotcold.formats.manifest import Recipe
from hotcold.offline.profiling.profile import RESIDUAL, Recording, SiteProfile, profile_site
from hotcold.offline.profiling.skew import hottest
from hotcold.offline.quantizing.quantize import encode, quantize_site, row_widths
from hotcold.parts.common.specs import NeuronSpec
from hotcold.parts.common.weights import HotRows, LayerWeights, Neurons, Predictor, Projection, Site
from hotcold.rows.base import Rows
from hotcold.rows.encode import exact_rows
from hotcold.rows.widths import Widths

_PROFILED_TOKENS = 4096  # enough to centre and order a predictor's rows
# A shorter row leaves a trellis too few steps to go round, and gets even levels of so many bits.
_LEAST_TRELLIS_LENGTH, _SHORT_ROW_BITS = 256, 6


def quantize_neurons(
    spec: NeuronSpec,
    source: LayerWeights,
    seen: Recording,
    recipe: Recipe,
    predictor: Predictor | None,
    resting: np.ndarray,
) -> tuple[Neurons, Site, np.ndarray]:
    """The neurons, their `down` site, and the source's number for each of them."""
    profile = profile_site(source.sites["down"], seen.inputs["down"], resting)
    widths = row_widths(profile.importance, recipe)  # a neuron has one, in all of its rows
    down = quantize_site(source.sites["down"], profile, recipe, widths=widths)
    order = down.order  # the neurons are stored in it, so the site's inputs then are too
    down = replace(down, order=np.arange(len(order), dtype=np.int32), norms=np.ones_like(resting))

    first, x = source.sites["gate_up"], seen.inputs["gate_up"]
    matrix, sizes = first.rows.decode().T, np.sqrt(np.einsum("tc,tc->c", x, x) / len(x))
    halves = [slice(at, at + spec.count) for at in range(0, len(matrix), spec.count)]
    gate, *up = (
        Projection(
            encode(matrix[half], recipe, widths, order, inputs=sizes), first.bias[half][order]
        )
        for half in halves
    )

    hot = None
    if recipe.hot_weights:
        chosen = hottest(seen.counts[order])
        exact, *more = (exact_rows(matrix[half][order[chosen]]) for half in halves)
        rows = exact_rows(source.sites["down"].rows.decode(order[chosen]))
        hot = HotRows(chosen, exact, more[0] if more else None, rows)
    if predictor:
        inputs = x if predictor.normed else seen.inputs[RESIDUAL]
        predictor = _quantize_predictor(predictor, inputs[seen.later], order, recipe)
    return Neurons(gate, up[0] if up else None, predictor, hot), down, order


def with_hot_rows(layer: LayerWeights) -> LayerWeights:
    """In f16 rows, the values that the layer has once the GPU holds all of its 16-bit copies."""
    neurons = layer.neurons
    if not (neurons and (hot := neurons.hot)):
        return layer

    def mixed(cold: Rows, exact: Rows) -> Rows:
        values = cold.decode()
        values[hot.neurons] = exact.decode()
        return exact_rows(values)

    gate = neurons.gate._replace(rows=mixed(neurons.gate.rows, hot.gate))
    up = neurons.up
    if up and hot.up:
        up = up._replace(rows=mixed(up.rows, hot.up))
    down = replace(layer.sites["down"], rows=mixed(layer.sites["down"].rows, hot.down))
    return replace(layer, sites={**layer.sites, "down": down}, neurons=Neurons(gate, up, None))


def quantize_factor(source: Site, profile: SiteProfile, recipe: Recipe) -> Site:
    """One of a predictor's two matrices, whose rows may be very short."""
    short = source.rows.length < _LEAST_TRELLIS_LENGTH and recipe.bits < _SHORT_ROW_BITS + 1
    widths = Widths.alike(source.rows.count, _SHORT_ROW_BITS) if short else None
    return quantize_site(source, profile, recipe, widths=widths)


def _quantize_predictor(
    predictor: Predictor, x: np.ndarray, order: np.ndarray, recipe: Recipe
) -> Predictor:
    first, second = predictor.first, predictor.second
    second = Site.unquantized(second.rows.decode().T[order], second.bias[order])
    x = x[:: max(1, len(x) // _PROFILED_TOKENS)]
    hidden, centre = x @ first.rows.decode() + first.bias, None
    if predictor.relu:  # a unit that is often zero stays uncentred, so that its row goes unread
        np.maximum(hidden, 0, out=hidden)
        centre = np.median(hidden, axis=0) * ((hidden == 0).mean(axis=0) < 0.2)
    centred = profile_site(second, hidden, centre=centre)
    return replace(
        predictor,
        first=quantize_factor(first, profile_site(first, x), recipe),
        second=quantize_factor(second, centred, recipe),
    )
