"""Packs a source, and does so again if reading it shows that its config is wrong."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from hotcold.formats.manifest import Manifest, Recipe
from hotcold.formats.packed import PackedFile
from hotcold.offline.activation import fitting_activation
from hotcold.offline.calibrate import HELD_OUT, Selectors
from hotcold.offline.choices import choose_selectors, generates_text, is_imported, require_tools
from hotcold.offline.pack import CalibratedPacking, Import
from hotcold.offline.recipe import make_recipe
from hotcold.offline.resume import Arrays, Resume
from hotcold.offline.steps import MayPass, Packing, write_in_steps
from hotcold.offline.text import corpus, more_text
from hotcold.offline.text.user_text import UserText
from hotcold.offline.text.windows import Texts
from hotcold.parts.common.specs import CLAMPED_GLU
from hotcold.progress import progress, say, say_if_slow
from hotcold.sources.opening import open_model
from hotcold.sources.predictors import PredictorRepository
from hotcold.sources.protocol import SourceModel, StoredModel
from hotcold.sources.reader import TablesDiffer
from hotcold.text.tokenizer import Tokenizer

_CHECK_SHARE = 0.04  # of the time, for checking the activation of a finished file


@dataclass(frozen=True)
class Order:
    """What the user asked for."""

    recipe: Recipe
    text: UserText | None
    predictors: PredictorRepository | None
    threads: int
    quiet: bool

    def say(self, message: str) -> None:
        if not self.quiet:
            say(message)


class _Found(NamedTuple):
    """What takes the place of the config's word."""

    activation: str | None
    untied: bool = False


class _OtherActivation(Exception):
    def __init__(self, activation: str) -> None:
        self.activation = activation


def pack_source(model: SourceModel, order: Order, resume: Resume) -> Path:
    """Returns the whole file, which lies among the unfinished work."""
    source, found = model.source, _Found(order.recipe.activation)
    if saved := resume.load("found"):
        model = open_model(source, *(found := _Found(*saved.facts)))
    failures: set[str] = set()
    while True:
        work = resume.within(model.config)
        try:
            return _Attempt(model, order, work, activation_is_given=bool(found.activation)).run()
        except MayPass as error:
            if str(error) in failures:
                raise
            failures.add(str(error))
            order.say(f"{error}. Trying that part again.")
            continue
        except TablesDiffer as error:
            order.say(f"{error}, so it is prepared again with both.")
            found = found._replace(untied=True)
        except _OtherActivation as other:
            order.say(
                f"{source.name} names or implies the activation {model.config.activation}, but "
                f"its loss shows that it was trained with {other.activation}, so that is used."
            )
            found = found._replace(activation=other.activation)
        resume.save("found", found)
        work.clear()
        model = open_model(source, *found)


class _Attempt:
    def __init__(
        self, model: SourceModel, order: Order, work: Resume, activation_is_given: bool
    ) -> None:
        self._model, self._order, self._work = model, order, work
        self._selectors = choose_selectors(model, order.recipe, order.predictors)
        require_tools(order.recipe, self._selectors)  # another activation may need others
        self._tokenizer = Tokenizer(model.tokenizer_files)
        # A model that brings predictors was made for its ReLU, and gpt-oss can have no other GLU.
        self._activation_is_sure = (
            activation_is_given
            or isinstance(model, StoredModel)
            or model.config.masked
            or model.config.activation in (CLAMPED_GLU, None)
            or work.load("checked") is not None
        )

    def run(self) -> Path:
        model, quiet, name = self._model, self._order.quiet, self._model.source.name
        # The check takes every layer, and a download never has them all. Its file then serves.
        checks_file = not self._activation_is_sure and bool(model.source.remote_weights)
        if not (self._activation_is_sure or checks_file):
            note = f"Preparing {name} begins with a check of its activation."
            with say_if_slow(note, quiet=quiet):
                self._check_activation()
            self._work.save("checked", None)
        packing, rest = self._packing(), _CHECK_SHARE if checks_file else 0
        title = f"{'Importing' if isinstance(packing, Import) else 'Preparing'} {name}"
        with progress(title, 1, quiet) as advance:
            whole = write_in_steps(model, packing, self._work, advance, share=1 - rest)
            if checks_file:
                self._check_activation(PackedFile(whole, check=False))
                advance(rest)
        return whole

    def _check_activation(self, packed: PackedFile | None = None) -> None:
        model, order = self._model, self._order
        windows, _ = corpus.calibration(
            order.text, self._tokenizer, model.config.context, "quick", predictors=True
        )
        fitting = fitting_activation(model, windows, packed, order.threads)
        if fitting != model.config.activation:
            raise _OtherActivation(fitting)

    def _packing(self) -> Packing:
        model, order, selectors, work = self._model, self._order, self._selectors, self._work
        recipe, source = order.recipe, model.source
        for note in getattr(model, "notes", ()):
            order.say(note)
        kind = isinstance(model, StoredModel) and model.published_format
        if kind and not selectors.own and recipe.weights != "f16":
            order.say(
                f"{source.name} is already quantized ({kind}), and the threshold "
                "selector quantizes it again, which adds error. --calibrate keeps its rows."
            )
        manifest = Manifest(
            source.name,
            source.revision,
            recipe,
            model.config,
            own_predictors=bool(selectors.own),
            sampling=model.sampling,
        )
        if isinstance(model, StoredModel) and is_imported(model, recipe, selectors):
            return Import(model, manifest)
        texts = self._texts()
        if generates_text(recipe, selectors) and (
            count := more_text.windows_missing(model.config, texts.fit, selectors.fits_predictors)
        ):
            kept = work.kept("generated", lambda: self._generate(manifest, texts, count))
            texts = texts._replace(generated=kept["tokens"].tolist())
        return CalibratedPacking(model, manifest, selectors, texts, order.threads, work)

    def _texts(self) -> Texts:
        """They are kept, since a chat template may put today's date into them."""
        if saved := self._work.load("texts"):
            return Texts(*saved.facts)
        recipe, selectors, context = self._order.recipe, self._selectors, self._model.config.context
        fit, check = corpus.calibration(
            self._order.text, self._tokenizer, context, recipe.effort, selectors.fits_predictors
        )
        texts = Texts(fit, [] if selectors.own and not recipe.calibrate else check)
        self._work.save("texts", texts)
        return texts

    def _generate(self, manifest: Manifest, texts: Texts, count: int) -> Arrays:
        """Generating needs the whole model at once, so a plain 4-bit one is packed first."""
        model, threads, quiet = self._model, self._order.threads, self._order.quiet
        work, manifest = self._work.within("draft"), replace(manifest, recipe=make_recipe("q4"))
        plain, short = Selectors(thresholds=False), Texts([each[:128] for each in texts.fit[:8]])
        packing = CalibratedPacking(model, manifest, plain, short, threads, work)
        with progress(f"Preparing a draft of {model.source.name}", 1, quiet) as advance:
            draft = write_in_steps(model, packing, work, advance)
        seeds = [window for index, window in enumerate(texts.fit) if index % HELD_OUT != 1]
        tokens = more_text.generate(PackedFile(draft), seeds, count, threads, quiet)
        work.clear()
        return {"tokens": tokens}
