"""How much memory preparing a model takes, at most. `python -m benchmarks large-prepare` compares
that with what it does take."""

from hotcold.backends.cpu import CpuBackend
from hotcold.backends.source import SMALL_EXPERT
from hotcold.loading.state_sizes import StateSizes
from hotcold.offline.experts import MOST_OWN, POOLED, SCORED
from hotcold.offline.job import Job
from hotcold.offline.profiling.layerwise import BATCH
from hotcold.offline.profiling.profile import ROUTED_BATCH
from hotcold.offline.quality.sliced import vocabulary_slices
from hotcold.offline.quantizing.quantize import FACTORS
from hotcold.offline.spill import GROUP_BYTES
from hotcold.offline.tables import SLICES_A_STEP
from hotcold.offline.text import more_text
from hotcold.offline.workload import Workload, workload
from hotcold.parts.common.layer import LayerSpec
from hotcold.parts.common.specs import ExpertsSpec, NeuronSpec, SiteSpec
from hotcold.rows.encode import SLAB
from hotcold.sources.deferred import kept_sites
from hotcold.weights.budget import MIB

_FLOAT = 4
_PROCESS = 150 * MIB  # Python with its libraries, and what the allocator keeps
_TOKEN = 1600  # bytes of a tokenizer, for each token of the vocabulary
_DOWNLOAD = 200 * MIB  # the pieces that are arriving
_THREAD = 24 * MIB  # the blocks of a matrix that one works on
_SLICE_VALUE = 24  # bytes for each weight of a slice of the head, or for each of its logits
_MARGIN = 1.1  # for what reading a layer holds for a moment
_TORCH = 600 * MIB
_PREDICTOR_SAMPLES = 600 * MIB  # several floats for each neuron on a sample of tokens


def preparing_bytes(job: Job) -> int:
    """The most that the process holds at one time. A full effort also maps a draft of the model,
    which does not count, since the system can drop its pages."""
    config = job.config
    held = _PROCESS + _TOKEN * config.vocab_size + min(_DOWNLOAD, job.download_bytes)
    largest = max(layer.stored_weights for layer in config.layer_specs)
    if job.imported:
        return held + _FLOAT * (largest + config.vocab_size * config.width)
    work = workload(job)
    states = _FLOAT * config.hidden_size * (work.fit + work.checked + work.measured)
    layers = max(_layer_bytes(job, layer, work) for layer in set(config.layer_specs))
    scored, most = work.checked // 2, largest // SLICES_A_STEP
    rows = vocabulary_slices(config, scored, most)[0].stop
    tables = (job.threads + 1) * _SLICE_VALUE * rows * max(config.width, scored)
    generating = 0
    if work.generated:
        sizes = StateSizes(config, CpuBackend(1))
        generating = more_text.BATCH * (sizes.cache(more_text.LENGTH) + sizes.running)
    return round(held + states + max(_MARGIN * layers, tables, generating))


def _layer_bytes(job: Job, layer: LayerSpec, work: Workload) -> float:
    """What lasts for the layer, and the largest of what its steps hold in turn."""
    kept, bits = kept_sites(layer), job.config.split_bits(job.recipe.bits)[0]
    passing = [site.weights for site in layer.sites if site not in kept]
    source = _FLOAT * (sum(site.weights for site in kept) + max(passing, default=0))
    tables = sum(count * length for count, length in layer.tables.values())
    packed = (bits + 1) / 8 * (sum(site.weights for site in layer.sites) + tables)
    inputs = 0 if work.runs_packed else sum(site.inputs for site in layer.sites) + job.config.width
    recorded = _FLOAT * work.fit * inputs
    steps = [max((_site_bytes(job, site, work) for site in layer.sites), default=0)]
    if layer.experts:
        steps.append(_experts_bytes(job, layer.experts, work))
    if layer.neurons and job.by_neuron:
        steps.append(_predictor_bytes(job, layer.neurons, work))
    caches = layer.snapshot_bytes * 2 * work.checked // more_text.LENGTH
    if table := layer.ngrams:  # the texts' rows: as they are, rounded, and while they are joined
        source += 3 * _FLOAT * (work.fit + work.checked) * table.heads * table.length
    return source + max(packed, recorded) + caches + max(steps) + job.threads * _THREAD


def _site_bytes(job: Job, site: SiteSpec, work: Workload) -> float:
    """Of running it, and of encoding it."""
    feedback = _feedback_bytes(job, site, work, work.fit)
    token = _FLOAT * (2 * site.inputs + 2 * site.outputs)
    if work.runs_packed:
        return work.fit * token + feedback
    return max(min(work.fit, ROUTED_BATCH if job.config.routed else BATCH) * token, feedback)


def _feedback_bytes(job: Job, site: SiteSpec, work: Workload, tokens: int) -> float:
    if not work.compensated:
        return 0
    factors = FACTORS[job.recipe.effort]
    fitting = site.inputs * (3 * min(tokens, 2 * BATCH) + 6 * factors)
    encoding = min(SLAB, site.weights) + factors * (2 * site.inputs + site.outputs)
    return _FLOAT * max(fitting, encoding)


def _experts_bytes(job: Job, spec: ExpertsSpec, work: Workload) -> float:
    """None of it grows with their number."""
    expert, picks = spec.expert, spec.routing.picks
    at_once = job.threads if expert.weights <= SMALL_EXPERT else 1
    tokens = min(work.fit, MOST_OWN[job.recipe.effort]) + POOLED
    sample = _FLOAT * tokens * 4 * (expert.width + expert.count)
    feedback = max(_feedback_bytes(job, site, work, tokens) for site in expert.sites)
    each = 1.5 * _FLOAT * expert.weights + sample + feedback
    scores = 3 * _FLOAT * SCORED * (expert.width + expert.count)
    measuring = GROUP_BYTES + 3 * _FLOAT * min(BATCH, work.checked // 2) * picks * expert.width
    return at_once * each + _FLOAT * work.fit * expert.width + max(scores, measuring)


def _predictor_bytes(job: Job, spec: NeuronSpec, work: Workload) -> float:
    """The closed form has copies of the gates and of the inputs, and their covariance."""
    floats = spec.width * (3 * spec.count + 4 * spec.width + 2 * work.fit)
    training = _TORCH + work.fit * spec.count if job.recipe.effort == "full" else 0
    return _FLOAT * floats + _PREDICTOR_SAMPLES + training
