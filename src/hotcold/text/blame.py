"""Turns a failure of the tokenizers library into an error of the model's files."""

from hotcold.errors import Error, ModelError
from hotcold.text.settings import VOCABULARY, one_line


class Blame:
    """A context manager without state. An odd tokenizer.json may fail only on some texts."""

    def __init__(self, owner: str = "") -> None:
        """`owner` names the file that holds the tokenizer's, if one does."""
        self._prefix = f"{owner} cannot be used: " if owner else ""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: BaseException | None, _: object) -> None:
        if kind is None or isinstance(error, MemoryError):
            return
        if kind is ModelError and not str(error).startswith(self._prefix):
            raise ModelError(f"{self._prefix}{error}") from None
        # The library raises a bare Exception, or for a panic in Rust not even that.
        failed = isinstance(error, Exception) or kind.__name__ == "PanicException"
        if failed and not isinstance(error, Error):
            raise ModelError(f"{self._prefix}{VOCABULARY} is damaged: {one_line(error)}") from None
