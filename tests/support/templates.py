"""Tiny bundles whose templates spell tools and reasoning as each family's do."""

import functools

import transformers

from edgespec_export import export_bundle
from tests.support import checkpoints

_TOOLS = "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
_THINKING = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
#: The template, the added tokens, and whether they are special.
FAMILIES = {
    "no tools": (checkpoints.CHATML, [], False),
    "qwen": (
        "{# <tool_call> #}" + _TOOLS + checkpoints.CHATML + _THINKING,
        ["<tool_call>", "</tool_call>", "<think>", "</think>"],
        False,
    ),
    "hermes, without tokens": ("{# <tool_call> #}" + _TOOLS + checkpoints.CHATML, [], False),
    "granite": ("{# <|tool_call|> #}" + _TOOLS + checkpoints.CHATML, ["<|tool_call|>"], True),
    "mistral": ("{# [TOOL_CALLS] #}" + _TOOLS + checkpoints.CHATML, ["[TOOL_CALLS]"], True),
    "llama": ('{# "parameters": #}' + _TOOLS + checkpoints.CHATML, [], False),
    "always thinks": (checkpoints.CHATML + "<think>\n", ["<think>", "</think>"], True),
}
FAMILIES["granite, as 3.1 writes"] = FAMILIES["granite"]


def _save_tokenizer(family, folder):
    template, added, special = FAMILIES[family]
    checkpoints.save_byte_level_tokenizer(folder, template)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(added, special_tokens=special)
    tokenizer.save_pretrained(folder)


def export_family(family, folder):
    size = checkpoints.VOCAB_SIZE + len(FAMILIES[family][1])
    model = checkpoints.random_model(vocab_size=size, max_position_embeddings=2000)
    checkpoints.save(folder / "source", model, functools.partial(_save_tokenizer, family))
    export_bundle(str(folder / "source"), folder / "bundle")
    return folder / "bundle"
