"""From a source model to a packed file: decides what work is needed, and has it done."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from hotcold import store
from hotcold.errors import InputError, ModelError, ReadError, StorageError
from hotcold.formats.container import check_writable, locked, storing
from hotcold.formats.manifest import Recipe
from hotcold.formats.packed import SUFFIX, PackedFile
from hotcold.formats.unfinished import Unfinished
from hotcold.offline import choices
from hotcold.offline.attempts import Order, pack_source
from hotcold.offline.cores import using_cores
from hotcold.offline.job import Job
from hotcold.offline.recipe import for_source, make_recipe
from hotcold.offline.resources import announcement, check_resources, fitting_bits
from hotcold.offline.resume import Resume
from hotcold.offline.text import corpus
from hotcold.offline.text.user_text import UserText
from hotcold.sources.amounts import amounts_of
from hotcold.sources.opening import open_model
from hotcold.sources.outline import Outline
from hotcold.sources.predictors import PredictorRepository
from hotcold.sources.protocol import StoredModel
from hotcold.sources.source import Source
from hotcold.sources.whole import download_whole
from hotcold.system import in_use
from hotcold.system.paths import check_storable
from hotcold.text.tokenizer import Tokenizer


class Preparation:
    """Making one checks the source and the settings against each other. It writes nothing, and of
    the Hub reads only configs and headers.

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
        has_no_headers = source.needs_whole_download and not source.gguf
        self._model = model = (Outline if has_no_headers else open_model)(source, recipe.activation)
        if model.config.routed and (predictors or recipe.hot_weights):
            flag = "--predictors" if predictors else "--hot-weights"
            raise InputError(choices.ROUTED.format(source.name, flag))
        repository = None if predictors is None else PredictorRepository(predictors, model.config)
        if repository:
            recipe = replace(recipe, predictors=f"{repository.name}@{repository.revision}")
        self._selectors = selectors = choices.choose_selectors(model, recipe, repository)
        self._imported = keeps_rows = choices.is_imported(model, recipe, selectors)
        if isinstance(model, StoredModel) and selectors.own:
            choices.refuse_idle_settings(model, recipe, sized)
            keeps_rows = keeps_rows or bool(model.published_format)
        self._kept_experts = not isinstance(model, Outline) and model.has_published_experts
        self._usual_bits = bits = for_source(getattr(model, "source_bits", 16))
        if not keeps_rows:
            bits = fitting_bits(model.config, bits, self._kept_experts)
        recipe, self._sized = recipe if sized else replace(recipe, bits=bits), sized
        self._is_default = recipe == make_recipe(bits=bits)
        self._order = Order(recipe, text, repository, threads, quiet)

    @property
    def cached(self) -> Path:
        """Its place in the cache."""
        source = self._model.source
        return store.path_for(source.name, source.revision, self._order.recipe, self._is_default)

    @cached_property
    def job(self) -> Job:
        model, recipe, amounts = self._model, self._order.recipe, amounts_of(self._model)
        is_streamed = not model.source.needs_whole_download
        passes = 2 if is_streamed and choices.generates_text(recipe, self._selectors) else 1
        return Job(
            name=model.source.name,
            config=model.config,
            recipe=recipe,
            threads=self._order.threads,
            usual_bits=self._usual_bits,
            kept_experts=self._kept_experts,
            by_neuron=self._selectors.neurons,
            imported=self._imported,
            source_bytes=amounts.weights,
            tokenizer_bytes=amounts.tokenizer,
            download_bytes=passes * amounts.download,
            held_bytes=amounts.held,
        )

    def write(self, output: Path | None, before: Callable[[Job], None] | None = None) -> Path:
        """To `output`, or else into the cache, unless this source and recipe are there already.

        If they are not, `before` may still refuse the work.
        """
        source, order, path = self._model.source, self._order, output or self.cached
        refuse_to_overwrite(path)
        with (
            locked(path, lambda: order.say(f"Waiting for another process that is writing {path}")),
            using_cores(order.threads),
            np.errstate(all="ignore"),  # overflow surfaces as an error about the logits
        ):
            earlier = Unfinished.of(path)
            if not _holds(path, source, order.recipe):
                self._check_before_work(earlier, before)
                self._write(earlier)
                self._explain_fewer_bits(path)
            earlier.remove()
        return path

    def _check_before_work(self, earlier: Unfinished, before: Callable[[Job], None] | None) -> None:
        check_writable(earlier.path)
        job = self.job
        if job.config.context < 3 and not job.imported:  # a prompt, a scored token, its successor
            raise ModelError(
                f"{job.name} has a context of {job.config.context} tokens; calibrating needs 3"
            )
        choices.require_tools(job.recipe, self._selectors)
        if (text := self._order.text) and not isinstance(self._model, Outline):
            tokenizer = Tokenizer(self._model.tokenizer_files)
            corpus.calibration(text, tokenizer, job.config.context, "quick")  # is it long enough?
        if before:
            before(job)
        check_resources(job, earlier.path.parent, earlier.size())
        self._order.say(announcement(job))

    def _write(self, earlier: Unfinished) -> None:
        model, source, order = self._model, self._model.source, self._order
        unfinished = earlier
        if (earlier.source, earlier.revision) != (source.name, source.revision):
            earlier.remove()
            unfinished = Unfinished(earlier.path, source.name, source.revision)
        try:
            unfinished.record()
            if isinstance(model, Outline) or source.needs_whole_download:
                download_whole(source, unfinished.folder, order.quiet)
                model = open_model(source, order.recipe.activation)
            whole = pack_source(model, order, Resume(unfinished, order.recipe))
            with storing(unfinished.path):
                in_use.replace(whole, unfinished.path)
        except (ReadError, StorageError) as error:
            raise type(error)(f"{error}. The work so far is kept for the next try") from error
        except (ModelError, InputError):  # the next try would end in the same way
            unfinished.remove()
            raise

    def _explain_fewer_bits(self, path: Path) -> None:
        usual, bits = self._usual_bits, self._order.recipe.bits
        if self._sized or bits == usual:
            return
        levels = PackedFile(path, check=False).manifest.levels
        measured = f", and a KL of {levels[0].kl:.3f} with nothing skipped" if levels else ""
        self._order.say(
            f"{self._model.source.name} would not fit in this machine's memory at {usual:g} bits, "
            f"so it has {bits:g}{measured}. --bits asks for another size."
        )


def survey(source: Source, recipe: Recipe, threads: int, *, sized: bool) -> Job:
    """What preparing would involve. It refuses whatever `prepare` would, and fetches no weights."""
    return Preparation(source, recipe, None, None, threads, quiet=True, sized=sized).job


def refuse_to_overwrite(path: Path) -> None:
    try:
        check_storable(path)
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
        packed = PackedFile(path, check=False)
        held, wanted = packed.manifest, (source.name, source.revision, recipe)
        if (held.source, held.revision, held.recipe) != wanted or store.is_outdated(packed):
            return False
        packed.verify_all()  # last, since it may read tens of GB
    except ModelError:
        return False
    return True
