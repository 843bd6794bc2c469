"""Small synthetic mixtures of experts."""

from dataclasses import replace

from benchmarks.common.synthetic_mixtures import SyntheticMixture, mixture_config
from hotcold.config import Mixture
from hotcold.offline.recipe import make_recipe
from hotcold.parts.common.specs import Routing

PLAIN = mixture_config(width=96, layers=2, experts=12, picks=3, neurons=72)
# A dense first layer, sigmoid scores that are scaled, and a shared expert behind a gate.
EVERY_OPTION = replace(
    PLAIN,
    layers=3,
    mixture=Mixture(
        Routing(12, 3, "sigmoid", renormalize=False, scale=1.5),
        neurons=72,
        shared_neurons=40,
        shared_gate=True,
        dense_layers=(0,),
    ),
)


def small_mixture(config=PLAIN, weights="q4", **options):
    return SyntheticMixture(config, recipe=make_recipe(weights), **options)
