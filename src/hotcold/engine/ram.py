"""From the user's RAM budget to the weights that a model is built from, and its KV cache's size."""

import sys

import numpy as np

from hotcold.backends.cpu import CpuBackend
from hotcold.config import ModelConfig
from hotcold.engine.options import LoadOptions
from hotcold.errors import InputError
from hotcold.formats.packed import PackedFile
from hotcold.formats.profile import Profile
from hotcold.layer_spec import AttentionSpec
from hotcold.machine import free_memory_bytes, own_memory_bytes
from hotcold.model.streamed import StreamedLayers
from hotcold.model.transformer import Transformer
from hotcold.model.windows import most_held
from hotcold.progress import progress, say
from hotcold.weights.budget import (
    GIB,
    MIB,
    PROMPT_TOKENS,
    divide,
    gib_above,
    most_tokens,
    working_bytes,
)
from hotcold.weights.contents import Contents, OnGpu
from hotcold.weights.store import Traffic, WeightStore

Weights = PackedFile | WeightStore

# Under a budget that binds, a recurrent model runs this many sequences at once, each with two
# snapshots, and keeps this many more snapshots as checkpoints.
RECURRENT_SEQUENCES, CHECKPOINTS = 4, 6
# Of the free memory, the default budget leaves this share to other programs, within these bounds.
_MARGIN, _LEAST_MARGIN, _MOST_MARGIN = 0.1, 256 * MIB, 2 * GIB
# A cache takes memory only as it fills. Unless the user sets a budget, weights that fit beside
# this many tokens stay in RAM: the disk would slow every token for a cache that may never be used.
_USUAL_TOKENS = 4096


def default_budget() -> int | None:
    """In bytes, with what the process has already. None where the system does not say."""
    if (free := free_memory_bytes()) is None:
        return None
    return own_memory_bytes() + less_margin(free)


def less_margin(free: int) -> int:
    return free - min(max(int(_MARGIN * free), _LEAST_MARGIN), _MOST_MARGIN)


def process_bytes(config: ModelConfig) -> int:
    """The part of a budget that is neither weights nor KV cache."""
    return own_memory_bytes() + working_bytes(config)


class Ram:
    """The budget of one load."""

    def __init__(self, packed: PackedFile, cpu: CpuBackend, options: LoadOptions) -> None:
        self._packed, self._cpu, self._options = packed, cpu, options
        self._contents, self._given = Contents(packed), options.ram_budget is not None
        budget = default_budget() if options.ram_budget is None else options.ram_budget * GIB
        self.process_bytes = process_bytes(packed.config)
        self._room = (sys.maxsize if budget is None else int(budget)) - self.process_bytes
        # These are set by `open`.
        self._with_gpu = False
        self.store: WeightStore | None = None  # unless the whole model fits
        self.kv_tokens = 0  # what the budget leaves room for, over all sequences

    @property
    def binds(self) -> bool:
        """Whether the sequences must keep to `kv_tokens`."""
        return self._given or self.store is not None

    def traffic(self) -> Traffic:
        """Running totals, which stay 0 if the model fits. Any thread may ask."""
        return self.store.traffic() if self.store else Traffic()

    def allows_context(self, tokens: int) -> bool:
        """Whether its cache fits beside all weights, or else is small beside them."""
        spare = self._room - self._packed.size
        if spare <= self.state_bytes(_USUAL_TOKENS):
            return self.state_bytes(tokens) <= self._room // 10
        return self.state_bytes(tokens, one_sequence=not self._given) <= spare

    def crowds_weights(self, tokens: int) -> bool:
        """Whether, under a budget that the user has set, such a cache would push much to disk."""
        cache = self.state_bytes(tokens)
        return self._given and cache > max(self._room - self._packed.size, self._room // 4)

    def open(self, kv_tokens: int, gpu: OnGpu | None = None) -> Weights:
        """The mapped file, checked, if all of it fits. Otherwise a store, which `finish` fills."""
        self.store, self.kv_tokens, self._with_gpu = None, kv_tokens, gpu is not None
        gpu = gpu or OnGpu()
        sizes, cache = self._contents.sizes(gpu), self.state_bytes(kv_tokens, gpu.first_layer)
        spare = self._room - self._packed.size
        usual = self.state_bytes(min(kv_tokens, _USUAL_TOKENS), gpu.first_layer)
        if spare >= (cache if self._given else usual):
            if gpu.first_layer is None:  # a GPU's pool has been sized already
                self.kv_tokens = max(kv_tokens, most_tokens(self.state_bytes, spare))
        elif self._room - cache >= sizes.least:
            tiers, load = divide(sizes, self._room - cache), self._cpu.load_expert
            self.store = WeightStore(self._packed, self._contents, tiers, load, gpu.whole_layers)
            return self.store
        else:
            self._fall_short(min(sizes.least, self._packed.size), cache, kv_tokens)
        self._packed.verify()
        return self._packed

    def finish(
        self, model: Transformer, profile: Profile | None, on_gpu: np.ndarray | None = None
    ) -> None:
        """Takes the model that was built from what `open` gave. Says what lies where, and reads
        the likeliest experts, except those that `on_gpu`, (layers, experts) bool, flags."""
        if not (store := self.store):
            return
        tiers = store.tiers
        if not self._with_gpu:  # whose buffers have been sized already
            model.chunk_tokens = PROMPT_TOKENS
        if tiers.sizes.layers:
            model.stages[0] = StreamedLayers(model.layers, store.stream)
        title = f"The model is larger than the RAM budget: {tiers}."
        with progress(title, tiers.slots, self._options.quiet or not tiers.on_disk) as advance:
            for _ in store.fill(profile, on_gpu):
                advance()

    def _fall_short(self, weights: int, cache: int, kv_tokens: int) -> None:
        needs = (
            f"this model needs at least {gib_above(self.process_bytes + cache + weights):g} GiB, "
            f"of which {cache / GIB:.2f} are for a KV cache of {kv_tokens} tokens (see -c)"
        )
        if (budget := self._options.ram_budget) is not None:
            raise InputError(f"a RAM budget of {budget:g} GiB is too small: {needs}")
        say(f"Warning: too little memory is free, so it may be very slow: {needs}.")

    def state_bytes(
        self, tokens: int, layers: int | None = None, one_sequence: bool = False
    ) -> int:
        """What the first layers, or all, keep of sequences with this many tokens in all. Many short
        ones fill sliding layers too, where one long one does not."""
        total = 0
        for spec in self._packed.config.layer_specs[:layers]:
            if not isinstance(mixer := spec.mixer, AttentionSpec):
                total += mixer.snapshot_bytes * (2 * RECURRENT_SEQUENCES + CHECKPOINTS)
            elif mixer.lender is None:
                held = most_held(mixer.window) if one_sequence and mixer.window else tokens
                total += self._cpu.cache_bytes(mixer, min(tokens, held))
        return total
