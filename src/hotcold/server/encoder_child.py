"""sentence-transformers at work. Only an encoder's own process imports this."""

from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

_UNCUT: Any = {"text": {"truncation": False}}


class Library:
    def __init__(self, folder: str, threads: int) -> None:
        torch.set_num_threads(threads)
        self._model = SentenceTransformer(
            folder,
            device="cpu",
            local_files_only=True,
            trust_remote_code=False,
            # These win over the model's own config, which could ask for a pickle's code to run.
            # Most processors are many times slower with 16-bit floats.
            model_kwargs={"weights_only": True, "dtype": torch.float32},
        )
        if not set(self._model.modalities) <= {"text", "message"}:
            # The library would open any text that looks like the path or URL of a picture.
            raise ValueError("it takes pictures or sound, and hotcold runs only models of text")

    def limits(self) -> tuple[int | None, int]:
        """The tokens of its longest text, and the length of its vectors."""
        return self._model.max_seq_length, self.encode(["a"]).shape[1]

    def count(self, texts: list[str]) -> list[int]:
        """Each text's tokens, with the special ones and those of the model's default prompt."""
        model = self._model
        prompt = model.prompts.get(model.default_prompt_name or "")
        # One by one, or all would be padded to the longest.
        features = (model.preprocess([text], prompt, processing_kwargs=_UNCUT) for text in texts)
        return [int(each["attention_mask"].sum()) for each in features]

    def encode(self, texts: list[str]) -> np.ndarray:
        """As one batch. Returns float32 of shape (texts, dimensions)."""
        vectors = self._model.encode(
            texts, batch_size=len(texts), show_progress_bar=False, processing_kwargs=_UNCUT
        )
        return np.asarray(vectors, np.float32)
