"""The most text that a job carries through the layers, which its time and its memory follow."""

from typing import NamedTuple

from hotcold.offline.calibrate import runs_packed
from hotcold.offline.job import Job
from hotcold.offline.quality.levels import FEW_LEVELS, LEVELS
from hotcold.offline.quantizing.quantize import COMPENSATED_BELOW
from hotcold.offline.text import corpus, more_text

_MORE_LEVELS = 2  # that some recipes measure


class Workload(NamedTuple):
    fit: int  # tokens, with those that are generated
    generated: int
    checked: int  # tokens
    levels: int
    compensated: bool
    runs_packed: bool  # whether the text to fit on meets packed sites, in one batch

    @property
    def measured(self) -> int:
        """The tokens that meet the packed layers: each prompt once, and the rest at each level."""
        return self.checked // 2 * (1 + self.levels)


def workload(job: Job) -> Workload:
    config, recipe, by_neuron = job.config, job.recipe, job.by_neuron
    fit, checked = corpus.most_tokens(recipe.effort, by_neuron)
    bits = min(config.split_bits(recipe.bits, job.kept_experts))
    compensated, generated = bits < COMPENSATED_BELOW[recipe.effort], 0
    if recipe.effort == "full" and (by_neuron or compensated):
        wanted = more_text.tokens_wanted(config, by_neuron)
        fit, generated = max(fit, wanted), max(0, wanted - corpus.USUAL_TOKENS)
    few = recipe.weights == "trellis" and not config.routed and not by_neuron
    levels = len(FEW_LEVELS) if few else len(LEVELS) + _MORE_LEVELS * (recipe.bits >= 5)
    packed = runs_packed(config, recipe, by_neuron)
    return Workload(fit, generated, checked, levels + by_neuron, compensated, packed)
