"""What a packed file says about itself: its origin, its settings and what was measured."""

import json
import sys
from collections.abc import Container
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np

from hotcold.config import ModelConfig
from hotcold.errors import InputError, check_number
from hotcold.parts.common.specs import check_fields
from hotcold.parts.common.weights import SETTINGS
from hotcold.parts.stored import layers_from_json, layers_to_json
from hotcold.parts.version_2 import layers_of_version_2

AUTO_KL = 0.04  # nats that "auto" may at most add to the dense packed model's KL
SAMPLING_RANGES = {
    "temperature": (0, 100),
    "top_k": (0, 2**31),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repeat_penalty": (0.01, 100),
}
_LONGEST_TEXT = 4096  # characters, as in a path
_MOST_KL = 1e39  # more than the distance of any two float32 logits. Rounding can leave KL below 0


@dataclass(frozen=True)
class Recipe:
    """The settings of `prepare` that change the file."""

    weights: str
    bits: float
    effort: str
    text: str | None  # a hash of the user's calibration text
    selector: str = "auto"
    activation: str | None = None  # in place of the checkpoint's
    predictors: str | None = None  # the name and revision of those that the user brought
    calibrate: bool = False
    hot_weights: str | None = None  # the format of second copies of the hottest neurons


@dataclass(frozen=True)
class SamplingDefaults:
    """What the model's makers recommend. None where they are silent."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None


@dataclass(frozen=True)
class Quality:
    """How one sparsity level compares with the source model."""

    sparsity: float
    skipped: float  # the share of block weights that it did skip
    kl: float  # nats
    top1: float  # the share of tokens with the same likeliest successor
    perplexity: float
    setting: float = 0  # of the selectors
    neurons_skipped: float = 0  # the share that predictors ruled out


@dataclass(frozen=True)
class Prediction:
    """How one predictor did on held-out text, as shares of all (token, neuron) pairs."""

    fired: float
    predicted: float
    both: float

    @property
    def recall(self) -> float:
        return self.both / self.fired if self.fired else 1

    @property
    def precision(self) -> float:
        return self.both / self.predicted if self.predicted else 1

    @property
    def accuracy(self) -> float:
        return 1 - self.fired - self.predicted + 2 * self.both


@dataclass(frozen=True)
class Manifest:
    source: str  # a Hub id or a path
    revision: str
    recipe: Recipe
    config: ModelConfig
    levels: tuple[Quality, ...] = ()  # in rising order, from sparsity 0; none if unmeasured
    shares: tuple[float, ...] = ()  # of block weights skipped at each of SETTINGS, if known
    profiled_tokens: int = 0  # behind the layers' firing counts; 0 if unknown
    predictions: tuple[Prediction | None, ...] = ()  # one a layer, if any was measured
    own_predictors: bool = False  # they came with the model, and keep their own threshold
    hot_kl: float | None = None  # at sparsity 0, with every 16-bit copy of a hot neuron in use
    sampling: SamplingDefaults = SamplingDefaults()
    auto: float | None = None  # the level that `prepare` chose, where it weighed speed too

    @property
    def auto_sparsity(self) -> float | None:
        """None for a file that runs on its own predictors, unmeasured."""
        if not self.levels:
            return None
        if self.auto is not None:
            return self.auto
        # Predictors that rule nothing out have no level of their own.
        base = self.levels[1] if self.own_predictors and self.levels[1:] else self.levels[0]
        limit = base.kl + AUTO_KL
        return max(level.sparsity for level in self.levels if level.kl <= limit)

    def setting(self, sparsity: float | None) -> float:
        """The selectors' setting that skips this share of block weights."""
        if sparsity is None:
            return float(SETTINGS[1])
        if sparsity == 0:
            return 0
        for level in self.levels:
            if level.sparsity == sparsity:
                return level.setting
        if not self.shares:
            raise InputError(
                f"{self.source} runs on its own predictors, so sparsity is auto or 0; "
                "`prepare --calibrate` adds other levels"
            )
        if self.own_predictors and sparsity < self.shares[1]:  # they are on or off
            raise InputError(
                f"this model's own predictors alone give a sparsity of {self.shares[1]:.3f}: "
                f"use 0, or that much at least, not {sparsity}"
            )
        if sparsity > self.shares[-1] + 1e-9:
            most = np.floor(100 * self.shares[-1]) / 100
            raise InputError(f"this model's selectors reach a sparsity of {most:g}, not {sparsity}")
        return float(np.interp(sparsity, self.shares, SETTINGS))

    def to_json(self) -> str:
        config = {field.name: getattr(self.config, field.name) for field in fields(self.config)}
        config["layer_specs"] = layers_to_json(self.config.layer_specs)
        return json.dumps(asdict(self) | {"config": config})

    @classmethod
    def from_json(cls, text: str, tensors: Container[str] = ()) -> "Manifest":
        """A file of version 1 or 2 also needs the names of its `tensors`."""
        stored = _with_tuples(json.loads(text))
        stored["recipe"] = Recipe(**stored["recipe"])
        stored["config"] = _config(_with_tuples(stored["config"]), tensors)
        stored["levels"] = tuple(Quality(**level) for level in stored["levels"])
        stored["predictions"] = tuple(
            None if each is None else Prediction(**each) for each in stored["predictions"]
        )
        stored["sampling"] = SamplingDefaults(**stored.get("sampling", {}))  # not in version 1
        manifest = cls(**stored)
        _check(manifest)
        return manifest


