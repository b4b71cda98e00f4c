"""A schema's grammar over single bytes, so that no model is needed to ask what it admits."""

import functools
import json
from fractions import Fraction

import jsonschema
import llguidance
import numpy as np

from edgespec.grammar.schemas import schema_rule


@functools.cache
def _bytes():
    return llguidance.LLTokenizer("byte")


class Grammar:
    def __init__(self, lark):
        self._matcher = llguidance.LLMatcher(_bytes(), lark, log_level=0)
        assert not self._matcher.is_error(), self._matcher.get_error()

    @classmethod
    def of(cls, schema, **options):
        return cls(f"start: value\n{schema_rule('value', schema, **options)}")

    @classmethod
    def of_the_library(cls, schema):
        return cls(f"start: %json {json.dumps(schema)}")

    def admits(self, text):
        matcher, tokens = self._matcher.deep_copy(), list(text.encode())
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def forced_after(self, text):
        matcher = self._matcher.deep_copy()
        assert matcher.consume_tokens(list(text.encode()))
        return matcher.compute_ff_bytes().decode()

    def sample(self, chance, longest=300, closers=b'"]}'):
        """Some text that it admits; None if that grew too long. A dead end fails the test."""
        matcher, text = self._matcher.deep_copy(), bytearray()
        while len(text) < longest:
            bits = np.unpackbits(
                np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little"
            )
            allowed = np.flatnonzero(bits[:255]).tolist()
            if matcher.is_accepting() and (not allowed or chance.random() < 0.2):
                return text.decode()
            assert not matcher.is_error(), (text, matcher.get_error())
            endings = sorted(set(closers).intersection(allowed))
            text.append(chance.choice(endings if endings and chance.random() < 0.3 else allowed))
            matcher.consume_token(text[-1])
        return None


def _multiple_of(validator, step, instance, schema):
    """As the specification has it. jsonschema divides floats, and finds 0.3 no multiple of 0.1."""
    if validator.is_type(instance, "number") and Fraction(repr(instance)) % Fraction(repr(step)):
        yield jsonschema.ValidationError("no multiple")


_Validator = jsonschema.validators.extend(
    jsonschema.Draft202012Validator, {"multipleOf": _multiple_of}
)


def is_valid(schema, value):
    checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
    return _Validator(schema, format_checker=checker).is_valid(value)
