"""Turns through their grammar and their parser, token by token, with no model."""

import json
import types

import transformers

import edgespec
from edgespec.bundle.manifest import SamplingDefaults
from edgespec.decoding.input_processor import InputProcessor
from edgespec.decoding.logits_processor import TokenLogprob
from edgespec.text.prompt import PromptEncoder
from edgespec.text.tokenizer import Tokenizer
from edgespec_export.tokenizer import read_tokenizer


class Forbidden(Exception):
    pass


class Speaker:
    def __init__(self, folder):
        source = read_tokenizer(folder, transformers.LlamaConfig())
        self.end = source.original.eos_token_id
        self.tokenizer = Tokenizer(source.definition, [self.end], source.chat_template)
        sizes = types.SimpleNamespace(vocab_size=source.size, max_context=4096)
        manifest = types.SimpleNamespace(
            sizes=sizes, end_ids=[self.end], sampling=SamplingDefaults(), answer=None, vision=None
        )
        encoder = PromptEncoder(self.tokenizer, source.chat_template, source.special_tokens, 4096)
        self.processor = InputProcessor(manifest, self.tokenizer, encoder, 4096)

    def begin(self, prompt="Go.", **options):
        return self.processor.make(prompt, None, False, {"split_reasoning": True} | options)

    def say(self, text, prompt="Go.", **options):
        """The finished answer, whose `streamed` has its chunks."""
        answer = self.begin(prompt, **options)
        answer.streamed = []
        for token in [*self.tokenizer.encode_continuation(text), self.end]:
            if answer.finish_reason:
                break
            if answer.constraint and not answer.constraint.forced:
                if not answer.constraint.allowed()[token]:
                    raise Forbidden
                answer.add(token, TokenLogprob(token, 0.0, []))
            else:
                self._add_though_forced(answer, token)
            answer.streamed.append(answer.take_chunk())
        assert "".join(chunk.text for chunk in answer.streamed) == answer.parser.content
        return answer

    def _add_though_forced(self, answer, token):
        # Forced text may be cut into other tokens than the script's.
        try:
            answer.add(token, TokenLogprob(token, 0.0, []))
        except edgespec.SchemaError as error:
            raise Forbidden from error

    def sorts(self, text, prompt="Go.", **options):
        parser = self.say(text, prompt, **options).parser
        calls = [(call.name, json.loads(call.arguments)) for call in parser.tool_calls]
        return parser.reasoning, parser.content, calls

    def prompt(self, prompt="Go.", **options):
        return self.tokenizer.spell(self.begin(prompt, **options).history)


def tool(strict=False, **schema):
    return [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": strict}}]
