"""Chat templates and tokenizers' steps that would take all time or memory, or fail late."""

_BIG = "{% set big = 'a' * 500000 %}"
_LOOP = "{% set n = namespace(x='ab', y=[1], z=3) %}{% for i in range(99) %}BODY{% endfor %}"

ENDLESS_TEMPLATES = [
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "{% for a in range(99999) %}{% for b in range(99999) if false %}{% endfor %}{% endfor %}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "{% set l = [0] * 200000 %}{{ ([1] * 200000) | select('in', l) | list }}",
]
SWELLING_TEMPLATES = [
    "{{ 'a' * 10**11 }}",
    "{{ 10**11 * [1] }}",
    "{{ 9**(9**9) }}",
    "{{ 'a' | center(10**11) }}",
    "{{ 'a'.ljust(10**11) }}",
    "{{ 'a\nb' | indent(width=10**11) }}",
    "{{ '%99999999999s' % 'a' }}",
    "{{ '%00000000000099999999999d' % 1 }}",
    "{{ '%*s' | format(10**11, 'a') }}",
    "{{ '{:{}}'.format('a', '99999999999') }}",
    "{{ messages | tojson(indent=10**11) }}",
    "{{ [1] | batch(10**11, 0) | list }}",
    "{{ [1] | slice(10**11) | list }}",
    "{{ 1.5 | round(10**9, 'ceil') }}",
    "{{ (1).to_bytes(10**11, 'big') }}",
    _BIG + "{{ big.replace('a', big) }}",
    _BIG + "{{ big | replace('', big) }}",
    _BIG + "{{ big.join(big) }}",
    _BIG + "{{ range(99999) | join(big) }}",
    _BIG + "{{ range(99999) | map(attribute='x', default=big) | join }}",
    _BIG + "{{ {}.fromkeys(range(99999), big) }}",
    _BIG + "{% for i in range(99999) %}{{ big[1:] }}{% endfor %}",
    "{% for i in range(99999) %}" + "text " * 100 + "{% endfor %}",
    "{{ ([[1]] * 200000) | sum(start=[]) }}",
    _LOOP.replace("BODY", "{% set n.x = n.x ~ n.x %}"),
    _LOOP.replace("BODY", "{% set n.x = n.x + n.x %}"),
    _LOOP.replace("BODY", "{% set n.y = n.y + n.y %}"),
    _LOOP.replace("BODY", "{% set n.y = [n.y, n.x * 999, n.y] %}") + "{{ n.y }}",
    _LOOP.replace("BODY", "{% set n.z = n.z * n.z %}"),
    _LOOP.replace("BODY", "{% set s %}{{ n.x }}{{ n.x }}{% endset %}{% set n.x = s %}"),
]

_SWELL = {"type": "Replace", "pattern": {"String": "a"}, "content": "a" * 1000}
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
_TEXT = {"Sequence": {"id": "A", "type_id": 0}}
_UNKNOWN = {"SpecialToken": {"id": "<s>", "type_id": 0}}
# Each takes the place of some keys of tokenizer.json.
TOKENIZER_STEPS = [
    {"normalizer": {"type": "Sequence", "normalizers": [_SWELL] * 4}},
    {"decoder": {"type": "Sequence", "decoders": [_SWELL] * 4}},
    {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [_BYTES] * 40}},
    {"normalizer": {"type": "Precompiled", "precompiled_charsmap": "AAAA"}},
    {"decoder": {"type": "Strip", "content": "a", "start": 9, "stop": 9}},
    {
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [_UNKNOWN, _TEXT],
            "pair": [_TEXT],
            "special_tokens": {},
        }
    },
    {"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "?"}},
    {"model": {"type": "WordLevel", "vocab": {"?": 2**32 - 1}, "unk_token": "?"}},
]
