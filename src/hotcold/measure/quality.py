"""`eval`: each sparsity level of a packed file against the unquantized model."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp

import numpy as np

from hotcold import store
from hotcold.backends.cpu import thread_count
from hotcold.errors import InputError, ModelError
from hotcold.formats.manifest import Manifest, Quality
from hotcold.formats.packed import PackedFile
from hotcold.loading.options import LoadOptions
from hotcold.measure.baseline import LlamaCpp
from hotcold.offline.cores import using_cores
from hotcold.offline.ngrams import rows_needed
from hotcold.offline.quality.levels import LevelMeter, qualities
from hotcold.offline.quality.score import Score
from hotcold.offline.quality.sliced import vocabulary_slices, with_head_rows
from hotcold.offline.text import corpus
from hotcold.offline.text.windows import Texts
from hotcold.parts.common.weights import OuterWeights
from hotcold.progress import progress
from hotcold.sources.address import hub_address
from hotcold.sources.download import SHARED, Download, downloading
from hotcold.sources.inventory import rows_of
from hotcold.sources.opening import open_model
from hotcold.sources.protocol import SourceModel
from hotcold.sources.source import locate
from hotcold.sources.whole import download_whole
from hotcold.system import in_use
from hotcold.system.paths import long_path, recorded_path
from hotcold.system.workers import in_threads
from hotcold.text.tokenizer import Tokenizer

WINDOW = 512


@dataclass(frozen=True)
class QualityReport:
    model: str
    windows: int
    scored_tokens: int
    auto_sparsity: float | None
    source_perplexity: float
    levels: tuple[Quality, ...]
    llama_cpp: Quality | None  # with its default KV cache
    kv_cache: str = "f16"


def evaluate(
    packed: PackedFile,
    options: LoadOptions,
    *,
    text: str | None = None,
    windows: int = 8,
    levels: Sequence[float | None] = (),
    source: str | None = None,
    against: Path | None = None,
) -> QualityReport:
    """Scores the first `windows` of `text`, or of the built-in text, which `prepare` never sees.

    A level of None is a model's own predictors, unmeasured so far. Of the options, only the
    threads and the KV cache apply.
    """
    manifest, config = packed.manifest, packed.config
    if not source and (origin := store.origin(packed.path)):  # a stranger chose what it names
        raise InputError(
            f"{origin} says that it was made from {manifest.source}: give the source to --source"
        )
    threads, kv_cache = thread_count(options.threads), options.kv_cache
    levels = levels or [level.sparsity for level in manifest.levels] or [0, None]
    names = dict(sorted({manifest.setting(level): level for level in levels}.items()))
    chosen = _windows(Tokenizer(packed.tokenizer_files()), text, config.context)[:windows]

    def measure(folder: Path) -> QualityReport:
        checkpoint = _checkpoint(manifest, source, folder)
        rival = against and LlamaCpp(against, config.vocab_size, threads, WINDOW, all_logits=True)
        with _downloading(checkpoint, chosen, folder) as download:
            is_remote = bool(checkpoint.source.remote_weights)
            with progress("Fetching the text's rows", 1, quiet=not is_remote) as advance:
                download.wait(SHARED, 1, advance)
            outer, settings = packed.outer(), list(names)
            meter = LevelMeter(checkpoint, outer, chosen, threads, settings, kv_cache=kv_cache)
            with progress("Running the layers", config.layers) as advance:
                for index, layer in enumerate(packed.layers()):
                    download.wait(index)
                    meter.advance(index, checkpoint.weights(index), layer)
                    advance()
            download.wait(config.layers)
            original, *scores = _score(meter, checkpoint, outer)
            other = Score()
            if rival:
                with progress("Running llama.cpp", len(chosen)) as advance:
                    for window, truth in zip(chosen, meter.truths(), strict=True):
                        other.add(truth, rival.logits(window)[len(window) // 2 :])
                        advance()
        return QualityReport(
            model=store.source_of(packed),
            windows=len(chosen),
            scored_tokens=original.tokens,
            auto_sparsity=packed.auto_sparsity,
            source_perplexity=original.quality().perplexity,
            levels=tuple(qualities(settings, names, scores, meter.skipped)),
            llama_cpp=other.quality() if rival else None,
            kv_cache=kv_cache,
        )

    folder = long_path(mkdtemp(prefix="hotcold-"))
    try:
        with using_cores(threads):
            return measure(folder)  # which lets go of its files, or Windows would keep them
    finally:
        in_use.discard_folder(folder)


def _downloading(
    model: SourceModel, windows: Sequence[corpus.Window], folder: Path
) -> AbstractContextManager[Download]:
    """A stage for each layer, and then one for the head."""
    inventory, count = model.inventory, model.config.vocab_size
    head = rows_of(inventory.head or inventory.embedding, slice(0, count))
    stages = [*map(inventory.layer, range(model.config.layers)), head]
    tokens = Texts(windows).tokens()
    embedded = rows_of(inventory.embedding, tokens[tokens < count])
    for index, spec in enumerate(model.config.layer_specs):
        if spec.ngrams:
            embedded += inventory.ngram_rows(index, rows_needed(spec.ngrams, windows))
    return downloading(inventory, stages, folder / "source", embedded)


def _score(meter: LevelMeter, model: SourceModel, packed: OuterWeights) -> Sequence[Score]:
    scoring, outers = meter.scoring(), (model.outer(), packed)
    slices = vocabulary_slices(model.config, len(scoring.targets))

    def of_slice(rows: slice) -> np.ndarray:
        return scoring.of_slice(rows, *(with_head_rows(outer, rows) for outer in outers))

    with progress("Scoring", len(slices)) as advance:
        for sums in in_threads(of_slice, slices):
            scoring.add(sums)
            advance()
    return scoring.scores()


def _windows(tokenizer: Tokenizer, text: str | None, context: int) -> list[corpus.Window]:
    size = min(WINDOW, context)
    if text is None:
        return [window[:size] for window in corpus.built_in("eval", tokenizer)]
    tokens = tokenizer.encode_plain(text)
    if len(tokens) < 8:
        raise InputError(f"the text has {len(tokens)} tokens; it needs at least 8")
    return corpus.cut(tokens, min(size, len(tokens)), tokenizer.start_tokens)


def _checkpoint(manifest: Manifest, source: str | None, folder: Path) -> SourceModel:
    """The model that the file was made from, unless the user says where it is now. Any whole
    download goes into `folder`."""
    name = source or manifest.source
    if not (source or recorded_path(name) or hub_address(name)):
        name = f"hf://{name}"  # a repository whose name ends as a file's does
    try:
        found = locate(name, manifest.revision if not source and hub_address(name) else None)
    except ModelError as error:
        raise ModelError(f"eval needs the source model (see --source): {error}") from error
    if not source and found.revision != manifest.revision:
        raise ModelError(f"{name} has changed since it was packed; --source uses it all the same")
    if found.needs_whole_download:
        download_whole(found, folder, quiet=False)
    untied = not manifest.config.tied_head
    checkpoint = open_model(found, manifest.recipe.activation, untied)
    if checkpoint.config.activation != manifest.config.activation:  # `prepare` corrected it
        checkpoint = open_model(found, manifest.config.activation, untied)
    # End tokens take no part in scoring, and releases differ in those that they find.
    if replace(checkpoint.config, end_tokens=manifest.config.end_tokens) != manifest.config:
        raise ModelError(f"{name} is not the model that was packed: its config differs")
    return checkpoint
