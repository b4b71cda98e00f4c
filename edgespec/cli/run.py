import contextlib
import dataclasses
import json
import sys
from collections.abc import Generator
from typing import Annotated

import typer

from edgespec.bundle.manifest import SamplingDefaults
from edgespec.cli.chat import chat
from edgespec.cli.flags import (
    BackendFlag,
    CactusFlag,
    ContextFlag,
    DatastoreFlag,
    DrafterStateFlag,
    DraftModelFlag,
    ThreadsFlag,
    TreeSizeFlag,
    parse_tree_size,
)
from edgespec.cli.output import emit, note
from edgespec.decoding.answer import Chunk, Result
from edgespec.decoding.options import AnswerKeywords, resolve_options
from edgespec.drafters.select import DEFAULT_DRAFTER, DRAFTERS
from edgespec.errors import PromptError
from edgespec.files import decode_text
from edgespec.loading import load
from edgespec.text.prompt import Prompt, check_raw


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
            metavar="[PROMPT]",
            help="Without it: a chat on a terminal, otherwise standard input. "
            "Put -- before a prompt that starts with a dash.",
        ),
    ] = None,
    backend: BackendFlag = "auto",
    threads: ThreadsFlag = None,
    context: ContextFlag = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the chat template.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object instead of streaming.")
    ] = False,
    drafter: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help=f"What guesses ahead: {', '.join(DRAFTERS)}. The text is the same. "
            f"Default: {DEFAULT_DRAFTER}.",
        ),
    ] = None,
    tree_size: TreeSizeFlag = "auto",
    drafter_state: DrafterStateFlag = None,
    datastore: DatastoreFlag = None,
    draft_model: DraftModelFlag = None,
    cactus_delta: CactusFlag = None,
    dense_experts: Annotated[
        bool,
        typer.Option("--dense-experts", help="Compute every expert: slower, with the same text."),
    ] = False,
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
    keywords = AnswerKeywords(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop,
        cactus_delta=cactus_delta,
    )
    # A mistake should not have to wait for an export or a build.
    resolve_options(keywords, SamplingDefaults())
    if raw:
        check_raw("", system)
    if prompt is None and not (sys.stdin and sys.stdin.isatty()):
        prompt = decode_input(sys.stdin.buffer.read() if sys.stdin else b"")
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
        dense_experts=dense_experts,
    ) as model:

        def answer(question: Prompt) -> Result:
            return _show(model.stream(question, system=system, raw=raw, **keywords), as_json)

        if prompt is None:
            note(str(model))
            chat(answer, raw=raw)
        else:
            answer(prompt)
            if not as_json:
                note(str(model))


def decode_input(data: bytes) -> str:
    try:
        return decode_text(data).rstrip("\n")
    except ValueError as error:
        raise PromptError(f"Standard input {error}; save it as UTF-8.") from error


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
    if result.seed is not None:
        figures.append(f"seed {result.seed}")
    if result.finish_reason == "length":
        figures.append("cut off at --max-tokens or --context")
    return ", ".join(figures)
