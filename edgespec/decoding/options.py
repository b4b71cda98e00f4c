"""The options of one answer, checked and completed from the bundle's defaults."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, TypedDict

from edgespec.bundle.manifest import SamplingDefaults
from edgespec.errors import OptionError
from edgespec.images.prompt import check_detail
from edgespec.ranges import check_integer, check_number
from edgespec.sampling import Sampling
from edgespec.text.reasoning import EFFORTS
from edgespec.text.structure import Structure, TextRule, resolve_structure
from edgespec.text.tools import ToolUse, resolve_tools

MOST_TOP_LOGPROBS = 20
TRUNCATIONS = ("auto", "disabled")


class GenerationKeywords(TypedDict, total=False):
    """None stands for the default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    logprobs: int | None
    seed: int | None
    stop: str | Sequence[str] | None
    cactus_delta: float | None
    schema: Mapping[str, Any] | None
    structured_outputs: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    split_reasoning: bool | None
    reasoning_effort: str | None
    continue_final_message: bool | None
    truncation: str | None
    image_detail: str | None


@dataclass(frozen=True)
class GenerationOptions:
    sampling: Sampling
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    #: 0 where it would change nothing.
    cactus_delta: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    #: How many alternatives to list beside each token's log-probability.
    logprobs: int | None = None
    schema: Structure | None = None
    tool_use: ToolUse | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    split_reasoning: bool = False
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    truncates: bool = False
    #: For the images that name none of their own.
    image_detail: str = "auto"

    @property
    def is_bound(self) -> bool:
        """Whether a grammar dictates the answer from its first token on."""
        return self.schema is not None or bool(self.tool_use and self.tool_use.required)

    @property
    def thinks(self) -> bool | None:
        """None leaves it to the template."""
        if self.reasoning_effort:
            return self.reasoning_effort != "none"
        return False if self.is_bound else None


def resolve_options(keywords: GenerationKeywords, defaults: SamplingDefaults) -> GenerationOptions:
    if unknown := sorted(keywords.keys() - GenerationKeywords.__annotations__.keys()):
        known = ", ".join(GenerationKeywords.__annotations__)
        raise OptionError(f"There is no option {unknown[0]!r}; choose from {known}.")
    given = {name: value for name, value in keywords.items() if value is not None}
    sampling = _sampling({**asdict(defaults), "seed": secrets.randbits(32), **given})
    delta = check_number("cactus_delta", given.get("cactus_delta", 0), 0)

    def count(name: str, lowest: int, highest: int | None = None) -> int | None:
        return check_integer(name, given[name], lowest, highest) if name in given else None

    def mapping(name: str) -> Mapping[Any, Any]:
        if not isinstance(value := given.get(name, {}), Mapping):
            raise OptionError(f"{name} is of type {type(value).__name__}; give a mapping.")
        return value

    if (effort := given.get("reasoning_effort")) not in (None, *EFFORTS):
        raise OptionError(f"reasoning_effort is {effort!r}; choose from {', '.join(EFFORTS)}.")
    if (truncation := given.get("truncation")) not in (None, *TRUNCATIONS):
        raise OptionError(f"truncation is {truncation!r}; choose from {', '.join(TRUNCATIONS)}.")
    structure = resolve_structure(mapping("structured_outputs"))
    if structure is not None and "schema" in given:
        raise OptionError("There is both a schema and structured_outputs; give one of them.")
    options = GenerationOptions(
        sampling,
        max_tokens=count("max_tokens", 1),
        stop=_stop_strings(given.get("stop", ())),
        cactus_delta=delta if sampling.temperature else 0.0,
        presence_penalty=check_number("presence_penalty", given.get("presence_penalty", 0), -2, 2),
        frequency_penalty=check_number(
            "frequency_penalty", given.get("frequency_penalty", 0), -2, 2
        ),
        logit_bias=_logit_bias(mapping("logit_bias")),
        logprobs=count("logprobs", 0, MOST_TOP_LOGPROBS),
        schema=mapping("schema") if "schema" in given else structure,
        tool_use=resolve_tools(
            given.get("tools"), given.get("tool_choice"), given.get("parallel_tool_calls", True)
        ),
        template_variables=mapping("chat_template_kwargs"),
        split_reasoning=bool(given.get("split_reasoning")),
        reasoning_effort=effort,
        continue_final_message=bool(given.get("continue_final_message")),
        truncates=truncation == "auto",
        image_detail=check_detail(given.get("image_detail", "auto")),
    )
    if options.continue_final_message and options.is_bound:
        raise OptionError(
            "A schema or a required call governs a whole answer, not the rest of one; "
            "leave out continue_final_message."
        )
    if isinstance(structure, TextRule) and options.tool_use and options.tool_use.allowed:
        raise OptionError(
            f"An answer under a {structure.kind} cannot be told from a call; "
            "leave out the tools, or use a schema."
        )
    return options


def _sampling(values: Mapping[str, object]) -> Sampling:
    return Sampling(
        temperature=check_number("temperature", values["temperature"], 0),
        top_k=check_integer("top_k", values["top_k"], 0, 2**31 - 1),
        top_p=check_number("top_p", values["top_p"], 0, 1, exclusive=True),
        min_p=check_number("min_p", values["min_p"], 0, 1),
        repetition_penalty=check_number(
            "repetition_penalty", values["repetition_penalty"], 0.01, 100
        ),
        seed=check_integer("seed", values["seed"], 0, 2**64 - 1),
    )


def _logit_bias(given: Mapping[Any, Any]) -> dict[int, float]:
    if keys := [key for key in given if isinstance(key, str)]:
        raise OptionError(f"logit_bias has the key {keys[0]!r}; give token ids as ints.")
    return {
        check_integer("logit_bias", token, 0): check_number("logit_bias", bias, -100, 100)
        for token, bias in given.items()
    }


def _stop_strings(stop: object) -> tuple[str, ...]:
    strings = [stop] if isinstance(stop, str) else stop
    if not isinstance(strings, Sequence) or not all(isinstance(s, str) and s for s in strings):
        raise OptionError(f"stop (--stop) is {stop!r}; give one or more strings, none empty.")
    return tuple(strings)
