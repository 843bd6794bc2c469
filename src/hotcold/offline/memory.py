"""How much memory preparing a model takes."""

from hotcold.offline.job import Job


def preparing_bytes(job: Job) -> int:
    """The most that the process holds at one time."""
    config = job.config
    sites = [site for layer in config.layer_specs for site in layer.sites]
    for layer in config.layer_specs:
        sites += layer.experts.expert.sites if layer.experts else ()
    largest = max(site.weights for site in sites)
    return 0 if job.imported else round(4 * max(1.5 * largest, config.vocab_size * config.width))
