"""From a source model to a packed file: decides what work is needed, and has it done."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from hotcold import store
from hotcold.errors import InputError, ModelError
from hotcold.formats.container import locked
from hotcold.formats.manifest import Manifest, Recipe
from hotcold.formats.packed import SUFFIX, PackedFile
from hotcold.offline.activation import fitting_activation
from hotcold.offline.calibrate import HELD_OUT, Calibration, Selectors
from hotcold.offline.cores import using_cores
from hotcold.offline.job import Job
from hotcold.offline.pack import import_stored, pack_calibrated
from hotcold.offline.quantizing.quantize import COMPENSATED_BELOW
from hotcold.offline.recipe import for_source, make_recipe
from hotcold.offline.resources import check_resources, fitting_bits
from hotcold.offline.resume import Arrays, Resume
from hotcold.offline.selectors.predictors.sizing import require_trainer
from hotcold.offline.text import corpus, more_text
from hotcold.offline.text.user_text import UserText
from hotcold.parts.common.specs import CLAMPED_GLU
from hotcold.progress import say, say_if_slow
from hotcold.sources.opening import open_model
from hotcold.sources.predictors import PredictorRepository
from hotcold.sources.protocol import SourceModel, StoredModel
from hotcold.sources.source import Source
from hotcold.text.tokenizer import Tokenizer

_ROUTED = "{} is a mixture of experts, whose routers are its predictors: {} cannot apply"


class Preparation:
    """Making one checks the source and the settings against each other, and writes nothing.

    Unless the user has `sized` the recipe, its bits follow from the source and the machine.
    """

    def __init__(
        self,
        source: Source,
        recipe: Recipe,
        text: UserText | None,
        predictors: str | None,
        threads: int,
        quiet: bool,
        *,
        sized: bool,
    ) -> None:
        model = open_model(source, recipe.activation)
        self._text, self._threads, self._quiet = text, threads, quiet
        if model.config.routed and (predictors or recipe.hot_weights):
            flag = "--predictors" if predictors else "--hot-weights"
            raise InputError(_ROUTED.format(source.name, flag))
        repository = None if predictors is None else PredictorRepository(predictors, model.config)
        if repository:
            recipe = replace(recipe, predictors=f"{repository.name}@{repository.revision}")
        self._asked, self._sized, self._repository = recipe, sized, repository
        # A model that brings predictors was made for its ReLU, and gpt-oss can have no other GLU.
        self._activation_is_sure = (
            recipe.activation is not None
            or isinstance(model, StoredModel)
            or model.config.masked
            or model.config.activation in (CLAMPED_GLU, None)
        )
        self._plan(model)

    def _plan(self, model: SourceModel) -> None:
        """The selectors follow from the model's activation."""
        self.model, self._selectors = model, _selectors(model, self._asked, self._repository)
        self._unmeasured = bool(self._selectors.own) and not self._asked.calibrate
        self._usual_bits = bits = for_source(getattr(model, "source_bits", 16))
        stored = isinstance(model, StoredModel) and bool(self._selectors.own)
        if stored:
            _refuse_idle_settings(model, self._asked, self._sized)
        if not (stored and (self._unmeasured or _published_format(model))):  # we quantize it
            bits = fitting_bits(model.config, bits, keeps_experts(model))
        self._recipe = self._asked if self._sized else replace(self._asked, bits=bits)
        self._is_default = self._recipe == make_recipe(bits=bits)

    def write(self, output: Path | None) -> Path:
        """To `output`, or else into the cache, unless this source and recipe are there already."""
        source = self.model.source
        path = output or store.path_for(
            source.name, source.revision, self._recipe, self._is_default
        )
        _refuse_to_overwrite(path)
        with (
            locked(path, lambda: self._say(f"Waiting for another process that is writing {path}")),
            using_cores(self._threads),
            np.errstate(all="ignore"),  # overflow surfaces as an error about the logits
        ):
            if _holds(path, source, self._recipe):
                return path
            self._check_before_work(path)
            if not self._correct_activation():
                self._pack(path)
                self._explain_fewer_bits(path)
                return path
        # With other selectors, the file may have another place in the cache. The activation is now
        # sure, so this happens only once.
        return self.write(output)

    @property
    def job(self) -> Job:
        model = self.model
        return Job(
            name=model.source.name,
            config=model.config,
            recipe=self._recipe,
            threads=self._threads,
            usual_bits=self._usual_bits,
            kept_experts=keeps_experts(model),
            by_neuron=self._selectors.neurons,
            imported=isinstance(model, StoredModel) and self._unmeasured,
        )

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self.model.tokenizer_files)

    def _check_before_work(self, path: Path) -> None:
        job = self.job
        if job.config.context < 3 and not job.imported:  # a prompt, a scored token, its successor
            raise ModelError(
                f"{job.name} has a context of {job.config.context} tokens; calibrating needs 3"
            )
        check_resources(job, path.parent, kept_bytes=0)

    def _correct_activation(self) -> bool:
        """Plans anew, and returns True, if the source names another activation than its own."""
        if self._activation_is_sure:
            return False
        self._activation_is_sure = True
        model, named = self.model, self.model.config.activation
        windows, _ = corpus.calibration(
            self._text, self._tokenizer, model.config.context, "quick", predictors=True
        )
        note = f"Preparing {model.source.name} begins with a check of its activation."
        with say_if_slow(note, quiet=self._quiet):
            activation = fitting_activation(model, windows)
        if activation == named:
            return False
        self._say(
            f"{model.source.name} names or implies the activation {named}, but its loss shows "
            f"that it was trained with {activation}, so that is used."
        )
        self._plan(open_model(model.source, activation))
        return True

    def _pack(self, path: Path) -> None:
        model, recipe, selectors = self.model, self._recipe, self._selectors
        source, config, own = model.source, model.config, bool(selectors.own)
        for note in getattr(model, "notes", ()):
            self._say(note)
        if not own and recipe.weights != "f16" and (kind := _published_format(model)):
            self._say(
                f"{source.name} is already quantized ({kind}), and the threshold "
                "selector quantizes it again, which adds error. --calibrate keeps its rows."
            )
        manifest = Manifest(
            source.name,
            source.revision,
            recipe,
            config,
            own_predictors=own,
            sampling=model.sampling,
        )
        tokenizer, unmeasured = self._tokenizer, self._unmeasured
        if isinstance(model, StoredModel) and unmeasured:
            import_stored(model, path, manifest, self._quiet)
            return
        fit, check = corpus.calibration(
            self._text, tokenizer, config.context, recipe.effort, selectors.fits_predictors
        )
        resume, generated = Resume(path, manifest), []
        trains = selectors.fits_predictors
        compensates = recipe.bits < COMPENSATED_BELOW["full"] and not selectors.neurons
        if recipe.effort == "full" and (trains or compensates):
            if trains:
                require_trainer()
            if count := more_text.windows_missing(config, fit, trains):
                kept = resume.kept("text", lambda: self._generate(manifest, fit, count, resume))
                generated = kept["tokens"].tolist()
        calibration = Calibration(
            model, recipe, selectors, fit, generated=generated, threads=self._threads, resume=resume
        )
        pack_calibrated(calibration, path, manifest, [] if unmeasured else check, self._quiet)
        resume.clear()

    def _explain_fewer_bits(self, path: Path) -> None:
        usual, bits = self._usual_bits, self._recipe.bits
        if self._sized or bits == usual:
            return
        levels = PackedFile(path, check=False).manifest.levels
        measured = f", and a KL of {levels[0].kl:.3f} with nothing skipped" if levels else ""
        self._say(
            f"{self.model.source.name} would not fit in this machine's memory at {usual:g} bits, "
            f"so it has {bits:g}{measured}. --bits asks for another size."
        )

    def _generate(
        self, manifest: Manifest, fit: Sequence[corpus.Window], count: int, resume: Resume
    ) -> Arrays:
        """Generating needs the whole model at once, so a plain 4-bit one is packed first."""
        model, recipe, path = self.model, make_recipe("q4"), resume.path(f"draft{SUFFIX}")
        plain, short = Selectors(thresholds=False), [window[:128] for window in fit[:8]]
        calibration = Calibration(model, recipe, plain, short, threads=self._threads, resume=resume)
        pack_calibrated(calibration, path, replace(manifest, recipe=recipe), [], self._quiet)
        seeds = [window for index, window in enumerate(fit) if index % HELD_OUT != 1]
        try:
            draft = PackedFile(path)
            return {"tokens": more_text.generate(draft, seeds, count, self._threads, self._quiet)}
        finally:
            path.unlink()

    def _say(self, message: str) -> None:
        if not self._quiet:
            say(message)


