"""A source's safetensors file, of which opening reads only the header."""

from hotcold.formats.tensor_header import TensorHeader
from hotcold.sources.hub import File
from hotcold.sources.ranges import ByteFile, StoredArray, read_header


class SafetensorsFile:
    def __init__(self, file: File) -> None:
        self.path = file
        read_header(file, self._read)
        self.metadata, self.names = self._header.metadata, tuple(self._header.entries)

    def array(self, name: str) -> StoredArray:
        entry = self._header.entries[name]
        return StoredArray(self._file, entry.start, self._header.dtype(name), entry.shape)

    def _read(self, file: ByteFile) -> None:
        self._file, self.size = file, file.size
        self._header = TensorHeader(file, file.size, lambda *span: file.read(*span).tobytes())
