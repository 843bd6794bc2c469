"""Runs one benchmark: `python -m benchmarks NAME [OPTIONS]`, from the repository's root."""

import importlib
import sys

# Each name's module, which has a `main()` and is imported only when it is asked for.
BENCHMARKS = {
    "against-llama-cpp": ("speed.against_llama_cpp", "The headline figures, beside llama.cpp"),
    "frontier": ("frontier.run", "Decode rate against KL, for our levels and llama.cpp's types"),
    "headline": ("frontier.headline", "The README's picture of KL against size, from kept reports"),
    "speculation": ("speed.speculation", "Speculation on code edits, quoting and prose"),
    "many-prompts": ("speed.many_prompts", "`chat_many` against one `chat` after another"),
    "steps": ("speed.steps", "Steps of a few tokens, and the serial share of a token"),
    "under-wine": ("speed.under_wine", "The Windows wheel under Wine, against Linux"),
    "trellis": ("speed.trellis", "The trellis code's squared error, and its encoder's speed"),
    "sparse-operator": ("speed.sparse_operator", "The sparse operators against the dense ones"),
    "relu-shape": ("speed.relu_shape", "Import and decode of a synthetic ReluLLaMA-7B"),
    "large-prepare": ("speed.large_prepare", "Time and memory of preparing synthetic models"),
    "download": ("speed.download", "`prepare` from a stand-in for the Hub: time, disk and kills"),
    "mixture-shape": ("speed.mixture_shape", "Synthetic Qwen3, Qwen3.5 and Nemotron 3, cut short"),
    "ram-budget": ("speed.ram_budget", "A mixture in a budget below its size"),
    "beyond-memory": ("speed.beyond_memory", "A synthetic mixture larger than this machine's RAM"),
    "ngram-table": ("speed.ngram_table", "A table of n-grams on disk, against one in memory"),
    "peak-memory": ("memory.run", "Peak memory of the library and the server, against a budget"),
    "cost-model": ("speed.cost_model", "Predicted decode rates against measured ones"),
    "gpu-check": ("gpu.timings", "The GPU engine's timings, as `make gpu-check` takes them"),
    "answers": ("quality.answers", "Right answers, beside llama.cpp's or those of sparsity 0"),
    "gguf-fidelity": ("quality.gguf_fidelity", "GGUF files against their original"),
    "mixture-fidelity": ("quality.mixture_fidelity", "A mixture of experts against transformers"),
    "t5-predictors": ("quality.t5_predictors", "Predictors fitted to real ReLU weights"),
    "train-relu": ("quality.train_relu", "A small ReLU model, trained and then prepared"),
    "activations": ("quality.activations", "Whether prepare corrects a wrong activation"),
    "train-recurrent": ("quality.train_recurrent", "A small Qwen3.5, trained and then scored"),
    "quantized-source": ("quality.quantized_source", "A model prepared from a quantized GGUF file"),
    "serving": ("serving.run", "The server's rates, latencies, limits and soak test"),
    "several-models": ("serving.several_models", "Three models in room for two; an idle unload"),
    "prompt-cache": ("serving.prompt_cache", "A prompt restored from disk, and what storing costs"),
    "clients": ("serving.clients", "Tool calls through popular client libraries"),
    "embeddings": ("serving.embeddings", "Served embeddings against sentence-transformers' own"),
    "agents": ("serving.agents.run", "Claude Code, Codex and OpenCode against a scripted model"),
    "long-calls": ("serving.long_calls", "The time to parse calls of 100 KB and 1 MB"),
    "long-histories": ("serving.long_histories", "The time to render 100 KB and 1 MB of history"),
    "fuzz": ("serving.fuzz", "The server's parsers under atheris"),
    "packed-fuzz": ("packed_fuzz.run", "Damaged packed files, whose checksums are made right"),
    "harness": ("serving.harness", "lm-evaluation-harness through the server"),
}


def listing() -> str:
    width = max(map(len, BENCHMARKS))
    rows = [f"  {name:{width}}  {purpose}" for name, (_, purpose) in BENCHMARKS.items()]
    return "\n".join(["usage: python -m benchmarks NAME [--help | OPTIONS]", "", *rows])


def main() -> int | str | None:
    """Returns an exit status, or the message of a failure."""
    name, *options = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print(listing())
        return 0
    if name not in BENCHMARKS:
        return f"There is no benchmark named {name!r}.\n{listing()}"
    from hotcold import Error

    module, _ = BENCHMARKS[name]
    sys.argv = [f"python -m benchmarks {name}", *options]  # for the benchmark's own parser
    try:
        return importlib.import_module(f"benchmarks.{module}").main()
    except Error as error:
        return str(error)


if __name__ == "__main__":
    sys.exit(main())
