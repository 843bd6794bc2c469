"""How long the processor's part of preparing a model takes."""

from hotcold.offline.job import Job
from hotcold.offline.quantizing.quantize import FACTORS
from hotcold.offline.workload import Workload, workload

# Processor seconds for a billion weights, on an AMD EPYC (Zen 3) with AVX2.
_COPYING = 2  # of a model that is imported
_READING = 3  # once, from bfloat16
_DEQUANTIZING = 12  # more, from a source with under 8 bits a weight
_ENCODING = 17
_FACTOR = 0.1  # more, for each factor of the compensation
_EXPERT = 10  # more, to fit one to its tokens
_NGRAM = 6  # to read a table of them and round it
_PREDICTOR = 1000  # more, roughly, for an FFN that gets one
_SOURCE_TOKEN, _PACKED_TOKEN, _GENERATED_TOKEN = 0.02, 0.013, 0.04  # for each that meets them

_NARROW = 450  # the width at which a token's other work takes as long as its products
_ACTIVATION_TOKENS = 400  # that the check of the activation runs
_EXPERT_READS = 3
_RECEIVING = 5  # processor seconds for a gigabyte of download
_SERIAL = 0.03  # the share of the work that only one thread is assumed to do
_START = 3  # seconds


def preparing_seconds(job: Job) -> float:
    """Predicted wall time on the job's threads, if any download keeps up."""
    if job.imported:
        return _START + _COPYING * job.config.parameters / 1e9
    work = workload(job)
    seconds = (_packing(job, work) + _running(job, work) + _RECEIVING * job.download_bytes) / 1e9
    return _START + seconds * (_SERIAL + (1 - _SERIAL) / job.threads)


def _packing(job: Job, work: Workload) -> float:
    """Nanoseconds of the work that follows the number of weights."""
    config, layers = job.config, job.config.layer_specs
    routed = sum(layer.units * layer.experts.expert.weights for layer in layers if layer.experts)
    reading = _READING + _DEQUANTIZING * (0 < job.source_bytes < config.parameters)
    reads = 1 if job.download_bytes else 2  # the activation is checked on a source that is here
    encoding = _ENCODING + _FACTOR * FACTORS[job.recipe.effort] * work.compensated
    total: float = (
        reading * (reads * config.parameters + (_EXPERT_READS - 1) * routed) + _EXPERT * routed
    )
    total += encoding * (config.parameters - routed * job.kept_experts)
    total += _NGRAM * config.ngram_weights * (2 if work.generated else 1)
    if job.by_neuron:
        total += _PREDICTOR * sum(layer.neurons.weights for layer in layers if layer.neurons)
    if work.generated:  # by a draft, which is packed first
        total += (reading + _ENCODING) * config.parameters
    return total


def _running(job: Job, work: Workload) -> float:
    """Nanoseconds of the work that follows the number of tokens."""
    config, head = job.config, job.config.vocab_size * job.config.width
    everywhere = _SOURCE_TOKEN * _ACTIVATION_TOKENS + _GENERATED_TOKEN * work.generated
    fitting = (_PACKED_TOKEN if work.runs_packed else _SOURCE_TOKEN) * work.fit
    in_layers = everywhere + fitting + _SOURCE_TOKEN * work.checked + _PACKED_TOKEN * work.measured
    in_head = everywhere + (_SOURCE_TOKEN + _PACKED_TOKEN * work.levels) * work.checked / 2
    return (in_layers * config.block_weights + in_head * head) * (1 + _NARROW / config.width)
