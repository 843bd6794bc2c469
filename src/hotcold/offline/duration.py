"""How long the processor's part of preparing a model takes."""

from hotcold.offline.job import Job
from hotcold.offline.quantizing.quantize import FACTORS
from hotcold.offline.workload import workload

# Processor seconds for a billion weights, on an AMD EPYC (Zen 3) with AVX2.
_COPYING = 2  # of a model that is imported
_READING = 3  # once, from bfloat16
_DEQUANTIZING = 6  # more, from a source with under 8 bits a weight
_ENCODING = 17
_FACTOR = 0.08  # more, for each factor of the compensation
_SOURCE_TOKEN, _PACKED_TOKEN = 0.021, 0.014  # for each token that meets them
_GENERATED_TOKEN = 0.03
_EXPERT_READS = 3
_SERIAL = 0.03  # the share of the work that only one thread does
_START = 2  # seconds


def preparing_seconds(job: Job) -> float:
    """Predicted wall time on the job's threads, without any download."""
    config = job.config
    if job.imported:
        return _START + _COPYING * config.parameters / 1e9
    work, head = workload(job), config.vocab_size * config.width
    specs = [layer.experts for layer in config.layer_specs if layer.experts]
    routed = sum(spec.routing.experts * spec.expert.weights for spec in specs)
    reading = _READING + _DEQUANTIZING * (0 < job.source_bytes < config.parameters)
    encoded = config.parameters - routed * job.kept_experts
    each = _ENCODING + _FACTOR * FACTORS[job.recipe.effort] * work.compensated
    fitting = (_PACKED_TOKEN if work.runs_packed else _SOURCE_TOKEN) * work.fit
    running = fitting + _SOURCE_TOKEN * work.checked + _PACKED_TOKEN * work.measured
    scoring = (_SOURCE_TOKEN + _PACKED_TOKEN * work.levels) * work.checked / 2
    seconds = reading * (config.parameters + (_EXPERT_READS - 1) * routed) + each * encoded
    seconds += running * config.block_weights + scoring * head
    if work.generated:  # by a draft, which is packed first
        seconds += (reading + _ENCODING) * config.parameters
        seconds += _GENERATED_TOKEN * work.generated * (config.block_weights + head)
    return _START + seconds / 1e9 * (_SERIAL + (1 - _SERIAL) / job.threads)
