import contextlib
import dataclasses
import json
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Annotated, Any

import typer

from edgespec.bundle.manifest import SamplingDefaults
from edgespec.cli.chat import chat, read_image
from edgespec.cli.flags import (
    BackendFlag,
    CactusFlag,
    ContextFlag,
    DatastoreFlag,
    DenseExpertsFlag,
    DrafterFlag,
    DrafterStateFlag,
    DraftHeadFlag,
    DraftModelFlag,
    ImageDetailFlag,
    MaxCelsiusFlag,
    ThreadsFlag,
    TreeSizeFlag,
    parse_tree_size,
)
from edgespec.cli.output import emit, note
from edgespec.decoding.options import GenerationKeywords, resolve_options
from edgespec.decoding.results import Chunk, Result
from edgespec.errors import DataError, PromptError, first_line
from edgespec.images.prompt import with_images
from edgespec.loading import load
from edgespec.storage.text import MOST_TEXT_BYTES, decode_text, read_at_most, read_text
from edgespec.text.prompt import Prompt, check_raw
from edgespec.typed_json import parse_json


def run(
    bundle: Annotated[
        str,
        typer.Argument(
            metavar="BUNDLE|MODEL",
            help="A bundle. A Hub id or a checkpoint is exported into the cache first.",
        ),
    ],
    prompt: Annotated[
        str | None,
        typer.Argument(
            metavar="PROMPT",
            help="Without it: a chat on a terminal, otherwise standard input. "
            "Put -- before a prompt that starts with a dash.",
        ),
    ] = None,
    backend: BackendFlag = "auto",
    threads: ThreadsFlag = None,
    context: ContextFlag = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    images: Annotated[
        list[Path] | None,
        typer.Option("--image", metavar="FILE", help="A picture for a vision model. Repeatable."),
    ] = None,
    image_detail: ImageDetailFlag = None,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the chat template.")] = False,
    reasoning_effort: Annotated[
        str | None,
        typer.Option(metavar="LEVEL", help="`none` turns a model's thinking off, and `high` on."),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object instead of streaming.")
    ] = False,
    drafter: DrafterFlag = None,
    tree_size: TreeSizeFlag = "auto",
    drafter_state: DrafterStateFlag = None,
    datastore: DatastoreFlag = None,
    draft_model: DraftModelFlag = None,
    draft_head: DraftHeadFlag = None,
    cactus_delta: CactusFlag = None,
    dense_experts: DenseExpertsFlag = False,
    max_celsius: MaxCelsiusFlag = None,
    schema: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A JSON Schema that the answer must follow.")
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(metavar="T", help="0 is greedy. Default: the model's.")
    ] = None,
    top_p: Annotated[
        float | None,
        typer.Option(metavar="P", help="Keep the likeliest tokens up to this probability."),
    ] = None,
    top_k: Annotated[
        int | None, typer.Option(metavar="K", help="Keep the K likeliest tokens; 0 keeps all.")
    ] = None,
    min_p: Annotated[
        float | None,
        typer.Option(metavar="P", help="Drop tokens below this share of the best probability."),
    ] = None,
    repetition_penalty: Annotated[
        float | None, typer.Option(metavar="R", help="Above 1, discourages tokens already used.")
    ] = None,
    presence_penalty: Annotated[
        float | None, typer.Option(metavar="P", help="Taken from a token that the answer has used.")
    ] = None,
    frequency_penalty: Annotated[
        float | None, typer.Option(metavar="P", help="The same, once for each use.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="S", help="Makes sampling repeatable.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(metavar="N", help="Default: until the context is full.")
    ] = None,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="End before this text. Repeatable.")
    ] = None,
) -> None:
    """Answer a prompt, or chat."""
    keywords = GenerationKeywords(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        schema=read_schema(schema) if schema else None,
        reasoning_effort=reasoning_effort,
        seed=seed,
        stop=stop,
        cactus_delta=cactus_delta,
        truncation="auto",
        image_detail=image_detail,
    )
    # A mistake should not have to wait for an export or a build.
    resolve_options(keywords, SamplingDefaults())
    if raw:
        check_raw(with_images("", images), system)
    pictures = [read_image(path) for path in images or ()]
    if prompt is None and not (sys.stdin and sys.stdin.isatty()):
        data = sys.stdin and read_at_most(sys.stdin.buffer, MOST_TEXT_BYTES, "Standard input")
        prompt = decode_input(data or b"")
    if prompt is not None and not (prompt if raw else prompt.strip()):
        raise PromptError("The prompt is empty; give one as an argument or on standard input.")

    with load(
        bundle,
        backend=backend,
        threads=threads,
        context=context,
        drafter=drafter,
        tree_size=parse_tree_size(tree_size),
        drafter_state=drafter_state,
        datastore=datastore,
        draft_model=draft_model,
        draft_head=draft_head,
        dense_experts=dense_experts,
        max_celsius=max_celsius,
    ) as model:

        def answer(question: Prompt) -> Result:
            return _show(model.stream(question, system=system, raw=raw, **keywords), as_json)

        if prompt is None:
            note(str(model))
            chat(answer, pictures, raw=raw, takes_images=model.takes_images and not raw)
        else:
            answer(with_images(prompt, pictures))
            if not as_json:
                note(str(model))


def decode_input(data: bytes) -> str:
    try:
        return decode_text(data).rstrip("\n")
    except ValueError as error:
        raise PromptError(f"Standard input {error}; save it as UTF-8.") from error


def read_schema(path: Path) -> dict[str, Any]:
    try:
        schema = parse_json(read_text(path))
    except ValueError as error:
        raise DataError(f"{path} is not JSON ({first_line(error)}); correct it.") from error
    if not isinstance(schema, dict):
        raise DataError(f'{path} is not a JSON Schema; write one such as {{"type": "object"}}.')
    return schema


def _show(chunks: Generator[Chunk, None, None], as_json: bool) -> Result:
    with contextlib.closing(chunks):
        for chunk in chunks:
            if not as_json:
                emit(chunk.text, end="")
    result = chunk.result
    assert result is not None
    if as_json:
        emit(json.dumps(dataclasses.asdict(result)))
    else:
        emit("")
        note(_figures(result))
    return result


def _figures(result: Result) -> str:
    figures = [f"{result.new_tokens} tokens"]
    if result.decode_tokens_per_s is not None:
        figures.append(f"{result.decode_tokens_per_s:.1f} tokens/s")
        figures.append(f"{result.mean_accepted:.2f} per step")
    if result.expert_share is not None:
        figures.append(f"{result.expert_share:.0%} of the experts read")
    if result.ttft_s is not None:
        figures.append(f"first after {result.ttft_s:.2f} s")
    if result.energy_reliable:
        figures.append(f"{result.watts:.1f} W, {result.joules_per_token:.3f} J per token")
    if result.throttled:
        figures.append("throttled")
    if result.seed is not None:
        figures.append(f"seed {result.seed}")
    if result.finish_reason == "length":
        figures.append("cut off at --max-tokens or --context")
    return ", ".join(figures)
