"""Qwen4's n-gram embeddings, which its files call PLE. Each gets a layer of its own, before the one
that the files count it to."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate, count, islice
from typing import cast

import numpy as np

from hotcold.errors import ModelError
from hotcold.parts.common.layer import LayerSpec
from hotcold.parts.common.ngrams import LONGEST_NGRAM, MOST_HEADS, NGramTable
from hotcold.parts.ngram import NGramSpec
from hotcold.parts.recurrent import MOST_TAPS
from hotcold.sources.families.wrappers import OWN_END_TOKENS
from hotcold.sources.gguf.keys import Keys
from hotcold.sources.layout import Layout
from hotcold.sources.settings import Settings
from hotcold.sources.shards import Shards
from hotcold.sources.stored import Places, StoredLayer, convolution, transposed

_NORMS = {
    "ngram.key_norm": "norm_key.weight",
    "ngram.query_norm": "norm_query.weight",
    "ngram.convolution_norm": "norm_conv.weight",
}
_PLACES: Places = {
    **_NORMS,
    "key_value": ("key_proj.weight", "value_proj.weight"),
    "ngram.convolution": convolution("conv1d.weight"),
}
_GGUF_PLACES: Places = {
    **_NORMS,
    "key_value": ("key.weight", "value.weight"),
    "ngram.convolution": transposed("conv1d.weight"),
}
_GGUF_TABLE = "per_layer_token_embd.weight"
_MOST_TABLES = 16  # since finding their heads' sizes takes time
# SplitMix64 (Steele, Lea and Flood, 2014), and how far apart the tables' seeds lie.
_GAMMA, _MIXERS = 0x9E3779B97F4A7C15, ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_SEED_STEP = 10007


def with_ngrams(layout: Layout, settings: Settings, streams: int) -> Layout:
    config, numbers = layout.config, sorted(set(settings.several("ple_layer_ids", int)))
    if not numbers:
        return layout
    if numbers[0] < 1 or numbers[-1] > config.layers or len(numbers) > _MOST_TABLES:
        only = f"up to {_MOST_TABLES} layers, counted from 1 to {config.layers}"
        raise settings.unsupported("ple_layer_ids", only)
    longest = _at_least_2(settings, "ngram_size", 3, LONGEST_NGRAM)
    each = settings.count("heads_per_ngram", 8, most=MOST_HEADS // (longest - 1))
    heads, size = each * (longest - 1), settings.count("ple_embed_dim", config.width)
    if size % heads:
        raise settings.unsupported("ple_embed_dim", f"a multiple of the {heads} heads")
    key = OWN_END_TOKENS if OWN_END_TOKENS in settings.values else "eos_token_id"
    if not (ends := settings.several(key, int)) or ends[0] < 0:
        raise settings.unsupported(key, "a token, at which n-grams end")

    primes = _primes_from(settings.count("ngram_vocab_size_base", 20_000_000, most=2**31))
    seed, tables = settings.count("seed", 1234, zero=True), {}
    for order, number in enumerate(numbers):
        multipliers = _multipliers(seed + _SEED_STEP * order, longest, config.vocab_size)
        sizes = tuple(islice(primes, heads))
        tables[number - 1] = NGramTable(multipliers, sizes, size // heads, ends[0])
    taps = _at_least_2(settings, "ple_conv_kernel_size", 4, MOST_TAPS)
    layout = _inserted(layout, tables, streams, taps, "ple.")
    return layout.with_places(_PLACES).with_folds(_find_in_checkpoint)


def with_ngrams_gguf(layout: Layout, keys: Keys, streams: int) -> Layout:
    if not (numbers := keys.several("ple.layers", int)):
        return layout
    if len(numbers) > 1 or numbers[0] not in layout.layers:
        raise keys.unsupported("ple.layers", f"one of the {layout.config.layers} layers")
    longest = _at_least_2(keys, "ple.ngram_size", None, LONGEST_NGRAM)
    heads = (longest - 1) * keys.count("ple.heads_per_ngram")

    def listed(key: str, length: int) -> tuple[int, ...]:
        if len(values := keys.several(key, int)) != length:
            raise keys.unsupported(key, f"{length} numbers")
        return tuple(values)

    table = NGramTable(
        listed("ple.layer_multipliers", longest),
        listed("ple.head_vocab_sizes", heads),
        keys.count("embedding_length_per_layer_input"),
        keys.count("ple.eos_token_id", zero=True),
    )
    if listed("ple.head_offsets", heads) != _offsets(table):
        raise keys.unsupported("ple.head_offsets", "heads whose rows follow one another")
    stored = keys.file.expect(_GGUF_TABLE, (None, table.length))
    if stored.shape[0] < table.count:
        raise ModelError(f"{stored.where} has {stored.shape[0]} rows, not {table.count} or more")

    def find(layer: StoredLayer) -> None:
        layer.ngram_shards += [_GGUF_TABLE] if layer.spec.ngrams else []

    taps = _at_least_2(keys, "ple.conv_kernel", None, MOST_TAPS)
    layout = _inserted(layout, {numbers[0]: table}, streams, taps, "ple_")
    return layout.with_places(_GGUF_PLACES).with_folds(find)


def _inserted(
    layout: Layout, tables: Mapping[int, NGramTable], streams: int, taps: int, module: str
) -> Layout:
    """`tables` are by the files' numbers of layers. `module` begins the names of their tensors."""
    config, specs, names = layout.config, [], []
    for index, spec in enumerate(config.layer_specs):
        if table := tables.get(index):
            specs.append(
                LayerSpec((NGramSpec(config.width, streams, table, taps, config.norm_eps),))
            )
            names.append(layout.layer.format(index) + module)
        specs.append(spec)
        names.append(layout.layer.format(index))
    return replace(layout.with_config(layer_specs=tuple(specs)), layer_names=tuple(names))


