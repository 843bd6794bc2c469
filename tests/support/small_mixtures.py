"""Small synthetic mixtures of experts."""

from dataclasses import replace

from benchmarks.common.synthetic_mixtures import SyntheticMixture, mixture_config, with_layers
from hotcold.offline.recipe import make_recipe
from hotcold.parts.common.specs import ExpertsSpec, NeuronSpec, Routing
from hotcold.parts.ffn import FfnSpec
from hotcold.parts.mixture import MixtureSpec

PLAIN = mixture_config(width=96, layers=2, experts=12, picks=3, neurons=72)
ATTENTION, PLAIN_MIXTURE = PLAIN.layer_specs[0].parts
FFN = FfnSpec(NeuronSpec(96, 216, "silu"))
# Sigmoid scores that are scaled, and a shared expert behind a gate.
FULL_MIXTURE = MixtureSpec(
    width=96,
    experts=ExpertsSpec(
        NeuronSpec(96, 72, "silu"), Routing(12, 3, "sigmoid", renormalize=False, scale=1.5)
    ),
    shared=NeuronSpec(96, 40, "silu"),
    shared_gate=True,
)
EVERY_OPTION = with_layers(PLAIN, [(ATTENTION, FFN), *[(ATTENTION, FULL_MIXTURE)] * 2])


def small_mixture(config=PLAIN, weights="q4", head_norms=False, **options):
    """With `head_norms`, the model's config is not the one given."""
    if head_norms:
        config = config.changed(lambda part: replace(part, qk_norms="head") if part.kv else part)
    return SyntheticMixture(config, recipe=make_recipe(weights), **options)
