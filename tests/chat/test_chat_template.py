import pytest
from chat_templates import byte_tokenizer, shown
from toy_tokenizers import oracle, toy, toy_files, user

from hotcold.chat.prompt import Chat
from hotcold.errors import InputError, ModelError
from hotcold.text.tokenizer import Tokenizer

CHAT = [{"role": "system", "content": "é <b> & 'c'"}, user("Good day")]


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}\n  {% if m %}\n{{ m.content }}\n  {% endif %}\n{% endfor %}\n",
        "{{ messages | tojson }}{{ messages[0] | tojson(indent=2, sort_keys=true) }}",
        "{{ strftime_now('%Y') }}{{ eos_token }}{{ pad_token }}{{ tools is none }}",
        "{% for m in messages %}{% if not m %}{% continue %}{% endif %}x{% break %}{% endfor %}",
        "{% set x = 1 %}{% generation %}{% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}",
        "{% set n = namespace(a=0) %}{% for m in messages %}{% set n.a = 5 %}{% endfor %}{{ n.a }}",
        "{% with a, b = (1, [messages]) %}{{ a ~ b }}{{ '%3d' % a }}{% endwith %}",
        "{% macro f() %}{{ varargs }}{{ caller() }}{% endmacro %}{% call f(1) %}a{% endcall %}",
        "{% for m in messages if m.get('role') %}{{ '{}'.format(m.content[0:]) }}{% endfor %}",
        "{% filter replace('d', 'z') %}{{ messages | join(attribute='content') }}{% endfilter %}",
        "a\r\nb\r\n",
    ],
)
def test_template_file_wins_and_renders_as_in_transformers(source, tmp_path):
    files = toy_files() | {"chat_template.jinja": source.encode()}
    expected = oracle(files, tmp_path).apply_chat_template(CHAT, return_dict=False)
    assert Chat(Tokenizer(files)).encode(CHAT) == expected != Chat(toy()).encode(CHAT)


def test_the_default_of_named_templates():
    named = [{"name": "tool_use", "template": "one"}, {"name": "default", "template": "Good"}]
    tokenizer = Tokenizer(toy_files(chat_template=named))
    assert tokenizer.decode(Chat(tokenizer).encode(CHAT)) == "Good"


def test_a_refusal_gives_the_templates_own_message():
    tokenizer = toy(chat_template="{{ raise_exception('System role\nnot supported') }}")
    with pytest.raises(InputError, match=r"\ASystem role not supported\Z"):
        Chat(tokenizer).encode(CHAT)


@pytest.mark.parametrize("entry", [None, "", [{"name": "rag", "template": "x"}]])
def test_a_base_model_says_so(entry):
    tokenizer = Tokenizer(toy_files(chat_template=entry))
    assert not tokenizer.has_chat_template
    with pytest.raises(InputError, match="no chat template"):
        Chat(tokenizer).encode(CHAT)


@pytest.mark.parametrize(
    "source",
    [
        b"{% if %}",
        b"\xff\xfe",
        b"{{ 1 / 0 }}",
        b"{{ messages.__class__.__name__ }}",
        b"{{ messages.append(1) }}",
        b"{% include 'other.jinja' %}",
    ],
)
def test_a_broken_or_unsafe_template_stops_only_chat(source):
    tokenizer = Tokenizer(toy_files() | {"chat_template.jinja": source})
    assert tokenizer.encode("Good") == toy().encode("Good")
    with pytest.raises(ModelError, match=r"\A.* chat_template.jinja is broken: .*\Z"):
        Chat(tokenizer).encode(CHAT)


def test_a_template_that_is_only_a_name_is_that_format_or_refused():
    def rendered(name):
        tokenizer = byte_tokenizer(name, ["[INST]", "[/INST]"], bos_token="<|im_start|>")
        return shown(tokenizer, Chat(tokenizer).encode([user("Hi")]))

    assert rendered("chatml") == "⟦<|im_start|>⟧user\nHi⟦<|im_end|>⟧\n⟦<|im_start|>⟧assistant\n"
    assert rendered("mistral-v7-tekken\n") == "⟦<|im_start|>⟧⟦[INST]⟧Hi⟦[/INST]⟧"
    with pytest.raises(ModelError, match="only the name zephyr"):
        rendered("zephyr")


def test_a_template_that_is_not_text():
    with pytest.raises(ModelError, match="tokenizer_config.json"):
        Chat(toy(chat_template=7)).encode(CHAT)


@pytest.mark.parametrize("mark", ["<SPECIAL_11>", "<SPECIAL_12>"])
def test_nemotrons_marks_end_a_turn_only_if_the_template_has_them(mark):
    tokenizer = byte_tokenizer(mark, ["<SPECIAL_11>", "<SPECIAL_12>"])
    assert tokenizer.turn_end_ids == [tokenizer.control_tokens[mark]]
