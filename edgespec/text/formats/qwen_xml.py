"""Qwen3-Coder, Qwen3.5 and Nemotron 3: a tag for the function, and one for each argument.

Strings are written bare, and other values as JSON or as Python prints them. So only the
schema can tell the string 7 from the number.
"""

import re
from collections.abc import Mapping, Sequence

from edgespec.errors import SchemaError
from edgespec.text.formats.base import (
    SAMPLE_KEY,
    SAMPLE_NAME,
    SAMPLE_VALUE,
    Admits,
    Call,
    CallFormat,
    Rules,
    Sample,
    Schema,
    as_json,
    json_end,
    one_of,
)
from edgespec.text.formats.branches import branches, narrowed
from edgespec.text.tools import Tool, ToolCall

_START, _END, _VALUE_END = "<tool_call>", "</tool_call>", "\n</parameter>\n"
_CALL = re.compile(r"<function=([^>]+)>\n")
_ARGUMENT = re.compile(rf"<parameter=(.*?)>\n(.*?){_VALUE_END}", re.DOTALL)
# Top-level keywords that the grammar leaves out, each with the values that forbid nothing.
_UNENFORCED: dict[str, list[object]] = {
    "minProperties": [0],
    "maxProperties": [],
    "propertyNames": [True, {}, {"type": "string"}],
    "patternProperties": [{}],
    "unevaluatedProperties": [True, {}],
    "dependencies": [{}],
    "dependentRequired": [{}],
    "dependentSchemas": [{}],
    "enum": [],
    "not": [],
    "if": [],
}
# The bits in a parameter of llguidance's rules.
_MOST_UNORDERED = 64


def detect(sample: Sample) -> CallFormat | None:
    tags = [_START, f"<function={SAMPLE_NAME}>", f"<parameter={SAMPLE_KEY}>", SAMPLE_VALUE]
    is_rendered = sample.call.startswith("\n".join([*tags, "</parameter>", "</function>", _END]))
    described = rf"{_START}\s*<function=[^>]*>\s*<parameter="
    return _QwenXml() if is_rendered or re.search(described, sample.instructions) else None


