import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from edgespec.bench.questions import read_questions
from edgespec.cli.flags import BackendFlag, ThreadsFlag
from edgespec.cli.output import emit, note, progress_display
from edgespec.errors import OptionError, import_extra
from edgespec.load_options import LoadOptions
from edgespec.plural import counted
from edgespec.ranges import check_number
from edgespec.storage.paths import user_path
from edgespec.training.plan import DEFAULT_MINUTES, METHODS

if TYPE_CHECKING:
    from edgespec.training.speed import Comparison

_MOST_MINUTES = 100_000


def train(
    bundle: Annotated[str, typer.Argument(metavar="BUNDLE", help="The model to draft for.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="HEAD", help="The folder to write.")
    ],
    method: Annotated[
        str, typer.Option(metavar="|".join(METHODS), help="The kind of head.")
    ] = METHODS[0],
    prompts: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Prompts like your users': JSON Lines, or one per line. Optional."
        ),
    ] = None,
    minutes: Annotated[
        float, typer.Option(metavar="N", help="For everything. More gives a better head.")
    ] = DEFAULT_MINUTES,
    backend: BackendFlag = "auto",
    threads: ThreadsFlag = None,
) -> None:
    """Train a draft head on text that the model writes itself. Run it again to resume."""
    if method not in METHODS:
        raise OptionError(f"There is no method {method!r}; choose from {', '.join(METHODS)}.")
    minutes = check_number("minutes", minutes, 0, _MOST_MINUTES, exclusive=True)
    options = LoadOptions(backend=backend, threads=threads, record=False)
    users = read_questions(user_path(prompts)) if prompts else []
    import_extra("edgespec.training.gateway", "export", "Training")
    from edgespec.training import run

    order = run.Order(bundle, method, user_path(output), users, minutes, options)
    with progress_display() as progress:
        trained = run.train(order, progress, _report)
    if trained is None:
        return
    outcome = trained.outcome
    emit(
        f"{output}: {method}, trained for {outcome.seconds / 60:.1f} minutes "
        f"on {outcome.tokens_seen} tokens"
    )
    emit(f"Agreement on {outcome.held_out_tokens} held-out tokens: {_listed(outcome.agreement)}")
    emit(f"Its float checkpoint is in {trained.checkpoint}")
    note("Measuring the speed ...")
    emit(_described(run.measure(order, trained)))
    note(f'Try it: edgespec run {shlex.join([bundle, "--draft-head", str(output)])} "Hello"')


def _report(done: float, agreement: dict[str, float]) -> None:
    note(f"{done:.0%} done; held-out agreement: {_listed(agreement)}")


def _listed(agreement: dict[str, float]) -> str:
    return ", ".join(f"{name} {share:.1%}" for name, share in agreement.items())


def _described(comparison: "Comparison | None") -> str:
    if comparison is None:
        return "There is no held-out answer to time; measure the speed with `edgespec bench`."
    before, after, count = comparison.without_head, comparison.with_head, comparison.prompts
    return (
        f"On {counted(count, 'held-out prompt')}, the head takes decoding from "
        f"{before.tokens_per_s:.1f} to {after.tokens_per_s:.1f} tokens/s "
        f"({after.tokens_per_s / before.tokens_per_s:.2f}x), and from "
        f"{before.tokens_per_step:.2f} to {after.tokens_per_step:.2f} tokens per step."
    )
