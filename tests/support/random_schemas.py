"""Random schemas, and values of which some are valid under them."""

PATTERNS = ["^a", "b$", "^[a-c]{2}$", "é|^$", '^[^"]+$', r"^(?!ab).*", r"\\|\n"]
SCALARS = [None, True, False, 0, 1, 2, 7, -1, 0.5, "", "a", "ab", "cb", "é", '"', "\\", "😀b"]


def some_value(chance, depth=2):
    kind = chance.randrange(4) if depth else 0
    if kind == 2:
        return [some_value(chance, depth - 1) for _ in range(chance.randrange(4))]
    if kind == 3:
        return {key: some_value(chance, depth - 1) for key in "abc" if chance.random() < 0.5}
    return chance.choice(SCALARS)


def some_schema(chance, depth):
    def inner():
        return some_schema(chance, depth - 1) if chance.random() < 0.9 else chance.random() < 0.5

    types = ["null", "boolean", "integer", "number", "string", "array", "object"]
    makers = {
        "type": lambda: chance.sample(types, chance.randint(1, 3)),
        "enum": lambda: [some_value(chance, 1) for _ in range(4)],
        "required": lambda: sorted(chance.sample("abc", chance.randint(1, 2))),
        "pattern": lambda: chance.choice(PATTERNS),
        "uniqueItems": lambda: chance.random() < 0.5,
        "dependentRequired": lambda: {"a": ["c"]},
    }
    for keyword in ("Length", "Items", "Properties", "imum"):
        makers |= dict.fromkeys([f"min{keyword}", f"max{keyword}"], lambda: chance.randrange(3))
    if depth:
        single = ["items", "additionalProperties", "propertyNames", "not", "if", "then", "else"]
        several = ["anyOf", "oneOf", "allOf", "prefixItems"]
        makers |= dict.fromkeys(single, inner) | dict.fromkeys(several, lambda: [inner(), inner()])
        makers["properties"] = lambda: {key: inner() for key in sorted(chance.sample("abc", 2))}
        makers["patternProperties"] = lambda: {chance.choice(["^a", "^[bc]"]): inner()}
    return {
        key: makers[key]() for key in chance.sample(sorted(makers), chance.randint(1, 2 + depth))
    }
