"""Tiny bundles whose templates spell tools and reasoning as each family's do."""

import functools

import transformers

from edgespec_export import export_bundle
from tests.support import checkpoints

_SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
_OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}'
_TAGS = ["<tool_call>", "</tool_call>"]
_THINK = ["<think>", "</think>"]


def chatml(call="", *, hint="", opening="", before=""):
    """`call` spells the call `c` of the function `f`, and `hint` follows the list of tools."""
    calls = (
        f"{{% for c in m.tool_calls or [] %}}{{% set f = c.function %}}{call}{{% endfor %}}"
        if call
        else ""
    )
    return (
        f"{before}{{% if tools %}}Tools: {{{{ tools | tojson }}}} {hint}\n{{% endif %}}"
        f"{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}\n{{{{ m.content }}}}{calls}"
        "<|im_end|>\n{% endfor %}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant\n{opening}{{% endif %}}"
    )


HERMES = "{{ '\n' if not loop.first }}<tool_call>\n" + _OBJECT + "}\n</tool_call>"
XML = (
    "{{ '\n' if not loop.first }}<tool_call>\n<function={{ f.name }}>\n"
    "{% for key, value in f.arguments | items %}<parameter={{ key }}>\n{{ value }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>"
)
MISTRAL_LIST = (
    "{% if c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
    "{{ '[TOOL_CALLS][' if loop.first else ', ' }}" + _OBJECT + ', "id": "{{ c.id }}"}'
    "{{ ']' if loop.last }}"
)
MISTRAL = "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"
LLAMA = (
    "{% if not loop.first %}{{ raise_exception('one call per turn') }}{% endif %}"
    + _OBJECT.replace('"arguments"', '"parameters"')
    + "}"
)
_LFM_TAGS = ["<|tool_call_start|>", "<|tool_call_end|>"]
_LFM_TOOLS = "{% if tools %}List of tools: {{ tools | tojson }}\n{% endif %}"
LFM = (
    "{{ '<|tool_call_start|>[' if loop.first else ', ' }}{{ f.name }}("
    "{% for key, v in f.arguments | items %}{{ ', ' if not loop.first }}{{ key }}="
    "{% if v is string %}'{{ v }}'{% else %}{{ v | tojson if v is mapping else v }}{% endif %}"
    "{% endfor %}){{ ']<|tool_call_end|>' if loop.last }}"
)
_GEMMA_TAGS = ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"]
_GEMMA_TAGS += ["<|tool_response>", "<tool_response|>"]
_GEMMA = """
{%- macro shown(v) %}{% if v is string %}<|"|>{{ v }}<|"|>
{%- elif v is mapping %}{{ '{' }}{% for k, x in v | dictsort %}{{ ',' if not loop.first }}
{{- k }}:{{ shown(x) }}{% endfor %}}
{%- elif v is sequence %}[{% for x in v %}{{ ',' if not loop.first }}{{ shown(x) }}{% endfor %}]
{%- else %}{{ v | tojson }}{% endif %}{% endmacro %}
{%- if tools %}Tools: {{ shown(tools) }}{% endif %}
{%- set turn = namespace(is_open=false) %}
{%- for m in messages if m.role != 'tool' %}
  {%- set goes_on = m.role == 'assistant' and not loop.first and loop.previtem.role == m.role %}
  {%- if not goes_on %}<|im_start|>{{ m.role + '\\n' }}{% endif %}
  {%- if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}<channel|>{% endif %}
  {%- for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}
    {{- shown(c.function.arguments | items | list and c.function.arguments or {}) }}<tool_call|>
  {%- endfor %}
  {%- for c in m.tool_calls %}<|tool_response>
    {%- for r in messages if r.tool_call_id == c.id %}{{ shown(r.content) }}<tool_response|>
    {%- endfor %}
  {%- endfor %}{{ m.content }}
  {%- set turn.is_open = m.tool_calls and not m.content and (loop.last or not JOINS) %}
  {%- set is_joined = JOINS and not loop.last and loop.nextitem.role == m.role == 'assistant' %}
  {%- if not (turn.is_open or is_joined) %}<|im_end|>{{ '\\n' }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt and messages[-1].role != 'tool' %}<|im_start|>assistant{{ '\\n' }}
{%- elif add_generation_prompt and enable_thinking %}<|channel>thought{{ '\\n' }}{% endif %}"""
_GEMMA3 = """
{%- set system = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' %}
{%- for m in messages[1 if system else 0:] %}
  {%- if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('alternate') }}{% endif %}
  {{- '<start_of_turn>' + ('model' if m.role == 'assistant' else m.role) + '\\n' }}
  {{- (system if loop.first else '') + m.content | trim + '<end_of_turn>\\n' }}
{%- endfor %}{{ '<start_of_turn>model\\n' if add_generation_prompt }}"""
#: The template, the added tokens, and whether they are special.
FAMILIES = {
    "no tools": (checkpoints.CHATML, [], False),
    "qwen": (chatml(HERMES, opening=_SWITCH), _TAGS + _THINK, False),
    "qwen xml": (chatml(XML, opening="<think>\n"), _TAGS + _THINK, False),
    "hermes, without tokens": (chatml(HERMES), [], False),
    "granite": (
        chatml(hint="Use <|tool_call|>.", before="{# <think></think><response></response> #}"),
        ["<|tool_call|>"],
        True,
    ),
    "mistral": (chatml(MISTRAL_LIST), ["[TOOL_CALLS]"], True),
    "mistral 3": (
        chatml(MISTRAL, before="{# [THINK] #}"),
        ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"],
        True,
    ),
    "mistral 3.2": (
        chatml(MISTRAL.replace("[ARGS]", "[CALL_ID]{{ c.id }}[ARGS]")),
        ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
        True,
    ),
    "llama": (chatml(LLAMA), [], False),
    "gemma 3": (_GEMMA3, ["<start_of_turn>", "<end_of_turn>"], True),
    # Results lie within the model's turn. The first templates cannot join two of its messages.
    "gemma 4": (_GEMMA.replace("JOINS", "true"), _GEMMA_TAGS, True),
    "gemma 4, at first": (_GEMMA.replace("JOINS", "false"), _GEMMA_TAGS, True),
    "lfm2": (_LFM_TOOLS + checkpoints.CHATML, _LFM_TAGS, False),
    "lfm2.5": (
        chatml(LFM).replace("{{ m.content }}", "{{ m.thinking }}{{ m.content }}"),
        _LFM_TAGS + _THINK,
        True,
    ),
    "always thinks": (checkpoints.CHATML + "<think>\n", _THINK, True),
}
FAMILIES["granite, as 3.1 writes"] = FAMILIES["granite"]
# The others have Llama's layers.
_LAYERS = {
    "qwen xml": "qwen3_5_text",
    "gemma 3": "gemma3_text",
    "gemma 4": "gemma4_unified_text",
    "lfm2.5": "lfm2",
}


def save_tokenizer(family, folder):
    template, added, special = FAMILIES[family]
    checkpoints.save_byte_level_tokenizer(folder, template)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(added, special_tokens=special)
    tokenizer.save_pretrained(folder)


def export_family(family, folder):
    size = checkpoints.VOCAB_SIZE + len(FAMILIES[family][1])
    layers = _LAYERS.get(family, "llama")
    model = checkpoints.random_model(layers, vocab_size=size, max_position_embeddings=2000)
    checkpoints.save(folder / "source", model, functools.partial(save_tokenizer, family))
    export_bundle(str(folder / "source"), folder / "bundle")
    return folder / "bundle"
