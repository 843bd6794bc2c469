"""`eval`: each sparsity level of a packed file against the unquantized model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from threadpoolctl import threadpool_limits

from hotcold.backends.cpu import thread_count
from hotcold.errors import InputError, ModelError
from hotcold.formats.manifest import Manifest, Quality
from hotcold.formats.packed import PackedFile
from hotcold.loading.options import LoadOptions
from hotcold.measure.baseline import LlamaCpp
from hotcold.offline.quality.levels import LevelMeter
from hotcold.offline.quality.score import Score
from hotcold.offline.text import corpus
from hotcold.progress import progress
from hotcold.sources.opening import open_model
from hotcold.sources.protocol import SourceModel
from hotcold.sources.source import is_hub_id, locate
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
    threads, kv_cache = thread_count(options.threads), options.kv_cache
    levels = levels or [level.sparsity for level in manifest.levels] or [0, None]
    names = dict(sorted({manifest.setting(level): level for level in levels}.items()))
    chosen = _windows(Tokenizer(packed.tokenizer_files()), text, config.context)[:windows]
    checkpoint = _checkpoint(manifest, source)
    rival = against and LlamaCpp(against, config.vocab_size, threads, WINDOW, all_logits=True)
    meter = LevelMeter(checkpoint, packed.outer(), chosen, threads, list(names), kv_cache=kv_cache)

    original, other = Score(), Score()
    with threadpool_limits(threads, "blas"):
        with progress("Running the layers", config.layers) as advance:
            for index, layer in enumerate(packed.layers()):
                meter.advance(index, checkpoint.weights(index), layer)
                advance()
        with progress("Scoring", len(chosen) + 1) as advance:
            for window, truth in zip(chosen, meter.truths(), strict=True):
                original.add(truth, truth.logits)
                if rival:
                    other.add(truth, rival.logits(window)[len(window) // 2 :])
                advance()
            measured, _ = meter.finish(names, packed.outer())
            advance()
    return QualityReport(
        model=manifest.source,
        windows=len(chosen),
        scored_tokens=original.tokens,
        auto_sparsity=packed.auto_sparsity,
        source_perplexity=original.quality().perplexity,
        levels=tuple(measured),
        llama_cpp=other.quality() if rival else None,
        kv_cache=kv_cache,
    )


def _windows(tokenizer: Tokenizer, text: str | None, context: int) -> list[corpus.Window]:
    size = min(WINDOW, context)
    if text is None:
        return [window[:size] for window in corpus.built_in("eval", tokenizer)]
    tokens = tokenizer.encode_plain(text)
    if len(tokens) < 8:
        raise InputError(f"the text has {len(tokens)} tokens; it needs at least 8")
    return corpus.cut(tokens, min(size, len(tokens)), tokenizer.start_tokens)


def _checkpoint(manifest: Manifest, source: str | None) -> SourceModel:
    """The model that the file was made from, unless the user says where it is now."""
    name = source or manifest.source
    try:
        found = locate(name, manifest.revision if not source and is_hub_id(name) else None)
    except ModelError as error:
        raise ModelError(f"eval needs the source model (see --source): {error}") from error
    if not source and found.revision != manifest.revision:
        raise ModelError(f"{name} has changed since it was packed; --source uses it all the same")
    checkpoint = open_model(found, manifest.recipe.activation)
    if checkpoint.config.activation != manifest.config.activation:  # `prepare` corrected it
        checkpoint = open_model(found, manifest.config.activation)
    # End tokens take no part in scoring, and releases differ in those that they find.
    if replace(checkpoint.config, end_tokens=manifest.config.end_tokens) != manifest.config:
        raise ModelError(f"{name} is not the model that was packed: its config differs")
    return checkpoint
