"""How long the processor's part of preparing a model takes."""

from hotcold.offline.job import Job

# Processor seconds for a billion weights, on one core of an AMD EPYC (Zen 3) with AVX2.
_ENCODING = 20  # any that is read and quantized
_RUNNING = 90  # any that every calibration token meets
_COPYING = 2  # any that is imported
_FULL_EFFORT = 20  # times the work of running, with the text that it generates


def preparing_seconds(job: Job) -> float:
    """Predicted wall time on the job's threads, without any download."""
    config = job.config
    if job.imported:
        return _COPYING * config.parameters / 1e9
    running = _RUNNING * (_FULL_EFFORT if job.recipe.effort == "full" else 1)
    return (_ENCODING * config.parameters + running * config.block_weights) / 1e9 / job.threads
