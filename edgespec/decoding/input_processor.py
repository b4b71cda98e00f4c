"""From a prompt and its options to a generation that is ready to start."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from edgespec.bundle.manifest import Manifest
from edgespec.decoding.generation import Generation
from edgespec.decoding.model_defaults import with_model_defaults
from edgespec.decoding.options import GenerationKeywords, GenerationOptions, resolve_options
from edgespec.errors import ImageError, OptionError, PromptError, PromptTooLongError
from edgespec.grammar.compiler import GrammarCompiler
from edgespec.images.prompt import PromptImages, image_parts
from edgespec.text.history import normalised
from edgespec.text.layout import Layout
from edgespec.text.output_parser import OutputParser
from edgespec.text.prompt import Message, Prompt, PromptEncoder
from edgespec.text.reasoning import Thinking, switches
from edgespec.text.tokenizer import Tokenizer
from edgespec.text.truncation import truncate
from edgespec.tree import common_length

# A history can name any number of tools, and each is a part of the grammar.
_MOST_BARRED = 256


class InputProcessor:
    """Needs no backend, so any thread can use it while another answer is computed."""

    def __init__(
        self, manifest: Manifest, tokenizer: Tokenizer, encoder: PromptEncoder, context: int
    ) -> None:
        self._manifest, self._tokenizer, self._encoder = manifest, tokenizer, encoder
        self._context = context
        self.grammars = GrammarCompiler(tokenizer, manifest.sizes.vocab_size, manifest.end_ids)

    def make(
        self, prompt: Prompt, system: str | None, raw: bool, keywords: GenerationKeywords
    ) -> Generation:
        options = resolve_options(keywords, self._manifest.sampling)
        options = with_model_defaults(options, self._manifest.answer)
        if max(options.logit_bias, default=0) >= (vocab_size := self._manifest.sizes.vocab_size):
            raise OptionError(f"logit_bias has an unknown token; give ids below {vocab_size}.")
        images = self._images(prompt, options)
        prompt, dropped, counted = self._truncated(prompt, system, raw, options, images)
        prompt = images.opened(prompt)
        ids, tiles = images.locate(counted or self._encode(prompt, system, raw, options))
        ids, is_open = (ids, False) if raw else self._with_reasoning_switch(prompt, ids, options)
        self._check_prompt(ids)

        style = self._encoder.reasoning
        layout = Layout("begun" if is_open else self._thinking(raw, options), style, options.schema)
        layout = layout if raw else self._with_tools(layout, prompt, options)
        constraint = self.grammars.for_turn(layout) if layout.needs_grammar else None
        parser = OutputParser(
            layout,
            options.stop,
            # Under a schema, the text must be nothing but the JSON.
            split=options.split_reasoning or options.is_bound,
            silent=[marker for marker in (style.start, style.end) if self._is_silent(marker)],
            admits=self.grammars.admits,
        )
        end_ids = self._manifest.end_ids
        generation = Generation(
            ids, options, self._tokenizer, end_ids, self._context, raw, parser, constraint
        )
        generation.dropped_messages, generation.tiles = dropped, tiles
        return generation

    def tokenize(
        self, prompt: Prompt, keywords: GenerationKeywords, *, raw: bool, bare: bool = False
    ) -> list[int]:
        """A `bare` text gets no BOS, and a `bare` chat does not open the next answer."""
        options = resolve_options(keywords, self._manifest.sampling)
        images = self._images(prompt, options)
        prompt = images.opened(prompt)
        ids, _ = images.locate(self._encode(prompt, None, raw, options, bare=bare))
        return ids if raw or bare else self._with_reasoning_switch(prompt, ids, options)[0]

    def start_of_prompts(
        self, messages: Sequence[Message], keywords: GenerationKeywords
    ) -> list[int]:
        """What every prompt begins with in which the user speaks after these messages."""
        if image_parts(messages):
            raise ImageError("A warm prompt cannot have images; leave them to the requests.")
        one, other = (
            self.tokenize([*messages, {"role": "user", "content": text}], keywords, raw=False)
            for text in ("A", "z")
        )
        self._check_prompt(one)
        return one[: common_length(one, other)]

    def _images(self, prompt: Prompt, options: GenerationOptions) -> PromptImages:
        return PromptImages(prompt, options.image_detail, self._manifest, self._tokenizer)

    def _truncated(
        self,
        prompt: Prompt,
        system: str | None,
        raw: bool,
        options: GenerationOptions,
        images: PromptImages,
    ) -> tuple[Prompt, int, list[int] | None]:
        """With the number of dropped messages, and its ids if it may be cut."""
        is_list = options.truncates and not raw and isinstance(prompt, list | tuple)
        if not (is_list and prompt and all(isinstance(message, Mapping) for message in prompt)):
            return prompt, 0, None
        kept, ids = truncate(
            cast(Sequence[Message], prompt),
            lambda messages: self._encode(images.opened(messages), system, raw, options),
            self._context,
            options.max_tokens,
        )
        return kept, len(prompt) - len(kept), ids

    def _encode(
        self,
        prompt: Prompt,
        system: str | None,
        raw: bool,
        options: GenerationOptions,
        *,
        bare: bool = False,
    ) -> list[int]:
        tools = options.tool_use.shown if options.tool_use else []
        variables, effort = options.template_variables, options.reasoning_effort
        if raw and (tools or variables or effort or options.continue_final_message):
            raise OptionError(
                "Tools, chat_template_kwargs, reasoning_effort and continue_final_message need "
                "the chat template; leave out --raw (raw=True)."
            )
        if options.thinks is not None:
            variables = {**variables, **switches(thinks=options.thinks)}
        return self._encoder.encode(
            prompt,
            system=system,
            raw=raw,
            tools=tools,
            variables=variables,
            effort=effort,
            continuing=options.continue_final_message,
            bare=bare,
        )

    def _with_reasoning_switch(
        self, prompt: Prompt, ids: list[int], options: GenerationOptions
    ) -> tuple[list[int], bool]:
        """Some templates open the reasoning and have no switch. Also returns whether it is open."""
        is_open = self._opens_reasoning(prompt, ids, options)
        if is_open and options.thinks is False and not options.continue_final_message:
            end = self._encoder.reasoning.end
            return ids + self._tokenizer.encode_continuation(f"\n{end}\n\n"), False
        return ids, is_open

    def _opens_reasoning(self, prompt: Prompt, ids: list[int], options: GenerationOptions) -> bool:
        style = self._encoder.reasoning
        if options.continue_final_message and not isinstance(prompt, str):
            begun = normalised(prompt[-1:])[0]["content"]
            if begun.strip():
                return bool(begun.lstrip().startswith(style.start) and style.end not in begun)
        return self._tokenizer.spell(ids[-8:]).rstrip().endswith(style.start + style.label.rstrip())

    def _thinking(self, raw: bool, options: GenerationOptions) -> Thinking:
        reasons = self._encoder.reasons and not raw
        if options.is_bound:
            return "possible" if reasons and options.thinks else "off"
        return "possible" if reasons or options.split_reasoning else "off"

    def _with_tools(self, layout: Layout, prompt: Prompt, options: GenerationOptions) -> Layout:
        use = options.tool_use
        if use and use.allowed:
            layout = replace(
                layout, tools=use.allowed, must_call=use.required, parallel=use.parallel
            )
            return replace(layout, form=self._encoder.call_format)
        # A model that sees earlier calls imitates them, though nobody would read another.
        turns = [] if isinstance(prompt, str) else normalised(prompt)
        called = [call["function"]["name"] for turn in turns for call in turn.get("tool_calls", ())]
        if not (called or (use and use.tools)):
            return layout
        names = dict.fromkeys([*called, *(tool.name for tool in (use.tools if use else ()))])
        return replace(layout, form=self._encoder.call_format, barred=list(names)[-_MOST_BARRED:])

    def _is_silent(self, spelling: str) -> bool:
        token = self._tokenizer.id_of(spelling)
        return token is not None and self._tokenizer.is_silent(token)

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
                f"The prompt has token {max(ids)}, and the model has only {sizes.vocab_size}; "
                "leave it out, or export the model with its own tokenizer."
            )