def _check(manifest: Manifest) -> None:
    """What a file says is printed, compared and planned by, so it must be in its range."""
    recipe = manifest.recipe
    check_fields(recipe)
    check_number("bits", recipe.bits, 0, 32)
    for text in (manifest.source, manifest.revision, *(str(v) for v in vars(recipe).values())):
        if type(text) is not str or len(text) > _LONGEST_TEXT:
            raise ValueError(f"{text!r:.60} is not a short text")
    if type(manifest.own_predictors) is not bool:
        raise ValueError("own_predictors is neither true nor false")
    check_number("profiled_tokens", manifest.profiled_tokens, 0, 2**63 - 1, whole=True)
    for name, value in vars(manifest.sampling).items():
        if value is not None:
            check_number(name, value, *SAMPLING_RANGES[name], whole=name == "top_k")
    _check_measurements(manifest)
    manifest.setting(manifest.auto_sparsity)


def _check_measurements(manifest: Manifest) -> None:
    levels, predictions = manifest.levels, manifest.predictions
    if type(manifest.shares) is not tuple or len(manifest.shares) not in (0, len(SETTINGS)):
        raise ValueError("there is not one share for each setting")
    if len(predictions) not in (0, manifest.config.layers) or len(levels) > 2 * len(SETTINGS):
        raise ValueError("there is a wrong number of predictions or levels")
    if levels and predictions and not (manifest.shares or manifest.own_predictors):
        raise ValueError("predictors were fitted, but their shares are missing")
    shares = [*manifest.shares, *([] if manifest.auto is None else [manifest.auto])]
    for level in levels:
        shares += level.sparsity, level.skipped, level.top1, level.setting, level.neurons_skipped
        check_number("a KL", level.kl, -1, _MOST_KL)
        check_number("a perplexity", level.perplexity, 0, sys.float_info.max)
    for prediction in predictions:
        shares += [] if prediction is None else vars(prediction).values()
    for share in shares:
        check_number("a share", share, 0, 1)
    if manifest.hot_kl is not None:
        check_number("a KL", manifest.hot_kl, -1, _MOST_KL)


def _config(stored: dict[str, Any], tensors: Container[str]) -> ModelConfig:
    if "layer_specs" in stored:
        stored["layer_specs"] = layers_from_json(stored["layer_specs"])
        return ModelConfig(**stored)
    stored["layer_specs"] = layers_of_version_2(stored, tensors)
    return ModelConfig(**{field.name: stored[field.name] for field in fields(ModelConfig)})


def _with_tuples(stored: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if type(value) is list else value for name, value in stored.items()}
