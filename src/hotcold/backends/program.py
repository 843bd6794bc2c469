"""A recording, made ready to run: lists of native operators, and the arrays that they share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np

from hotcold.backends import _native
from hotcold.backends.cpu import CpuBackend, CpuRecurrence
from hotcold.backends.symbols import Matrix, Operator, Recording, Symbol
from hotcold.parts.common.batch import Batch, Span
from hotcold.parts.common.operators import Handle
from hotcold.parts.common.snapshots import Snapshots, is_replayable
from hotcold.parts.common.tally import Tally

States = Sequence[Sequence[Handle]]  # for each of a batch's sequences, by layer


@dataclass
class _List:
    """The operators of one native call."""

    native: _native.Program = field(default_factory=_native.Program)
    caching: list[int] = field(default_factory=list)  # the layer of each attention
    recurrent: list[tuple[int, CpuRecurrence]] = field(default_factory=list)
    tallies: list[Tally] = field(default_factory=list)  # one for each mark


class Program:
    def __init__(
        self, cpu: CpuBackend, recording: Recording, hidden: Symbol, results: Sequence[Symbol] = ()
    ) -> None:
        self._cpu, self._results = cpu, results
        self._tables = [cpu.load_table(table) for table in recording.tables.values()]
        self._makers = list(recording.made.values())
        given = [hidden.matrix, *recording.tables, *recording.made]
        self._arrays, self._scratch = _share_arrays(recording.operators, given, results)
        self._parts: list[_List | Operator] = []
        for native, group in groupby(recording.operators, lambda o: isinstance(o.action, str)):
            operators = list(group)
            self._parts += [self._list(operators)] if native else operators
        # Its symbols refer back to it, and that cycle would keep a closed model's weights mapped.
        recording.operators.clear()

    def run(self, hidden: np.ndarray, batch: Batch, states: States) -> list[np.ndarray]:
        """Updates the hidden states, the sequences' states, and what the tallies count of weights
        and neurons. Returns the results."""
        cpu, counts = self._cpu, (len(hidden), len(batch.wanted))  # by `Matrix.wanted`
        assert hidden.flags.c_contiguous, "a copy would be updated in its place"
        arrays = [hidden.ravel()]
        arrays += [look_up(np.array(batch.tokens)).ravel() for look_up in self._tables]
        arrays += [make(batch).ravel() for make in self._makers]
        arrays += [np.empty(counts[wanted] * width, np.float32) for width, wanted in self._scratch]
        spans = [(rows.stop - rows.start, start) for rows, start in batch.spans]

        def view(x: Any) -> Any:
            if not isinstance(x, Symbol):
                return x
            count, width = counts[x.matrix.wanted], x.matrix.width
            matrix = arrays[self._arrays[x.matrix]][: count * width].reshape(count, width)
            return matrix[:, x.first : x.first + x.size]

        counted: list[tuple[Tally, tuple[int, int]]] = []  # for a step that does not fail
        for part in self._parts:
            if isinstance(part, Operator):
                assert part.tally and callable(part.action)
                before = cpu.weights_skipped
                part.action(batch, *map(view, part.arguments))
                counted.append((part.tally, (cpu.weights_skipped - before, 0)))
                continue
            caches = [state[layer] for layer in part.caching for state in states]
            recurrences = [
                _advance(cpu, kernel, state[layer], span)
                for layer, kernel in part.recurrent
                for state, span in zip(states, batch.spans, strict=True)
            ]
            marks = cpu.native.run(
                part.native, arrays, batch.sparse, spans, batch.wanted, caches, recurrences
            )
            counted += zip(part.tallies, marks, strict=True)
        for tally, (skipped, ruled_out) in counted:
            tally.skipped += skipped
            tally.ruled_out += ruled_out
        return [view(result) for result in self._results]

    def _list(self, operators: Sequence[Operator]) -> _List:
        made = _List()
        for _, group in groupby(operators, lambda operator: id(operator.tally)):
            of_layer = list(group)
            for action, arguments, _, layer in of_layer:
                if layer is not None and isinstance(arguments[0], CpuRecurrence):
                    made.recurrent.append((layer, arguments[0]))
                elif layer is not None:
                    made.caching.append(layer)
                getattr(made.native, str(action))(*map(self._native, arguments))
            if tally := of_layer[0].tally:
                made.native.mark()
                made.tallies.append(tally)
        return made

    def _native(self, argument: object) -> object:
        if isinstance(x := argument, Symbol):
            return self._arrays[x.matrix], x.matrix.width, x.first, x.size
        return argument.native if isinstance(argument, CpuRecurrence) else argument


def _share_arrays(
    operators: Sequence[Operator], given: Sequence[Matrix], results: Sequence[Symbol]
) -> tuple[dict[Matrix, int], list[tuple[int, bool]]]:
    """The number of each matrix's array, and the width and `wanted` of those after the given ones.

    A matrix takes over the array of one that no later operator needs.
    """
    used = [[x.matrix for x in each.arguments if isinstance(x, Symbol)] for each in operators]
    last = {matrix: index for index, matrices in enumerate(used) for matrix in matrices}
    last |= dict.fromkeys([*given, *(result.matrix for result in results)], len(used))
    arrays = {matrix: number for number, matrix in enumerate(given)}
    sizes = [(matrix.width, matrix.wanted) for matrix in given]
    free: set[int] = set()
    for index, matrices in enumerate(used):
        for matrix in (matrix for matrix in matrices if matrix not in arrays):
            if fitting := [number for number in free if sizes[number][1] == matrix.wanted]:
                _, number = min((abs(sizes[n][0] - matrix.width), n) for n in fitting)
                free.remove(number)
                sizes[number] = max(sizes[number][0], matrix.width), matrix.wanted
            else:
                number = len(sizes)
                sizes.append((matrix.width, matrix.wanted))
            arrays[matrix] = number
        free.update(arrays[matrix] for matrix in matrices if last[matrix] == index)
    return arrays, sizes[len(given) :]


def _advance(
    cpu: CpuBackend, kernel: CpuRecurrence, state: Snapshots, span: Span
) -> tuple[Any, ...]:
    """Gives the state the snapshots that the native call will fill. If that fails, they lie past
    the sequence's tokens, where nothing reads them."""
    spec, count = kernel.spec, span.rows.stop - span.rows.start
    stops: list[tuple[int, np.ndarray]] = []

    def stop(before: Handle | None, part: slice) -> Handle:
        stops.append((part.stop - part.start, cpu.empty([kernel.native.snapshot_floats])))
        return stops[-1][1]

    kept = replay = None
    if is_replayable(count):
        kept = cpu.empty((count, spec.inputs)), cpu.empty((count, spec.rates))
        replay = cpu.recurrence(kernel, *kept)
    state.advance(span.start, count, stop, replay)
    return state.held.get(span.start), stops, kept
