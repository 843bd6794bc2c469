"""Drops the images, sounds and PDFs from a request's JSON while it arrives.

A text model reads none of them, but an agent resends every screenshot of its day. Dropped this
early, they take no memory and no time to parse. `chat/parts.py` puts a note in the place of each.
"""

import re

# Shorter data is kept: a model may have written it, as the argument of a call.
_SHORTEST = 8 << 10
_IN_ITS_PLACE = b"..."  # which is not base64
# How PNG, JPEG, GIF, RIFF (WebP and WAV), PDF, MP3 with and without a tag, Ogg, FLAC, ZIP and
# Office's older files begin in base64. JSON may escape a "/".
_SIGNATURES = (
    rb"iVBORw0KGg|\\?/9j\\?/|R0lGOD|UklGR|JVBERi|SUQz|\\?/\\?/[MNOPstuv]|T2dnUw|ZkxhQ|UEsDB|0M8R4K"
)
# Inside a string every quote is escaped, so this matches only a field's name and its value.
_MEDIA = re.compile(
    rb'"(?:data|url|image_url|audio_url|file_data|result)"\s{0,8}:\s{0,8}"'
    rb"(?:data:(?:(?:image|audio|video)\\?/[\w.+;=-]{1,80}|application\\?/pdf);base64,"
    rb"|(?:data:[\w.+\\/-]{0,120};base64,)?(?=%b))"
    rb"(?P<data>[A-Za-z0-9+/=\\]{%d})" % (_SIGNATURES, _SHORTEST)
)
# With the escapes of "/", "+", "=" and line ends. `cut` is an escape that a part's end has split.
_BASE64 = re.compile(
    rb"(?:[A-Za-z0-9+/=]+|\\[/nr]|\\u00(?:2[BbFf]|3[Dd]))*+(?P<cut>(?:\\(?:u\w{0,3})?)?\Z)?"
)
_LONGEST_MATCH = _SHORTEST + 256


class BodyWithoutMedia:
    def __init__(self) -> None:
        self.kept = bytearray()
        self.received = 0  # bytes
        self._searched = 0  # no match begins before this place in `kept`
        self._cut: bytes | None = None  # if the last part ended inside data, half an escape there

    def add(self, part: bytes) -> None:
        self.received += len(part)
        if self._cut is not None:
            part = self._cut + part
            part = part[self._end_of_data(part, 0) :]
        kept = self.kept
        kept += part
        while found := _MEDIA.search(kept, self._searched):
            start = found.start("data")
            kept[start : self._end_of_data(kept, start)] = _IN_ITS_PLACE
            self._searched = start
        self._searched = max(self._searched, len(kept) - _LONGEST_MATCH)

    def _end_of_data(self, text: bytes | bytearray, start: int) -> int:
        """Whatever follows the base64 in its string is someone's text, and stays."""
        data = _BASE64.match(text, start)
        assert data
        self._cut = None if data["cut"] is None else bytes(data["cut"])
        return data.end()