def _find_in_checkpoint(layer: StoredLayer) -> None:
    if not (table := layer.spec.ngrams):
        return
    for name in _NORMS:
        layer.change(name, lambda weight: weight + 1)
    shards, module = cast(Shards, layer.container), f"{layer.prefix}ple_embedding."
    # transformers would hash by these if they differed from the config.
    constants = {
        "layer_multipliers": table.multipliers,
        "ngram_heads_vocab_sizes": table.sizes,
        "ngram_heads_offsets": _offsets(table),
    }
    for name, implied in ((module + name, values) for name, values in constants.items()):
        if name in shards:
            shards.expect(name, (len(implied),), ("int64",))
            if tuple(np.asarray(shards.view(name)).tolist()) != implied:
                raise ModelError(
                    f"{name!r} does not follow from the config's seed, vocab_size and "
                    "ngram_vocab_size_base, which is not supported"
                )

    whole, rows = f"{module}ngram_embedding.weight", 0
    parts = (f"{module}ngram_embedding.shard_{number}.weight" for number in count())
    for name in [whole] if whole in shards else parts:
        if rows >= table.count and name not in shards:  # the last rows only pad it
            break
        own = max((1, *shards.view(name).shape[:1]))
        shards.expect(
            name, (table.count if name == whole and own < table.count else own, table.length)
        )
        layer.ngram_shards.append(name)
        rows += own


def _at_least_2(settings: Settings, key: str, default: int | None, most: int) -> int:
    if (value := settings.count(key, default, most=most)) < 2:
        raise settings.unsupported(key, f"2 to {most}")
    return value


def _offsets(table: NGramTable) -> tuple[int, ...]:
    return (0, *accumulate(table.sizes[:-1]))


def _primes_from(first: int) -> Iterator[int]:
    for number in count(max(first, 2)):
        if (number % np.arange(2, math.isqrt(number) + 1)).all():
            yield number


def _multipliers(seed: int, wanted: int, vocab_size: int) -> tuple[int, ...]:
    """Odd, and so small that no token's product overflows 63 bits."""
    bound, found = max(1, (2**63 - 1) // vocab_size // 2), []
    for step in range(2, wanted + 2):
        value = (seed + _GAMMA * step) % 2**64
        for shift, factor in _MIXERS:
            value = (value ^ value >> shift) * factor % 2**64
        found.append(2 * ((value ^ value >> 31) % bound) + 1)
    return tuple(found)
