"""Eight chats in one `chat_many`, against one `chat` after another."""

import argparse
import time
from statistics import median

import hotcold

QUESTIONS = [
    "Why is the sky blue?",
    "How does a bicycle stay upright?",
    "Describe a market on a rainy morning.",
    "What is a hash table good for?",
    "Give me some advice on keeping houseplants alive.",
    "How did people tell the time before clocks?",
    "Write a letter that thanks a neighbour for some help.",
    "What makes a good joke?",
]


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=64, help="in each reply")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    settings = {"max_tokens": options.tokens, "ignore_eos": True}
    ways = {
        "one by one": lambda llm: [llm.chat(chat, **settings) for chat in chats],
        "together": lambda llm: llm.chat_many(chats, **settings),
    }
    ratios = []
    for number in range(options.rounds):
        seconds, texts = {}, {}
        for name in list(ways)[:: -1 if number % 2 else 1]:
            with hotcold.load(options.model, options.threads) as llm:  # with nothing cached
                start = time.perf_counter()
                texts[name] = [out.text for out in ways[name](llm)]
                seconds[name] = time.perf_counter() - start
        if texts["together"] != texts["one by one"]:
            return "The texts differ."
        ratios.append(seconds["together"] / seconds["one by one"])
        print(", ".join(f"{name} {seconds[name]:.1f} s" for name in ways), flush=True)
    print(f"The same texts in {median(ratios):.2f} of the time, prefill included.")
    return None
