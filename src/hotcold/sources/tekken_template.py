"""Chat templates for the versions of tekken.json, which Mistral publishes without one.

Each holds only its own version's markers, because they show the parser how calls are written.
"""

from string import Template

_CONVERSATION = Template("""\
{%- set found = namespace(turns=[], system=[]) %}
{%- for m in messages %}
  {%- if m.role == 'user' and (loop.first or loop.previtem.role != 'user') %}
    {%- set found.turns = found.turns + [loop.index0] %}
  {%- elif m.role == 'system' %}
    {%- set found.system = found.system + [m.content] %}
  {%- endif %}
{%- endfor %}
{{- bos_token }}
{%- for m in messages %}
  {%- if m.role == 'system' %}
    $system
  {%- elif m.role == 'user' %}
    {%- if tools and loop.index0 == found.turns | $tools_turn %}
      {{- '[AVAILABLE_TOOLS][' }}
      {%- for tool in tools | map(attribute='function') %}
        {{- {'type': 'function', 'function': {
          'name': tool.name,
          'description': tool.description or '',
          'parameters': tool.parameters or {},
        } } | tojson }}
        {{- '' if loop.last else ', ' }}
      {%- endfor %}
      {{- '][/AVAILABLE_TOOLS]' }}
    {%- endif %}
    {{- '[INST]' if loop.index0 in found.turns else '\\n\\n' }}
    $before_question
    {{- m.content }}
    {{- '[/INST]' if loop.last or loop.nextitem.role != 'user' else '' }}
  {%- elif m.role == 'assistant' %}
    $answer
    {%- for call in m.tool_calls or [] %}
      $call
    {%- endfor %}
    {{- eos_token }}
  {%- else %}
    {{- '[TOOL_RESULTS]' }}$result{{ '[/TOOL_RESULTS]' }}
  {%- endif %}
{%- endfor %}""")

_NOTHING = "{#- -#}"
_ANSWER = "{{- m.content.rstrip(' ') }}"
_ANSWER_WITH_THOUGHT = """\
{%- if m.content is string %}{{ m.content.rstrip(' ') }}
{%- else %}
  {%- for part in m.content %}
    {{- '[THINK]' + part.thinking + '[/THINK]' if part.type == 'thinking' else part.text }}
  {%- endfor %}
{%- endif %}"""
_LISTED_CALL = """\
{{- '[TOOL_CALLS][' if loop.first else ', ' }}
{{- {'name': call.function.name, 'arguments': call.function.arguments, 'id': call.id} | tojson }}
{{- ']' if loop.last else '' }}"""
_ARGUMENTS = "{{ '[ARGS]' + call.function.arguments | tojson }}"

_V3 = {
    "system": _NOTHING,
    "tools_turn": "last",
    "before_question": (
        "{%- if found.system and loop.index0 == found.turns | last %}"
        "{{ found.system | join('\\n\\n') + '\\n\\n' }}{% endif %}"
    ),
    "call": _LISTED_CALL,
    "result": (
        """{{ '{"content": ' }}"""
        "{% set text = m.content or '{}' %}"
        "{{ text if text.startswith(('{', '[')) else text | tojson }}"
        """{{ ', "call_id": ' + m.tool_call_id | tojson + '}' }}"""
    ),
}
_V7 = _V3 | {
    "system": "{{- '[SYSTEM_PROMPT]' + m.content + '[/SYSTEM_PROMPT]' }}",
    "before_question": _NOTHING,
    "result": "{{ m.tool_call_id + '[TOOL_CONTENT]' + m.content }}",
}
_V11 = _V7 | {
    "call": "{{- '[TOOL_CALLS]' + call.function.name + '[CALL_ID]' + call.id }}" + _ARGUMENTS
}
_V13 = _V11 | {
    "tools_turn": "first",
    "call": "{{- '[TOOL_CALLS]' + call.function.name }}" + _ARGUMENTS,
    "result": "{{ m.content }}",
}
_VERSIONS = {"v3": _V3, "v7": _V7, "v11": _V11, "v13": _V13}


def chat_template(version: str, thinks: bool) -> str | None:
    """None for a version whose prompts we do not know."""
    if version not in _VERSIONS:
        return None
    answer = _ANSWER_WITH_THOUGHT if thinks else _ANSWER
    return _CONVERSATION.substitute(_VERSIONS[version], answer=answer)