def _selectors(
    model: SourceModel, recipe: Recipe, repository: PredictorRepository | None
) -> Selectors:
    name, stored = model.source.name, isinstance(model, StoredModel)
    ffns = [index for index, spec in enumerate(model.config.layer_specs) if spec.neurons]
    brought = stored or (bool(ffns) and model.predictor(ffns[0]) is not None)
    if repository and (brought or recipe.selector == "threshold"):
        cause = f"{name} has its own" if brought else "the threshold selector uses none"
        raise InputError(f"--predictors cannot be used: {cause}")
    if model.config.routed and recipe.selector == "predictor":
        raise InputError(_ROUTED.format(name, "--selector predictor"))
    if recipe.selector == "threshold" or model.config.routed or not ffns:
        if model.config.masked:
            raise InputError(f"{name} was trained with its predictors, and needs them")
        selectors = Selectors(thresholds=True)
    elif repository or brought:
        thresholds = recipe.calibrate and recipe.selector == "auto"
        selectors = Selectors(thresholds, neurons=True, own=(repository or model).predictor)
    else:
        neurons = recipe.selector == "predictor" or model.config.rectified
        selectors = Selectors(thresholds=recipe.selector == "auto", neurons=neurons)

    if recipe.hot_weights and not selectors.neurons:
        raise InputError("--hot-weights needs FFNs stored by neuron: add --selector predictor")
    return selectors


