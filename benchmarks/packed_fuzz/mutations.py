"""Ways to change a packed file. A case's name decides all of its bytes."""

import json
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from random import Random
from typing import Any

import numpy as np

from benchmarks.packed_fuzz import texts
from benchmarks.packed_fuzz.draft import Draft
from benchmarks.packed_fuzz.models import random_file, released

_INTS = (0, 1, 2, 3, 8, 32, 64, -1, 255, 4096, 2**22, 2**31 - 1, 2**31, 2**40, 2**63 - 1, 10**400)
_FLOATS = (0.0, -0.0, 0.5, 1.0, -1.0, 1e-45, 1e-30, 1e9, 3e38, -3e38, np.inf, -np.inf, np.nan)
_WORDS = (
    *("", "f16", "q4_0", "q4_0_t", "mxfp4_t", "rotated", "relu", "drelu", "clamped_glu", "sigmoid"),
    *("parallel", "post_norm", "whole", "head", "ffn", "layer", "int32", "BF16", "F32", "1", "2"),
    *("\x1b[2J\x1b]0;x\x07", "two\nlines", "\x00", "\ud800", "long" * 9999),
)
_ANY = (*_INTS, *_FLOATS, *_WORDS, None, True, False, [], [[]], [0], {}, {"kind": "ffn"})
_SETTINGS = ("chat_template", "eos_token", "bos_token", "added_tokens_decoder", "response_template")


def case_bytes(name: str) -> bytes:
    draw = Random(name)
    sound = random_file(draw) if draw.random() < 0.6 else draw.choice([*released().values()])
    draft = Draft.of(sound)
    for mutate in draw.choices(*zip(*_WEIGHTS.items(), strict=True), k=draw.choice(_COUNTS)):
        # An earlier change may have taken away what this one needs.
        with (
            suppress(LookupError, TypeError, ValueError, AttributeError),
            np.errstate(all="ignore"),
        ):
            mutate(draft, draw)
    return draft.to_bytes()


def _places(value: Any, draw: Random) -> Iterator[tuple[Any, Any]]:
    """Containers and keys in JSON. Long lists and tables would crowd out all the others."""
    keys = list(value if isinstance(value, dict) else range(len(value)))
    most = 40 if isinstance(value, dict) else 3
    for key in keys if len(keys) <= most else draw.sample(keys, 3):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key], draw)


def _change(root: Any, draw: Random) -> None:
    places = list(_places(root, draw))
    (parent, key), how = draw.choice(places), draw.random()
    value = parent[key]
    if how < 0.07:
        del parent[key]
    elif how < 0.15:
        other, its_key = draw.choice(places)
        parent[key] = deepcopy(other[its_key])
    elif how < 0.35:
        parent[key] = deepcopy(draw.choice(_ANY))
    elif isinstance(value, bool):
        parent[key] = not value
    elif isinstance(value, int):
        near = value + 1, value - 1, 2 * value, value // 2, value + 64, float(value % 2**53)
        parent[key] = draw.choice(draw.choice((near, _INTS)))
    elif isinstance(value, list):
        parent[key] = deepcopy(draw.choice((value[1:], value[::-1], value * 2, value[:1] * 5000)))
    else:
        parent[key] = draw.choice({float: _FLOATS, str: _WORDS}.get(type(value), _INTS))


def _config(draft: Draft, draw: Random) -> None:
    _change(draft.manifest["config"], draw)


def _manifest(draft: Draft, draw: Random) -> None:
    config = draft.manifest.pop("config")
    _change(draft.manifest, draw)
    draft.manifest["config"] = config


def _metadata(draft: Draft, draw: Random) -> None:
    key = draw.choice([key for key, value in draft.metadata.items() if value])
    part = {key: draft.metadata.pop(key)}
    _change(part, draw)
    draft.metadata |= part


def _header(draft: Draft, draw: Random) -> None:
    def edit(header: dict) -> None:
        name = draw.choice(list(header))
        if draw.random() < 0.2:
            header[name] = list(header[name].values())
        else:
            _change(header[name], draw)

    draft.edit_header = edit


def _placing(draft: Draft, draw: Random) -> None:
    draft.shifted = _tensor(draft, draw), draw.choice((1, 2, 4, 32, 64))


