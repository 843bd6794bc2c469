"""Real embedding models through `hotcold serve`, against sentence-transformers itself.

pip install 'hotcold[embed]' openai langchain-openai
python -m benchmarks embeddings
"""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
from langchain_openai import OpenAIEmbeddings
from sentence_transformers import SentenceTransformer

from benchmarks.serving.served import Server
from hotcold.server.encoder_files import FOR_REQUESTS, find_encoder
from hotcold.system.linux import figures
from hotcold.weights.budget import MIB

MODELS = ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"]
LEAST_COSINE = 0.999
ODD_TEXTS = [
    "a",
    " ",
    "query: how much protein should a child eat?",
    "passage: Die Größe des Fußballfelds hängt vom Wettbewerb ab.",
    "東京は日本の首都です。北京是中国的首都。",
    "Москва — столица России. القاهرة عاصمة مصر. दिल्ली भारत की राजधानी है।",
    "e\u0301 👩‍👩‍👧 🙂 ﬁ \u200b\u2028\x00 𝔘𝔫𝔦",
    "  def f(x):\n\treturn {'a': x}\r\n",
    "[CLS] [SEP] [PAD] <|endoftext|>",
    "data:image/png;base64,AAAA",
]


def varied_texts(library: SentenceTransformer, count: int) -> list[str]:
    """The odd ones, one of exactly the longest length, and passages of the manual."""
    words = " ".join(path.read_text() for path in sorted(Path("docs").glob("*.md"))).split()
    texts, chance = [*ODD_TEXTS, "word " * (library.max_seq_length - 2)], random.Random(0)
    while len(texts) < count:
        start, length = chance.randrange(len(words)), chance.randint(1, chance.choice([20, 300]))
        text = " ".join(words[start : start + length])
        if len(library.tokenizer(text, verbose=False)["input_ids"]) <= library.max_seq_length:
            texts.append(text)
    return texts


def least_cosine(found: list[list[float]], expected: np.ndarray) -> float:
    vectors = np.array(found)
    assert vectors.shape == expected.shape
    norms = np.linalg.norm(vectors, axis=1) * np.linalg.norm(expected.astype(float), axis=1)
    return float(((vectors * expected).sum(axis=1) / norms).min())


def child_peak(server: Server) -> int:
    """Resident bytes, mapped files included."""
    lists = Path(f"/proc/{server.pid}/task").glob("*/children")
    (child,) = (pid for path in lists for pid in path.read_text().split())
    return 1024 * figures(Path(f"/proc/{child}/status"))["VmHWM"]


def measure(model: str, count: int) -> bool:
    library = SentenceTransformer(model, device="cpu")
    texts = varied_texts(library, count)
    started = time.perf_counter()
    expected = library.encode(texts)
    library_seconds = time.perf_counter() - started
    with Server(model) as server, ThreadPoolExecutor(1) as background:
        address = {"base_url": f"http://127.0.0.1:{server.port}/v1", "api_key": "none"}
        client = openai.OpenAI(**address, max_retries=0)
        chain = OpenAIEmbeddings(model=model, **address, check_embedding_ctx_length=False)

        def embed(some: str | list[str], **fields: object) -> list[list[float]]:
            answer = client.embeddings.create(model=model, input=some, **fields)
            return [entry.embedding for entry in answer.data]

        def query_seconds() -> float:
            started = time.perf_counter()
            embed(texts[2])
            return time.perf_counter() - started

        alone = np.median([query_seconds() for _ in range(20)])
        started = time.perf_counter()
        answer = client.embeddings.create(model=model, input=texts)
        seconds, tokens = time.perf_counter() - started, answer.usage.total_tokens
        as_floats, waits = background.submit(embed, texts, encoding_format="float"), []
        while not as_floats.done():
            waits.append(query_seconds())
        found = {
            "openai, base64": [entry.embedding for entry in answer.data],
            "openai, floats": as_floats.result(),
            "LangChain, documents": chain.embed_documents(texts),
            "LangChain, queries": [chain.embed_query(text) for text in texts],
        }
        peak = child_peak(server)
    allowed = find_encoder(model).ram_bytes - FOR_REQUESTS
    cosines = {way: least_cosine(vectors, expected) for way, vectors in found.items()}
    print(f"{model}: {len(texts)} texts, {tokens:,} tokens")
    for way, cosine in cosines.items():
        print(f"  least cosine, {way}: {cosine:.9f}")
    print(f"  tokens/s: {tokens / seconds:,.0f}; the library's {tokens / library_seconds:,.0f}")
    print(f"  a query: {1000 * alone:.0f} ms; beside those, at most {1000 * max(waits):.0f} ms")
    print(f"  its process: at most {peak // MIB} MiB, of the {allowed // MIB} set aside")
    return min(cosines.values()) >= LEAST_COSINE and peak <= allowed


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--texts", type=int, default=300, help="up to 2,048")
    options = parser.parse_args()
    failed = [model for model in options.models if not measure(model, options.texts)]
    return f"too low a cosine, or too much memory: {', '.join(failed)}" if failed else None
