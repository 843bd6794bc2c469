"""Divides a RAM budget among the process, the weights and the states of its sequences."""

from functools import partial
from typing import NamedTuple

import numpy as np

from hotcold.backends.cpu import CpuBackend
from hotcold.config import ModelConfig
from hotcold.errors import InputError
from hotcold.formats.packed import PackedFile
from hotcold.formats.profile import Profile
from hotcold.loading.elastic import ElasticCache
from hotcold.loading.options import LoadOptions
from hotcold.loading.state_sizes import LEAST_SNAPSHOTS, Memory, StateSizes
from hotcold.model.transformer import CHUNK_TOKENS
from hotcold.progress import say
from hotcold.system.memory import free_memory_bytes, memory_bytes, own_memory_bytes
from hotcold.weights.budget import (
    GIB,
    LATER,
    MIB,
    MOST_OUTPUTS,
    Tiers,
    divide,
    gib_above,
    logits_bytes,
    most_tokens,
    working_bytes,
)
from hotcold.weights.contents import Contents, OnGpu
from hotcold.weights.disk_rows import with_ngrams_on_disk
from hotcold.weights.layer_stream import LayerStream
from hotcold.weights.lending import promised_bytes
from hotcold.weights.tiered import Traffic, WeightStore

Weights = PackedFile | WeightStore

# Of the free memory, the default budget leaves this share to other programs, within these bounds.
_MARGIN, _LEAST_MARGIN, _MOST_MARGIN = 0.1, 256 * MIB, 2 * GIB
# Unless the user sets a budget or a context, weights that fit beside this many tokens stay in RAM,
# and the context gives way: the disk would slow every token for a cache that may never be used.
USUAL_TOKENS = 4096
_FEWEST_TOKENS = 256  # to which the default budget cuts a context, before it refuses the model
# Sequences share each read from disk, so a recurrent model keeps room for so many more if it can.
_MORE_SEQUENCES = 4
_REQUESTS_SHARE = 32  # with weights on disk, a server's get this part of what could hold more
_SNAPSHOTS_SHARE = 16  # they take a sixteenth of the machine's memory at most
_USUAL_SNAPSHOTS, _MOST_SNAPSHOTS = 6, 512  # the bounds on that share
_ROOMY = GIB  # spare bytes, beyond a second context
_MORE_EXPERTS = " More experts stay in RAM while prompts and the KV cache leave room."


class Shares(NamedTuple):
    """What the budget leaves to the sequences."""

    longest: int  # tokens that one of them can come to
    pool: Memory
    spare: int  # of the pool's bytes, those that a sequence of the whole context does not need
    snapshots: int  # of a recurrent model, beside those of running sequences
    outputs: int  # rows of logits in a step
    roomy: bool  # whether there is surely room for more beside this model
    requests: int  # bytes outside the pool, that a server's requests get in place of weights


class Division(NamedTuple):
    """What a budget does with a model."""

    tokens: int  # of the context, which the default budget may cut
    tiers: Tiers | None  # None if the whole file is mapped
    least: float  # GiB: the least budget that works, with this context
    refusal: str | None = None  # if this one does not
    shares: Shares | None = None  # if it does


def default_budget() -> int:
    """In bytes, with what the process has already, or is still reading for an earlier load."""
    promised = promised_bytes()
    return own_memory_bytes() + promised + less_margin(free_memory_bytes() - promised)


def budget_bytes(options: LoadOptions) -> int:
    """For the whole process: the one that was set, or else the default."""
    return default_budget() if options.ram_budget is None else int(options.ram_budget * GIB)


def less_margin(free: int) -> int:
    return free - min(max(int(_MARGIN * free), _LEAST_MARGIN), _MOST_MARGIN)


def process_bytes(config: ModelConfig) -> int:
    """The part of a budget that is neither weights nor KV cache."""
    return promised_bytes() + own_memory_bytes() + working_bytes(config)


