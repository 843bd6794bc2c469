"""The embedding and the head, which are packed a slice at a time, after the last layer.

The head's directions and the measured levels need the source's head and the last hidden states
together. So a table that comes last is read only once, and is never whole in memory or on disk.
Until then, the rows of the calibration's own tokens are read by themselves.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import NamedTuple, cast

import numpy as np

from hotcold.backends.cpu import CpuBackend
from hotcold.formats.manifest import Recipe
from hotcold.formats.packed_writer import PackedWriter
from hotcold.offline.quality.scoring import Scoring
from hotcold.offline.quality.sliced import vocabulary_slices
from hotcold.offline.quantizing.directions import fit_directions, logits_along
from hotcold.offline.quantizing.quantize import encode
from hotcold.offline.resume import Arrays, Resume
from hotcold.offline.steps import MayPass, Step
from hotcold.parts.common.weights import Directions, OuterWeights
from hotcold.rows.base import Rows
from hotcold.rows.encode import blank_exact, blank_quantized, exact_rows
from hotcold.rows.plain import Plain
from hotcold.rows.widths import Widths, table_bits
from hotcold.sources.inventory import rows_of
from hotcold.sources.protocol import SourceModel, StoredModel
from hotcold.sources.ranges import Extent, Index, Sliced
from hotcold.system.workers import in_threads

_RUNS, _RUN_ROWS = 16, 64  # evenly spread, which give the sizes of a table's columns
SLICES_A_STEP = 4  # at least, for threads to share
# The time of a weight, beside one of a layer. A head also gives every level's logits.
_EMBEDDING_COST, _HEAD_COST = 0.2, 0.7
_LAST_STATES = "last-states"


class Table:
    """Any of its rows are packed alike, whichever others come with them."""

    def __init__(self, source: Rows, recipe: Recipe) -> None:
        self.source, self._recipe, count = source, recipe, source.count
        self.sampled = np.arange(count)
        if count > _RUNS * _RUN_ROWS:
            firsts = np.linspace(0, count - _RUN_ROWS, _RUNS).astype(int)
            self.sampled = (firsts[:, None] + np.arange(_RUN_ROWS)).ravel()

    def pack(self, rows: slice, values: np.ndarray) -> Rows:
        """`values` are the source's for these rows."""
        return self._encode(values)

    def rounded(self, rows: Index) -> np.ndarray:
        return self._encode(self.source.data[rows]).decode()

    def sized(self) -> Rows:
        """With the sizes of the packed table."""
        count, width = self.source.count, self.source.length
        if self._recipe.weights == "f16":
            return blank_exact(count, width)
        return blank_quantized(width, Widths.alike(count, table_bits(self._recipe.bits)))

    def _encode(self, values: np.ndarray) -> Rows:
        widths = Widths.alike(len(values), table_bits(self._recipe.bits))
        return encode(values, self._recipe, widths, sample=self._column_sizes)

    @cached_property
    def _column_sizes(self) -> np.ndarray:
        """(1, width). A column that is zero in the sample may not be so in every row."""
        sample = self.source.decode(self.sampled)
        sizes = np.sqrt(np.einsum("rc,rc->c", sample, sample, dtype=float) / len(sample))
        if len(sample) < self.source.count:
            sizes = np.maximum(sizes, sizes.mean() / 16 or 1)
        return np.asarray(sizes[None], np.float32)


class _KeptTable(Table):
    """Of a model whose own rows we can run."""

    def __init__(self, source: Rows, recipe: Recipe, stored: Callable[[], Rows]) -> None:
        super().__init__(source, recipe)
        self._stored = stored

    def pack(self, rows: slice, values: np.ndarray) -> Rows:
        return self._stored().take(np.arange(rows.start, rows.stop))

    def rounded(self, rows: Index) -> np.ndarray:
        return self._stored().decode(np.arange(self.source.count)[rows])

    def sized(self) -> Rows:
        return self._stored()


class _Packed(NamedTuple):
    """A slice of the head."""

    rows: Rows
    directions: Directions | None
    sums: np.ndarray | None  # of the scoring


