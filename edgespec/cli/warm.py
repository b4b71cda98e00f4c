import contextlib
from pathlib import Path
from typing import Annotated

import typer

from edgespec.bench.methods import as_prompt, prompt_ids
from edgespec.bench.questions import read_questions
from edgespec.cli import flags
from edgespec.cli.output import emit, note, progress_display
from edgespec.drafters import stored
from edgespec.drafters.select import DEFAULT_DRAFTER
from edgespec.errors import DataError, PromptError
from edgespec.load_options import LoadOptions
from edgespec.loading import open_factory
from edgespec.ranges import check_integer
from edgespec.storage.disk import format_bytes
from edgespec.text.prompt import Message


def warm(
    bundle: Annotated[str, typer.Argument(metavar="BUNDLE", help="A bundle, or a model.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="STATE", help="The file to write.")
    ],
    prompts: Annotated[Path | None, typer.Option(metavar="FILE", help=flags.QUESTIONS_HELP)] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    max_tokens: Annotated[int, typer.Option(metavar="N", help="New tokens per answer.")] = 256,
    backend: flags.BackendFlag = "auto",
    threads: flags.ThreadsFlag = None,
    context: flags.ContextFlag = None,
) -> None:
    """Learn from the model's answers to typical prompts, for --drafter-state."""
    check_integer("max_tokens", max_tokens, 1)
    stored.check_replaceable(output, stored.STATE)
    questions, transcripts = read_questions(prompts), []
    options = LoadOptions(
        backend=backend, threads=threads, context=context, drafter=DEFAULT_DRAFTER, record=False
    )
    factory = open_factory(bundle, options)
    with contextlib.closing(factory), progress_display() as progress:
        target, model = factory.target, factory.model(DEFAULT_DRAFTER, None)
        for done, question in enumerate(questions):
            progress("Answering", done, len(questions))
            messages: list[Message] = [{"role": "system", "content": system}] if system else []
            for text in question.turns:
                messages.append({"role": "user", "content": text})
                prompt, raw = as_prompt(target, messages), not target.has_template
                try:
                    result = model.generate(prompt, raw=raw, max_tokens=max_tokens, seed=done)
                except PromptError as error:
                    note(f"Skipping question {question.question_id}. {error}")
                    break
                transcripts.append(model.learn(prompt_ids(target, messages), result.token_ids))
                messages.append({"role": "assistant", "content": result.text})
    if not transcripts:
        raise DataError("Every prompt was skipped; shorten them, or raise --context.")
    stored.write_state(output, target.tokenizer.fingerprint, transcripts)
    tokens = sum(len(transcript.tokens) for transcript in transcripts)
    size = format_bytes(output.stat().st_size)
    emit(f"{output}: {len(transcripts)} answers, {tokens} tokens with their prompts, {size}")