def _refuse_idle_settings(model: SourceModel, recipe: Recipe, sized: bool) -> None:
    """Those that would do nothing to a stored model that keeps its predictors."""
    name = model.source.name
    other_rows = recipe.hot_weights or (sized and recipe.weights != "f16")
    if other_rows and (kind := _published_format(model)):
        raise InputError(
            f"{name} keeps its {kind} rows: --weights, --bits and --hot-weights cannot apply"
        )
    if (other_rows or recipe.text or recipe.effort == "full") and not recipe.calibrate:
        raise InputError(
            f"{name} is imported as it is; --bits and other such settings need --calibrate, "
            "which `prepare` takes"
        )


def keeps_experts(model: SourceModel) -> bool:
    """Whether its experts were published in a format that we run, and so keep their size."""
    routed = [index for index, spec in enumerate(model.config.layer_specs) if spec.experts]
    experts = model.weights(routed[0]).experts if routed else None
    return experts is not None and experts.stored is not None


def _published_format(model: SourceModel) -> str | None:
    """That of a stored model whose neurons are already quantized."""
    neurons = model.stored(0).neurons if isinstance(model, StoredModel) else None
    return neurons.gate.rows.name.upper() if neurons and neurons.gate.rows.published else None


def _refuse_to_overwrite(path: Path) -> None:
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder: name the file to write")
        if path.exists() and path.suffix != SUFFIX:
            PackedFile(path, check=False)
    except ModelError:
        raise InputError(f"{path} exists and is not a packed model: name another file") from None
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def _holds(path: Path, source: Source, recipe: Recipe) -> bool:
    try:
        packed = PackedFile(path)
        if store.is_outdated(packed):
            return False
    except ModelError:
        return False
    held = packed.manifest
    return (held.source, held.revision, held.recipe) == (source.name, source.revision, recipe)