class _QwenXml(CallFormat):
    markers, markup = (_START,), (_END, "<function=", "</function>", "</parameter>")

    def write(self, calls: Sequence[Call]) -> str:
        def one(call: Call) -> str:
            given = call["arguments"]
            body = f"{given}\n"
            if isinstance(given, Mapping):
                values = {k: v if isinstance(v, str) else as_json(v) for k, v in given.items()}
                body = "".join(f"<parameter={k}>\n{v}{_VALUE_END}" for k, v in values.items())
            return f"{_START}\n<function={call['name']}>\n{body}</function>\n{_END}"

        return "\n".join(map(one, calls))

    def grammar(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        def one(tool: Tool) -> str:
            rules.check(tool)
            shapes = [_arguments(rules, tool, shape) for shape in _shapes(tool)]
            return f"{as_json(f'<function={tool.name}>{chr(10)}')} {one_of(shapes)}"

        closing = rules.literal(f"</function>\n{_END}")
        call = rules.define("call", rf'"\n" {one_of([one(tool) for tool in tools])} {closing}')
        return rf'{call} ("\n" {rules.literal(_START)} {call})*' if parallel else call

    def read(self, text: str, tools: Sequence[Tool], admits: Admits) -> list[ToolCall]:
        calls, end, named = [], 0, {tool.name: tool for tool in tools}
        while (head := _CALL.search(text, end)) and (tool := named.get(head[1])):
            end, values = head.end(), {}
            while argument := _ARGUMENT.match(text, end):
                end, (key, value) = argument.end(), argument.groups()
                values[key] = _as_value(value, tool, _schema_of(key, tool), admits)
            if not text.startswith("</function>", end):
                break
            pairs = (f"{as_json(key)}: {value}" for key, value in values.items())
            calls.append(ToolCall(tool.name, f"{{{', '.join(pairs)}}}"))
        return calls


def _shapes(tool: Tool) -> list[Schema]:
    """The objects that the arguments may be."""
    shapes = [shape for shape in branches(tool.schema, tool) if shape["type"] == "object"]
    if not shapes:
        raise SchemaError(f"The parameters of {tool.name} admit no object; correct them.")
    for shape in shapes:
        others = [
            key for key, idle in _UNENFORCED.items() if key in shape and shape[key] not in idle
        ]
        # Beside shared keys, one call could fit several of the choices.
        others += ["oneOf"] if {"oneOf", "properties"} <= tool.schema.keys() else []
        if tool.strict and others:
            raise SchemaError(
                f"The tool {tool.name} has {others[0]} at its top level, which cannot be enforced "
                "in this model's calls; leave it out, or set strict to false."
            )
    return shapes


def _other_keys(shape: Schema) -> Schema | bool:
    # Models invent arguments, and a function would refuse them.
    schema: Schema | bool = shape.get("additionalProperties", "properties" not in shape)
    patterned = shape.get("patternProperties")
    return {"anyOf": [schema, *patterned.values()]} if isinstance(patterned, dict) else schema


def _arguments(rules: Rules, tool: Tool, shape: Schema) -> str:
    """Each key at most once, in any order: a bit of the rule's parameter says that it came."""
    required, others = dict.fromkeys(shape.get("required", ())), _other_keys(shape)
    schemas = dict.fromkeys(required, others or True) | dict(shape.get("properties", {}))
    values = {key: _value(rules, tool, schema) for key, schema in schemas.items()}
    if absent := [key for key in required if not values[key]]:
        raise SchemaError(f"The tool {tool.name} admits no {absent[0]}; correct its parameters.")
    tags = {key: as_json(f"<parameter={key}>\n") for key in schemas}
    entries = [(f"{tags[key]} {value}", key in required) for key, value in values.items() if value]
    name, needed = rules.name("arguments"), min(len(required), _MOST_UNORDERED)
    ways = [f'"" %if is_ones([0:{needed}])' if needed else '""']
    for bit, (entry, _) in enumerate(entries[:_MOST_UNORDERED]):
        ways.append(f"{entry} {name}::set_bit({bit}) %if bit_clear({bit})")
    if value := _value(rules, tool, others):
        unnamed = [r"/<parameter=[^<>\n]+>\n/", *(f"~{tag}" for tag in tags.values())]
        ways.append(f"{rules.define('KEY', ' & '.join(unnamed))} {value} {name}::_")
    ordered = [f"({entry}){'' if must else '?'}" for entry, must in entries[_MOST_UNORDERED:]]
    if len(ways) == 1:
        return '""'
    rules.add(f"{name}::_: {' | '.join(ways)}")
    return " ".join([f"{name}::0x0", *ordered])


def _value(rules: Rules, tool: Tool, schema: Schema | bool) -> str | None:
    """With the closing tag. None if no value is valid."""
    closing, ways = as_json(_VALUE_END), []
    parts = branches(schema, tool)
    for branch in parts:
        if "enum" in branch:
            ways += [as_json(text + _VALUE_END) for text in _spellings(branch)]
        elif branch["type"] == "string":
            ways.append(rules.bare_string(tool, branch, _VALUE_END))
    if kinds := _json_kinds(parts):
        ways.append(f"{rules.value(tool, narrowed(schema, kinds, tool.schema))} {closing}")
    return one_of(ways) if ways else None


def _json_kinds(parts: Sequence[Schema]) -> list[str]:
    return sorted({branch["type"] for branch in parts if "enum" not in branch} - {"string"})


def _spellings(branch: Schema) -> dict[str, str]:
    """How each value of an enum may be written, and its JSON."""
    spellings = {}
    for value in branch["enum"]:
        if value is None or isinstance(value, str | bool):
            spellings[str(value)] = as_json(value)
        if not isinstance(value, str):
            spellings[as_json(value)] = as_json(value)
    return spellings


def _schema_of(key: str, tool: Tool) -> Schema:
    shapes = _shapes(tool)
    named = [shape["properties"][key] for shape in shapes if key in shape.get("properties", {})]
    return {"anyOf": named or [_other_keys(shape) or True for shape in shapes]}


def _as_value(text: str, tool: Tool, schema: Schema, admits: Admits) -> str:
    """JSON. Text that could be a string or another valid value is the other value."""
    parts = branches(schema, tool)
    for branch in sorted(parts, key=lambda branch: branch["type"] == "string"):
        if "enum" in branch and text in _spellings(branch):
            return _spellings(branch)[text]
    if (kinds := _json_kinds(parts)) and json_end(text, 0) == len(text):
        may_be_string = any(branch["type"] == "string" for branch in parts)
        if not may_be_string or admits(tool, narrowed(schema, kinds, tool.schema), text):
            return text
    return as_json(text)
