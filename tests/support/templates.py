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
    "always thinks": (checkpoints.CHATML + "<think>\n", _THINK, True),
}
FAMILIES["granite, as 3.1 writes"] = FAMILIES["granite"]


def save_tokenizer(family, folder):
    template, added, special = FAMILIES[family]
    checkpoints.save_byte_level_tokenizer(folder, template)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(added, special_tokens=special)
    tokenizer.save_pretrained(folder)


def export_family(family, folder):
    size = checkpoints.VOCAB_SIZE + len(FAMILIES[family][1])
    model = checkpoints.random_model(vocab_size=size, max_position_embeddings=2000)
    checkpoints.save(folder / "source", model, functools.partial(save_tokenizer, family))
    export_bundle(str(folder / "source"), folder / "bundle")
    return folder / "bundle"
