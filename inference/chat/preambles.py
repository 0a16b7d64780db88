"""Jinja that rewrites `messages` before a chat template runs, for one that lacks tools or cannot take plain text.

It is Jinja and not Python so that an exported model can carry it, and is prompted elsewhere as it was trained. What
the template could already render passes through unchanged.
"""

_CALLS = r"""
{%- set rewritten = namespace(messages=[], results=[]) -%}
{%- for message in messages -%}
    {%- if message['role'] == 'tool' -%}
        {%- set result = '<tool_response>\n' + message['content'] + '\n</tool_response>' -%}
        {%- set rewritten.results = rewritten.results + [result] -%}
        {%- if loop.last or messages[loop.index0 + 1]['role'] != 'tool' -%}
            {%- set results = {'role': 'user', 'content': rewritten.results | join('\n')} -%}
            {%- set rewritten.messages = rewritten.messages + [results] -%}
            {%- set rewritten.results = [] -%}
        {%- endif -%}
    {%- elif message['tool_calls'] -%}
        {%- set turn = namespace(parts=[message['content']] if message['content'] else []) -%}
        {%- for call in message['tool_calls'] -%}
            {%- set object = {'name': call['function']['name'], 'arguments': call['function']['arguments']} -%}
            {%- set turn.parts = turn.parts + ['<tool_call>\n' + object | tojson + '\n</tool_call>'] -%}
        {%- endfor -%}
        {%- set calling = {'role': 'assistant', 'content': turn.parts | join('\n')} -%}
        {%- set rewritten.messages = rewritten.messages + [calling] -%}
    {%- else -%}
        {%- set rewritten.messages = rewritten.messages + [message] -%}
    {%- endif -%}
{%- endfor -%}
{%- set messages = rewritten.messages -%}
"""

_DEFINITIONS = r"""
{%- set offer = namespace(text='You can call these tools:\n<tools>\n') -%}
{%- for tool in tools -%}
    {%- set offer.text = offer.text + tool | tojson + '\n' -%}
{%- endfor -%}
{%- set offer.text = offer.text + '</tools>HOW' -%}
{%- if messages[0]['role'] == 'system' -%}
    {%- set messages = [{'role': 'system', 'content': messages[0]['content'] + '\n\n' + offer.text}] + messages[1:] -%}
{%- else -%}
    {%- set messages = FIRST -%}
{%- endif -%}
"""
_CONTENT_PARTS = """
{%- set listed = namespace(messages=[]) -%}
{%- for message in messages -%}
    {%- set parts = [{'type': 'text', 'text': message['content']}] if message['content'] is string else none -%}
    {%- set listed.messages = listed.messages + [dict(message, content=parts) if parts else message] -%}
{%- endfor -%}
{%- set messages = listed.messages -%}
"""
_CALL_INSTRUCTIONS = (
    r'\nTo call one, write:\n<tool_call>\n{"name": "the tool", "arguments": {"a parameter": "its value"}}\n</tool_call>'
)
_AS_SYSTEM = "[{'role': 'system', 'content': offer.text}] + messages"
_IN_FIRST_TURN = (
    r"[{'role': messages[0]['role'], 'content': offer.text + '\n\n' + messages[0]['content']}] + messages[1:]"
)


def add_content_parts_preamble(template: str) -> str:
    """Some multimodal templates take only a list of parts as a message's content, and write nothing for a string."""
    return _CONTENT_PARTS + "{{- '' }}" + template


def add_tools_preamble(template: str, *, add_calls: bool, add_definitions: bool, system_role: bool) -> str:
    """`template`, after what writes calls and results in the Hermes syntax, and what lists the tools, as needed."""
    preamble = ""
    if add_calls:
        used = "messages | selectattr('tool_calls') | list or messages | selectattr('role', 'equalto', 'tool') | list"
        preamble += "{%- if " + used + " -%}" + _CALLS + "{%- endif -%}\n"
    if add_definitions:
        definitions = _DEFINITIONS.replace("HOW", _CALL_INSTRUCTIONS if add_calls else "")
        definitions = definitions.replace("FIRST", _AS_SYSTEM if system_role else _IN_FIRST_TURN)
        preamble += "{%- if tools -%}" + definitions + "{%- endif -%}\n"
    # The last tag must not strip the white space with which the template itself begins.
    return preamble + "{{- '' }}" + template if preamble else template
