"""From a prompt and its options to an answer that is ready to start."""

from edgespec.bundle.manifest import Manifest
from edgespec.decoding.answer import Answer
from edgespec.decoding.model_defaults import with_model_defaults
from edgespec.decoding.options import AnswerKeywords, AnswerOptions, resolve_options
from edgespec.errors import OptionError, PromptError, PromptTooLongError
from edgespec.grammar.compiler import GrammarCompiler
from edgespec.text.prompt import Prompt, PromptEncoder
from edgespec.text.reply import THINK_END, THINK_START, Reply, Thinking
from edgespec.text.tokenizer import Tokenizer

# What the templates of Qwen and of Granite call the switch.
_NO_THINKING = {"enable_thinking": False, "thinking": False}


class AnswerFactory:
    """Needs no backend, so any thread can use it while another answer is computed."""

    def __init__(
        self, manifest: Manifest, tokenizer: Tokenizer, encoder: PromptEncoder, context: int
    ) -> None:
        self._manifest, self._tokenizer, self._encoder = manifest, tokenizer, encoder
        self._context = context
        self.grammars = GrammarCompiler(tokenizer, manifest.sizes.vocab_size, manifest.end_ids)

    def make(
        self, prompt: Prompt, system: str | None, raw: bool, keywords: AnswerKeywords
    ) -> Answer:
        options = resolve_options(keywords, self._manifest.sampling)
        options = with_model_defaults(options, self._manifest.answer)
        if max(options.logit_bias, default=0) >= (vocab_size := self._manifest.sizes.vocab_size):
            raise OptionError(f"logit_bias has an unknown token; give ids below {vocab_size}.")
        ids = self._encode(prompt, system, raw, options)
        thinking: Thinking = "possible" if options.split_reasoning else "ignored"
        if not raw and self._tokenizer.spell(ids[-8:]).rstrip().endswith(THINK_START):
            # Some templates open the reasoning themselves, and have no switch.
            if not options.may_think:
                ids += self._tokenizer.encode_continuation(f"\n{THINK_END}\n\n")
            elif options.split_reasoning:
                thinking = "begun"
        self._check_prompt(ids)

        constraint, form = None, self._encoder.call_format if options.tool_use else None
        if options.schema is not None:
            constraint = self.grammars.for_schema(options.schema)
        elif options.tool_use and form:
            constraint = self.grammars.for_tools(options.tool_use, form)
        reply, end_ids = Reply(thinking, form), self._manifest.end_ids
        return Answer(ids, options, self._tokenizer, end_ids, self._context, raw, reply, constraint)

    def _encode(
        self, prompt: Prompt, system: str | None, raw: bool, options: AnswerOptions
    ) -> list[int]:
        tools = [tool.description for tool in options.tool_use.tools] if options.tool_use else []
        if raw and (tools or options.template_variables):
            raise OptionError(
                "Tools and chat_template_kwargs need the chat template; leave out --raw (raw=True)."
            )
        variables = {**options.template_variables, **({} if options.may_think else _NO_THINKING)}
        return self._encoder.encode(
            prompt, system=system, raw=raw, tools=tools, variables=variables
        )

    def _check_prompt(self, ids: list[int]) -> None:
        sizes = self._manifest.sizes
        if not ids:
            raise PromptError("The prompt has no tokens; give text that the model can read.")
        if len(ids) >= self._context:
            remedy = (
                "shorten it or raise --context" if len(ids) < sizes.max_context else "shorten it"
            )
            raise PromptTooLongError(
                f"The prompt has {len(ids)} tokens, which leaves no room for an answer in a "
                f"context of {self._context}; {remedy}."
            )
        if max(ids) >= sizes.vocab_size:
            raise PromptError(
                f"The prompt has token {max(ids)}, which the tokenizer knows but the model does "
                "not; leave it out, or export the model with its own tokenizer."
            )
