"""Times a synthetic mixture's long prompt, with its experts streamed to the card and on the CPU."""

import time

import numpy as np

from benchmarks.gpu.default_format import inside_budget, mixture_file, placed
from hotcold.model.gpu.check import TOLERANCE
from hotcold.model.transformer import Chunk
from hotcold.placement import memory
from hotcold.placement.demand import packed_demand
from hotcold.placement.placement import Streaming
from hotcold.placement.prompts import PromptCost

_COMPARED = 32  # the last tokens, whose logits must agree


def read(model, text):
    """The seconds that it takes, and the last tokens' logits."""
    state, start = model.new_state(len(text)), time.perf_counter()
    for first in range(0, len(text), model.chunk_tokens):
        part = text[first : first + model.chunk_tokens]
        outputs = min(len(part), _COMPARED) if first + len(part) == len(text) else 0
        logits = model.step([Chunk(state, part, len(text), outputs)])
    return time.perf_counter() - start, logits


def time_prompt(args, folder, report, save):
    """No expert is hot. Streaming is forced, so that the cost model's choice can be judged."""
    packed, tiny = mixture_file(args, folder), args.shape == "tiny"
    config, length = packed.config, args.prompt if tiny else memory.LONGEST_STEP
    text = np.random.default_rng(0).integers(0, config.vocab_size, length).tolist()
    unit = int(memory.unit_bytes(config.layer_specs[0], next(iter(packed.layers())))[0])
    step = max(length, memory.step_tokens(config))
    streaming = Streaming(step, memory.buffer_bytes(config, step, unit, unit * config.ffn_units))
    logits = []
    for name, way in (("streamed", streaming), ("on_cpu", None)):
        model = None  # frees its VRAM
        model, hardware = placed(packed, args, length, ffn=False, streaming=way, stream_from=2)
        if not tiny:  # compiles the kernels, and maps the file's pages
            read(model, text if way else text[: model.chunk_tokens])
        before, (seconds, found) = model.device.uploaded, read(model, text)
        cost = PromptCost(packed_demand(packed, 0), hardware, model.placement.layers)
        report[name] = {
            "tokens": length,
            "tokens_per_second": length / seconds,
            "predicted_tokens_per_second": cost.rate(way) if way else cost.rate_on_cpu(),
            "weight_bytes_moved": model.device.uploaded - before,
        }
        logits.append(found)
        inside_budget(model)
        save()
    rates = [report[name]["tokens_per_second"] for name in ("streamed", "on_cpu")]
    errors = np.linalg.norm(logits[0] - logits[1], axis=1) / np.linalg.norm(logits[1], axis=1)
    report |= {
        "speedup": rates[0] / rates[1],
        "logit_error": float(np.median(errors)),  # since a router's near tie may fall either way
        "predicted_to_pay_from": cost.stream_from(streaming),
        "staging_bandwidth": hardware.staging_bandwidth,
        "cpu_tflops": hardware.cpu_tflops,
        "gpu_tflops": hardware.gpu_tflops,
    }
    print(f"a prompt: {rates[0]:.0f} tokens/s streamed, {rates[1]:.0f} on the CPU", flush=True)
    if not report["logit_error"] <= TOLERANCE:
        raise RuntimeError(f"streamed experts change the logits by {report['logit_error']:.0%}")