def _tensor(draft: Draft, draw: Random) -> str:
    """Each kind as often as another, however many layers have one."""
    kind = draw.choice(sorted({name.rpartition(".")[2] for name in draft.tensors}))
    return draw.choice([name for name in draft.tensors if name.rpartition(".")[2] == kind])


def _form(draft: Draft, draw: Random) -> None:
    name = _tensor(draft, draw)
    array, code = draft.tensors[name], draw.choice(("u1", "i1", "f2", "i4", "f4", "i8", "f8"))
    forms = (
        lambda: array.astype(code),
        lambda: array.view(code),
        lambda: array[:-1],
        lambda: array[..., :-1],
        lambda: array[:0],
        lambda: array[: len(array) // 2],
        lambda: np.concatenate([array, array]),
        lambda: array[None],
        lambda: array.ravel(),
        lambda: np.zeros((), array.dtype),
        lambda: np.zeros((2**40, 0), array.dtype),
    )
    draft.tensors[name] = draw.choice(forms)()


def _names(draft: Draft, draw: Random) -> None:
    name, tensors = _tensor(draft, draw), draft.tensors
    endings = "bias", "fine", "shares", "rows", "thin5", "thin6", "trellis2", "trellis4", "hot"
    others = (
        _tensor(draft, draw),
        f"{name.rpartition('.')[0]}.{draw.choice(endings)}",
        f"{name}.bias",
        f"layers.{draw.choice(_INTS)}.x",
        f"tokenizer/{draw.choice(_WORDS)}",
    )
    array = tensors.pop(name) if draw.random() < 0.5 else tensors[name].copy()
    if draw.random() < 0.7:
        tensors[draw.choice(others)] = array


def _values(draft: Draft, draw: Random) -> None:
    name = _tensor(draft, draw)
    array = draft.tensors[name]
    if layout := draft.metadata.get("experts", {}).get(name):
        places = layout[draw.choice(list(layout))]["arrays"]
        offset, kind, shape = places[draw.choice(list(places))]
        array = draw.choice(array)[offset:].view(kind)[: np.prod(shape)]
    flat = array.reshape(-1)
    start = draw.choice((0, len(flat) - 1, draw.randrange(len(flat))))
    whole = (0, 1, -1, len(flat) - 1, len(flat), 0x7C, 0x7B, 0xFF, 2**31 - 1, -(2**31))
    value = np.array(draw.choice(_FLOATS if flat.dtype.kind == "f" else whole))
    flat[start : start + draw.choice((1, 2, 40, len(flat)))] = value.astype(flat.dtype)


def _tokenizer(draft: Draft, draw: Random) -> None:
    names = [name.removeprefix("tokenizer/") for name in draft.tensors if name.endswith(".json")]
    name = draw.choice(names)
    spec = json.loads(draft.text(name))
    if name == "tokenizer.json" and draw.random() < 0.3:
        spec |= deepcopy(draw.choice(texts.TOKENIZER_STEPS))
    elif name == "tokenizer_config.json" and draw.random() < 0.5:
        spec[draw.choice(_SETTINGS)] = draw.choice(_ANY)
    elif name == "suppressed_tokens.json" and draw.random() < 0.2:
        spec["ids"] = list(range(400))
    else:
        _change(spec, draw)
    draft.set_text(name, json.dumps(spec))


def _template(draft: Draft, draw: Random) -> None:
    text, how = draft.text("chat_template.jinja"), draw.random()
    if how < 0.02:  # seldom, since each takes seconds
        text = draw.choice(texts.ENDLESS_TEMPLATES) + text
    elif how < 0.4:
        text = draw.choice(texts.SWELLING_TEMPLATES) + text
    else:
        start, source = (draw.randrange(len(text)) for _ in range(2))
        piece = draw.choice((text[source : source + 20], "", *_WORDS))
        text = text[:start] + piece + text[start + draw.randrange(9) :]
    draft.set_text("chat_template.jinja", text)


_WEIGHTS = {
    _config: 6,
    _values: 7,
    _manifest: 3,
    _metadata: 2,
    _form: 2,
    _names: 2,
    _tokenizer: 3,
    _template: 1.5,
    _header: 0.7,
    _placing: 0.4,
}
_COUNTS = (0, 1, 1, 1, 1, 1, 2, 2, 3)  # of changes to one file
