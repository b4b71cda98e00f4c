"""Schemas whose answers have a bounded length, even from a model with random weights."""


def closed(**properties):
    required = list(properties)
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


COMMAND = closed(
    action={"enum": ["move", "grasp", "stop"]},
    target={"type": "string", "maxLength": 8},
    speed={"type": "integer", "minimum": 0, "maximum": 100},
    careful={"type": "boolean"},
)
OTHERS = [
    {"type": "array", "items": {"enum": [1, 22, "é☃"]}, "minItems": 2, "maxItems": 5},
    {"type": "integer", "minimum": -5, "maximum": 500},
    {"anyOf": [closed(kind={"const": "a"}, x={"type": "null"}), closed(kind={"const": "b"})]},
    {"$defs": {"id": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}}}
    | closed(first={"$ref": "#/$defs/id"}, second={"$ref": "#/$defs/id"}),
    {
        "const": "<|im_end|> and </s> are only text, "
        + "and this is forced for more than one step. " * 4
    },
]
MOVE = {
    "type": "function",
    "function": {"name": "move", "parameters": closed(metres={"enum": [1, 2, 3]})},
}
BEEP = {"type": "function", "function": {"name": "beep", "description": "<|im_end|>"}}