class Ram:
    """The budget of one load."""

    shares: Shares  # set by `open`

    def __init__(self, packed: PackedFile, cpu: CpuBackend, options: LoadOptions) -> None:
        self._packed, self._cpu, self._options = packed, cpu, options
        self._contents, self._given = Contents(packed), options.ram_budget is not None
        self.measure()
        self.store: WeightStore | None = None  # set by `open`, unless the model fits
        self.experts: ElasticCache | None = None  # set by `fill`, if the store is a mixture's

    def measure(self, pinned: int = 0) -> None:
        """Counts what the process holds now, and the bytes that it will pin for a GPU. Call it
        again once a GPU's libraries are loaded, since they take hundreds of MiB."""
        packed, options = self._packed, self._options
        budget, free = budget_bytes(options), free_memory_bytes()
        self._margin = free - less_margin(free)
        self.process_bytes = process_bytes(packed.config) + pinned
        working = working_bytes(packed.config)
        # For weights and states, and what remains of that if the whole file is mapped.
        self._room = budget - self.process_bytes
        if options.allotment is not None:
            self._room = options.allotment - working - pinned
        self.allotment = self._room + working + pinned  # with which it would load like this again
        self._beside_file = self._room - packed.mapped_size
        if not self._given and options.replicas > 1:  # each takes its part, and all share the file
            self._room = (self._room + working) // options.replicas - working
            self._beside_file = (self._beside_file + working) // options.replicas - working
        self._ceiling = min(budget, self.process_bytes + self._room) - pinned

    @property
    def stream(self) -> LayerStream | None:
        return self.store.stream if self.store else None

    def traffic(self) -> Traffic:
        """Running totals, which stay 0 if the model fits. Any thread may ask."""
        return self.store.traffic() if self.store else Traffic()

    def keep_hot_experts(self) -> None:
        """Has the picks of a user's traffic fill the cache at the next start."""
        if self.experts:
            self.experts.hot.saving = True

    def rest(self) -> None:
        """After loading, and when there is nothing to run: experts fill the unused memory."""
        if self.experts:
            self.experts.rest()

    def close(self) -> None:
        """Ends the work in the background. Steps can still run."""
        if self.experts:
            self.experts.close()

    def allows_context(self, tokens: int) -> bool:
        """Whether its cache fits beside all weights, or else is small beside them."""
        if self._beside_file <= self.state_bytes(USUAL_TOKENS):
            return self.state_bytes(tokens) <= self._room // 10
        return self.state_bytes(tokens) <= self._beside_file

    def crowds_weights(self, tokens: int) -> bool:
        """Whether, under a budget that the user has set, such a cache would push much to disk."""
        return self._given and self.state_bytes(tokens) > max(self._beside_file, self._room // 4)

    def state_bytes(self, tokens: int, layers: int | None = None) -> int:
        """What it takes to run one sequence, if the first layers, or all, are on the CPU."""
        return StateSizes(self._packed.config, self._cpu, layers).least(tokens)

    def decide(self, kv_tokens: int, gpu: OnGpu) -> Division:
        """From the file's header alone. A budget that is too small is divided as the least one
        that works would be."""
        weights = self._contents.sizes(gpu)
        states = StateSizes(self._packed.config, self._cpu, gpu.first_layer)
        least_weights = min(weights.least, self._packed.mapped_size)
        most_room = self._room - weights.least

        def least(tokens: int) -> float:
            return gib_above(self.process_bytes + states.least(tokens) + least_weights)

        def within(room: int, tiers: Tiers | None = None, requests: int = 0) -> Division:
            shares = self._share_out(states, room, kv_tokens, requests)
            tokens = min(kv_tokens, shares.longest)
            return Division(tokens, tiers, least(tokens), shares=shares)

        # The lengths to try, and how much of each is worth moving weights to disk for.
        named = self._options.context
        if self._given:
            lengths, needed = [kv_tokens], kv_tokens
        elif named and states.least(named) <= self._room - least_weights:
            lengths, needed = [kv_tokens, named], named
        else:
            lengths, needed = _halves(kv_tokens), USUAL_TOKENS
        for tokens in lengths:
            if states.least(min(tokens, needed)) <= self._beside_file:
                return within(self._beside_file)
            if states.least(tokens) <= most_room:
                room = min(states.least(tokens) + _MORE_SEQUENCES * states.running, most_room)
                requests = (most_room - room) // _REQUESTS_SHARE if self._options.serving else 0
                return within(room, divide(weights, self._room - room - requests), requests)
        refusal = self._too_small(least_weights, states.least(tokens), tokens)
        return Division(tokens, divide(weights, 0), least(tokens), refusal)

    def open(self, kv_tokens: int, gpu: OnGpu | None = None) -> Weights:
        """The mapped file, checked, if all of it fits. Otherwise a store, which `fill` completes.

        The default budget may leave room for fewer tokens than these: see `shares.longest`.
        """
        self.store, self.experts, self._gpu = None, None, (gpu := gpu or OnGpu())
        division = self.decide(kv_tokens, gpu)
        if not division.shares:
            raise InputError(division.refusal)
        self.shares, tiers = division.shares, division.tiers
        if not tiers:
            self._packed.verify()
            return with_ngrams_on_disk(self._packed)
        load = self._cpu.load_expert
        self.store = WeightStore(self._packed, self._contents, tiers, load, gpu.whole_layers)
        return self.store

    def fill(self, profile: Profile | None, on_gpu: np.ndarray | None = None) -> None:
        """Once the model is built from what `open` gave: says what lies where, and begins to read
        the likeliest experts, except those that `on_gpu`, (layers, experts) bool, flags."""
        if not (store := self.store):
            return
        tiers, config, first = store.tiers, self._packed.config, self._gpu.first_layer
        if tiers.on_disk and not self._options.quiet:
            more = _MORE_EXPERTS if tiers.slots < tiers.sizes.experts else ""
            say(f"The model is larger than the RAM budget: {tiers}.{more}")
        if tiers.sizes.experts:
            set_aside = self._room + working_bytes(config) - tiers.in_ram
            # A GPU's libraries may compile a kernel in any step.
            ceiling = self._ceiling - (0 if first is None else LATER)
            states, threads = StateSizes(config, self._cpu, first), self._cpu.threads
            room = None if self._given else partial(_free_beyond, self._margin)
            self.experts = ElasticCache(
                self._packed, store, states, threads, ceiling, set_aside, room
            )
            profile = profile or self.experts.hot.blended_with(store.own_profile())
        store.fill(profile or store.own_profile(), on_gpu)

    def _share_out(self, states: StateSizes, room: int, kv_tokens: int, requests: int) -> Shares:
        """One sequence comes first. Longer steps and more snapshots get parts of the rest."""
        config = self._packed.config
        tokens = min(kv_tokens, most_tokens(states.least, room))
        rest = room - states.least(tokens)

        long_steps = logits_bytes(config, CHUNK_TOKENS - MOST_OUTPUTS)
        for_logits = long_steps if long_steps <= rest // 8 else 0
        snapshots = for_snapshots = 0
        if states.snapshot:
            usual = memory_bytes() // _SNAPSHOTS_SHARE // states.snapshot
            usual = min(max(usual, _USUAL_SNAPSHOTS), _MOST_SNAPSHOTS)
            snapshots = min(usual, LEAST_SNAPSHOTS + (rest - for_logits) // 4 // states.snapshot)
            for_snapshots = (snapshots - LEAST_SNAPSHOTS) * states.snapshot

        for_states = room - for_logits - for_snapshots
        longest = most_tokens(states.least, for_states)
        growing = states.growing(min(longest, config.context))
        pool = for_states - growing - LEAST_SNAPSHOTS * states.snapshot
        return Shares(
            longest=longest,
            pool=Memory(pool, states.cache, states.running),
            spare=pool - states.cache(tokens) - states.running,
            snapshots=snapshots,
            outputs=CHUNK_TOKENS if for_logits else MOST_OUTPUTS,
            roomy=not self._given and rest >= states.least(tokens) + _ROOMY,
            requests=requests,
        )

    def _too_small(self, weights: int, states: int, tokens: int) -> str:
        needs = (
            f"this model needs at least {gib_above(self.process_bytes + states + weights):g} GiB, "
            f"of which {states / GIB:.2f} are for a KV cache of {tokens} tokens"
        )
        if (budget := self._options.ram_budget) is not None:
            return f"a RAM budget of {budget:g} GiB is too small: {needs} (see -c)"
        has = max(0, self.process_bytes + self._room) / GIB
        return (
            f"too little memory is free for the default RAM budget of {has:.2f} GiB: {needs}. "
            "Free some, or set --ram-budget"
        )


def _free_beyond(margin: int) -> int:
    return free_memory_bytes() - margin


def _halves(tokens: int) -> list[int]:
    """This length, and ever shorter ones."""
    lengths = [tokens]
    while lengths[-1] > _FEWEST_TOKENS:
        lengths.append(max(lengths[-1] // 2, _FEWEST_TOKENS))
    return lengths
