"""OpenAI's /v1/embeddings."""

import asyncio
import base64
import re
import sys
from collections.abc import AsyncIterator
from typing import Any, Literal

import numpy as np
from pydantic import Field
from pydantic_core import to_json
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from hotcold.server.encoders import Encoder
from hotcold.server.fields import Fields
from hotcold.server.refusal import Refusal

MOST_INPUTS = 2048  # as at OpenAI
_FLOATS_AT_ONCE = 8192  # that are written as JSON before other clients get a turn
# Found without parsing, since a long list of ids is past the limit on a request's JSON values.
_TOKEN_IDS = re.compile(rb'"input"\s*:\s*(?:\[\s*){1,2}\d')


class EmbeddingFields(Fields):
    unsupported = {"truncate_prompt_tokens": (), "add_special_tokens": (True,)}  # vLLM's

    input: Any
    model: str = ""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    user: str = ""

    def texts(self) -> list[str]:
        texts = [self.input] if isinstance(self.input, str) else self.input
        if not isinstance(texts, list):
            raise Refusal("input must be a string or a list of strings", "input")
        if not 1 <= len(texts) <= MOST_INPUTS:
            raise Refusal(f"input takes from 1 to {MOST_INPUTS} texts, not {len(texts)}", "input")
        for index, text in enumerate(texts):
            if not isinstance(text, str):
                raise Refusal(f"input[{index}] must be a string", "input")
            if not text:
                raise Refusal(f"input[{index}] is empty", "input")
        return texts


def embed(encoder: Encoder, body: bytes) -> Response:
    if _TOKEN_IDS.search(body):
        # Nothing in a request says whose vocabulary they are from, and LangChain's are OpenAI's.
        raise Refusal(
            "input must be text, not token ids, which mean other words to this model. "
            "In LangChain, use OpenAIEmbeddings(check_embedding_ctx_length=False)",
            "input",
        )
    fields = EmbeddingFields.parse(body)
    dimensions = fields.dimensions or encoder.dimensions
    if dimensions > encoder.dimensions:
        message = f"{encoder.name} has {encoder.dimensions} dimensions, not {dimensions}"
        raise Refusal(message, "dimensions")
    return Embeddings(encoder, fields.texts(), dimensions, fields.encoding_format == "base64")


class Embeddings(StreamingResponse):
    """Its texts are embedded only as long as the client listens."""

    def __init__(self, encoder: Encoder, texts: list[str], dimensions: int, as_base64: bool):
        super().__init__((), media_type="application/json")
        self._encoder, self._texts = encoder, texts
        self._dimensions, self._as_base64 = dimensions, as_base64

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        encoder, texts = self._encoder, self._texts
        with encoder.holding(sum(map(sys.getsizeof, texts)) + 4 * encoder.dimensions * len(texts)):
            work = asyncio.create_task(encoder.vectors(texts))
            departure = asyncio.create_task(self.listen_for_disconnect(receive))
            try:
                await asyncio.wait((work, departure), return_when=asyncio.FIRST_COMPLETED)
            finally:
                work.cancel()
                departure.cancel()
            if work.done():
                self.body_iterator = self._body(*work.result())
                await super().__call__(scope, receive, send)

    async def _body(self, vectors: np.ndarray, tokens: int) -> AsyncIterator[bytes]:
        """In parts, since the whole has five times the size of the vectors."""
        part, step = b'{"object":"list","data":[', max(_FLOATS_AT_ONCE // self._dimensions, 1)
        for start in range(0, len(vectors), step):
            if start:
                yield part
                await asyncio.sleep(0)
                part = b","
            rows = enumerate(vectors[start : start + step], start)
            part += b",".join(self._entry(index, vector) for index, vector in rows)
        usage = to_json({"prompt_tokens": tokens, "total_tokens": tokens})
        yield part + b'],"model":%b,"usage":%b}' % (to_json(self._encoder.name), usage)

    def _entry(self, index: int, vector: np.ndarray) -> bytes:
        if self._dimensions < len(vector):
            vector = vector[: self._dimensions]
            vector = vector / (np.linalg.norm(vector) or 1)
        if self._as_base64:
            embedding: object = base64.b64encode(vector.astype("<f4").tobytes()).decode()
        else:
            embedding = vector.tolist()
        return to_json({"object": "embedding", "index": index, "embedding": embedding})
