"""The memory and the time that preparing is predicted to take."""

from dataclasses import replace

from benchmarks.common.shapes import qwen3_5_27b
from benchmarks.common.synthetic_mixtures import mixture_config
from hotcold.offline.duration import preparing_seconds
from hotcold.offline.job import Job
from hotcold.offline.memory import preparing_bytes
from hotcold.offline.recipe import make_recipe


def job(config, threads=2, **settings):
    recipe = make_recipe(**settings)
    return Job(name="model", config=config, recipe=recipe, threads=threads, usual_bits=recipe.bits)


def test_a_27b_needs_under_4_gb_whatever_its_layers():
    needed = preparing_bytes(job(qwen3_5_27b()))
    assert needed == preparing_bytes(job(qwen3_5_27b(4))) and 2.6e9 < needed < 4e9
    assert preparing_bytes(job(qwen3_5_27b(), effort="full")) > 1.5 * needed


def test_more_experts_take_more_time_but_no_more_memory():
    few, many = (
        job(mixture_config(width=2048, layers=8, experts=count, picks=8, neurons=768))
        for count in (64, 512)
    )
    assert preparing_bytes(few) == preparing_bytes(many)
    assert preparing_seconds(many) > 4 * preparing_seconds(few)


def test_more_threads_take_less_time_and_more_memory():
    two = job(qwen3_5_27b())
    eight = replace(two, threads=8)
    assert preparing_seconds(two) / 4 < preparing_seconds(eight) < preparing_seconds(two) / 3
    assert preparing_bytes(eight) > preparing_bytes(two)