class Tables:
    def __init__(
        self, model: SourceModel, recipe: Recipe, scored_tokens: int, resume: Resume
    ) -> None:
        self._model, self._config, self._resume = model, model.config, resume
        self._source = outer = model.outer()
        self._embedding, self._head = Table(outer.embedding, recipe), Table(outer.head, recipe)
        self._has_directions = table_bits(recipe.bits) < 8
        if isinstance(model, StoredModel):
            stored, self._has_directions = cache(model.stored_outer), False
            self._embedding = _KeptTable(outer.embedding, recipe, lambda: stored().embedding)
            self._head = _KeptTable(outer.head, recipe, lambda: stored().head)
        if model.config.tied_head:
            self._head = self._embedding
        self._positions = outer.positions and exact_rows(outer.positions.decode())
        self._layer = max(spec.stored_weights for spec in model.config.layer_specs)
        self._slices = vocabulary_slices(model.config, scored_tokens, self._layer // SLICES_A_STEP)
        self._directions: Directions | None = None
        self.scoring: Scoring | None = None
        self._along = np.zeros((0, 0), np.float16)  # the directions' logits: (rank, vocabulary)

    def reads(self, tokens: np.ndarray) -> list[Extent]:
        """What is needed apart from the steps, to embed these tokens."""
        inventory, sampled = self._model.inventory, self._head.sampled
        embedded = np.union1d(tokens[tokens < self._config.vocab_size], sampled)
        return rows_of(inventory.embedding, embedded) + rows_of(inventory.head, sampled)

    def steps(self) -> list[Step]:
        """Each has about as many weights as a layer."""
        inventory, slices, width = self._model.inventory, self._slices, self._config.width
        count = max(1, self._layer // (slices[0].stop * width))
        kinds = [(self._pack_head, inventory.head or inventory.embedding, _HEAD_COST)]
        if self._head is not self._embedding:
            kinds = [
                (self._pack_embedding, inventory.embedding, _EMBEDDING_COST),
                (self._pack_head, inventory.head, _HEAD_COST),
            ]
        steps = []
        for pack, stored, cost in kinds:
            for first in range(0, len(slices), count):
                own = slices[first : first + count]
                rows = slice(own[0].start, own[-1].stop)
                weights = (rows.stop - rows.start) * width
                steps.append(Step(partial(pack, own), rows_of(stored, rows), cost * weights))
        return steps

    def for_embedding(self) -> OuterWeights:
        """Tokens get from it the states that the packed file will give them."""
        rounded = Sliced(self._source.embedding.data.shape, self._embedding.rounded)
        embedding = Plain(cast(np.ndarray, rounded))
        return replace(self._source, embedding=embedding, positions=self._positions)

    def begin(self, hidden: np.ndarray, scoring: Scoring | None) -> None:
        """Before the first step. `hidden`, (tokens, width), comes from the last layer."""
        if self._has_directions:
            first = Plain(self._head.source.data[:1])  # any row has the columns' scales
            outer = replace(self._source, head=self._head.pack(slice(0, 1), first.data))
            eps = self._config.norm_eps
            self._directions = fit_directions(CpuBackend(1), outer, first, eps, hidden)
        factors = [rows.decode() for rows in self._directions[:2]] if self._directions else []
        rank = len(factors[0]) if factors else 0
        self._along, self.scoring = np.zeros((rank, self._config.vocab_size), np.float16), scoring
        # No step changes these, so they are saved only once.
        scored = {"hidden": scoring.hidden, "targets": scoring.targets} if scoring else {}
        self._resume.save(_LAST_STATES, None, {"factors": np.array(factors), **scored})

    def saved(self) -> Arrays:
        return {"along": self._along} | ({"sums": self.scoring.sums} if self.scoring else {})

    def restore(self, saved: Arrays) -> None:
        """In place of `begin`."""
        if not (last := self._resume.load(_LAST_STATES)):
            self._resume.clear()
            raise MayPass(f"the work on {self._resume.target} is damaged")
        self._along = saved["along"]
        if len(last.arrays["factors"]):
            amounts, vectors = map(exact_rows, last.arrays["factors"])
            self._directions = Directions(amounts, vectors, exact_rows(self._along))
        if "sums" in saved:
            self.scoring = Scoring(self._config, last.arrays["hidden"], last.arrays["targets"])
            self.scoring.sums = saved["sums"]

    def finish(self, writer: PackedWriter) -> OuterWeights:
        """Writes what is left. The result's tables have the right sizes, but may have no bits."""
        directions = self._directions and self._directions._replace(logits=exact_rows(self._along))
        embedding, head, norm = self._embedding.sized(), self._head.sized(), self._source.final_norm
        outer = OuterWeights(embedding, norm, head, self._positions, directions)
        writer.add_beside_tables(outer)
        return outer

    def _pack_embedding(self, slices: list[slice], writer: PackedWriter) -> None:
        table = self._embedding
        packed = in_threads(lambda rows: table.pack(rows, table.source.data[rows]), slices)
        for rows, part in zip(slices, packed, strict=True):
            writer.add_table_rows("embedding", table.source.count, rows.start, part)

    def _pack_head(self, slices: list[slice], writer: PackedWriter) -> None:
        name = "embedding" if self._head is self._embedding else "head"
        for rows, part in zip(slices, in_threads(self._head_slice, slices), strict=True):
            writer.add_table_rows(name, self._config.vocab_size, rows.start, part.rows)
            if part.directions:
                self._along[:, rows] = part.directions.logits.decode()
            if self.scoring and part.sums is not None:
                self.scoring.add(part.sums)

    def _head_slice(self, rows: slice) -> _Packed:
        source = Plain(self._head.source.data[rows])
        packed = self._head.pack(rows, source.data)
        directions = sums = None
        if self._directions:
            logits = logits_along(self._directions.vectors, source)
            directions = self._directions._replace(logits=logits)
        if self.scoring:
            ours = replace(self._source, head=packed, directions=directions)
            sums = self.scoring.of_slice(rows, replace(self._source, head=source), ours)
        return _Packed(packed, directions, sums)
