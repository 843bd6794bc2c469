"""When a mixture's cold experts stream to the GPU, in how long steps, and what that takes."""

import json
from dataclasses import replace

import pytest
from budgets import count_only_the_model
from commands import call

from benchmarks.common.synthetic_qwen4 import FLASH_NEXT
from hotcold.placement import memory
from hotcold.placement.blank import blank_shape
from hotcold.placement.hardware import NAMED
from hotcold.placement.index import place_demand
from hotcold.placement.pinned import pinned_bytes, streaming_bytes
from hotcold.placement.prompts import PromptCost
from hotcold.sources.shapes import Shape
from hotcold.weights.budget import PROMPT_TOKENS, step_bytes

FIELDS = {"layers": 8, "width": 2048, "ffn_width": 768, "heads": 16, "kv_heads": 2}
FIELDS |= {"vocab_size": 500, "gated": True, "activation": "silu", "experts": 512, "picks": 8}
FIELDS |= {"skew": 0.5, "context": 8192}
BLANK = blank_shape(Shape(**FIELDS))
DEMAND, PC, GIB = BLANK.demand(0), NAMED["pc-high"], 1 << 30


def placed(gib, tokens=8192, **machine):
    """Without hot experts, so that no program is solved."""
    return place_demand(DEMAND, replace(PC, **machine), int(gib * GIB), tokens, ffn=False)


def test_steps_are_as_long_as_the_budget_and_the_context_allow():
    lengths = [placed(gib).streaming.tokens for gib in (2, 4, 16)]
    assert lengths == sorted(set(lengths)) and lengths[-1] == memory.LONGEST_STEP
    assert placed(16, tokens=1500).streaming.tokens == 1500


def test_a_step_grows_only_while_that_is_useful():
    assert placed(16, gpu_tflops=1, cpu_tflops=0.1).streaming.tokens < memory.LONGEST_STEP


def test_the_rates_decide_from_what_length_experts_stream():
    usual = placed(16)
    assert placed(16, cpu_tflops=0.1).stream_from < usual.stream_from
    assert usual.stream_from < placed(16, link_bandwidth=10).stream_from
    assert placed(16, link_bandwidth=0.1).streaming is placed(16, gpu_tflops=0.1).streaming is None
    cost = PromptCost(DEMAND, PC, usual.layers)
    streamed = cost.seconds(usual.stream_from, usual.streaming.buffer)
    assert usual.stream_from / streamed == pytest.approx(cost.rate_on_cpu(), rel=0.01)


def test_layers_on_the_cpu_leave_room_for_long_steps_and_count_their_ram():
    demand = blank_shape(Shape(**FIELDS | {"layers": 200})).demand(0)
    roomy, tight = (
        place_demand(demand, replace(PC, ram=ram), 3 * GIB, 8192, ffn=False) for ram in (192, 1)
    )
    assert not roomy.layers[0].on_gpu and roomy.vram <= 3 * GIB
    assert roomy.streaming.tokens > tight.streaming.tokens
    step = roomy.streaming._replace(tokens=4096)
    more = streaming_bytes(demand.config, step, 1) - streaming_bytes(demand.config, step, 0)
    assert more == step_bytes(demand.config, 4096 - PROMPT_TOKENS)


def test_nothing_is_set_aside_if_every_expert_fits():
    assert place_demand(DEMAND, PC, 16 * GIB, 8192).streaming is None


def test_the_buffers_count_in_both_budgets():
    placement = placed(4)
    plain, buffers = replace(placement, streaming=None), 2 * placement.streaming.buffer
    parts = DEMAND.config, BLANK.outer, BLANK.layers
    vram, without = (memory.placed_bytes(*parts, each, 8192) for each in (placement, plain))
    assert vram == placement.vram and buffers < vram - without <= 4 * GIB / 16
    ram, without = (pinned_bytes(DEMAND.config, each) for each in (placement, plain))
    assert without + buffers < ram <= GIB / 2


def test_plan_predicts_the_prompt_rate(tmp_path, capsys):
    (path := tmp_path / "shape.json").write_text(json.dumps(FIELDS))
    (machine := tmp_path / "pc.json").write_text(
        '{"cpu_bandwidth": 50, "vram": 8, "gpu_bandwidth": 400, "link_bandwidth": 25, '
        '"ram": 6, "disk_bandwidth": 3}'
    )
    arguments = "plan", str(path), "--hardware", str(machine), "--disable-gpu-index"
    prompt = json.loads(call(capsys, *arguments, "--json").out)["prompt"]
    rate = prompt["predicted_tokens_per_second"]
    assert rate > 2 * prompt["predicted_tokens_per_second_without_streaming"]
    assert rate > 2 * prompt["predicted_tokens_per_second_with_disk"]
    assert f"Predicted for a long prompt: {rate:,.0f} tokens/s" in call(capsys, *arguments).out


def test_a_card_takes_qwen4s_layers_after_the_ngrams_and_streams_its_prompts(
    tmp_path, capsys, monkeypatch
):
    count_only_the_model(monkeypatch)
    (path := tmp_path / "config.json").write_text(json.dumps(FLASH_NEXT))

    def plan(vram):
        speeds = {"cpu_bandwidth": 50, "gpu_bandwidth": 500, "link_bandwidth": 25}
        machine = speeds | {"ram": 32, "vram": vram, "disk_bandwidth": 3}
        (described := tmp_path / "pc.json").write_text(json.dumps(machine))
        return call(capsys, "plan", path, "--hardware", described, "--json").json()

    card, alone = plan(12), plan(0)
    assert [layer["on_gpu"] for layer in card["layers"]] == [False] * 2 + [True] * 47
    assert 11 * GIB < card["gpu_bytes"] <= 12 * GIB and card["prompt"]["step_tokens"] >= 2048
    rate = "predicted_tokens_per_second"
    assert card["disk"]["runs"] and card["disk"][rate] > alone["disk"][rate]
    assert card["prompt"][f"{rate}_with_disk"] > 2 * alone["prompt"][f"{rate}_with_disk"]
