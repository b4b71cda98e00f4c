import contextlib
import dataclasses
import functools
import json
from typing import TYPE_CHECKING, Annotated

import typer

from edgespec.backends.cache import open_backend
from edgespec.backends.select import require_tunable
from edgespec.bundle.reader import Bundle
from edgespec.cli.flags import BackendFlag, BundleArgument, ContextFlag
from edgespec.cli.output import emit, progress_display
from edgespec.decoding.row_costs import row_costs
from edgespec.load_options import check_context
from edgespec.opening import resolve_context
from edgespec.ranges import check_number
from edgespec.tree import MAX_CHUNK_ROWS

if TYPE_CHECKING:
    from edgespec.tuner.run import Outcome


def tune(
    bundle: BundleArgument,
    backend: BackendFlag = "auto",
    context: ContextFlag = None,
    seconds: Annotated[
        float,
        typer.Option(metavar="S", help="For the timing. More tells smaller gains from noise."),
    ] = 90,
    splits: Annotated[
        bool,
        typer.Option(
            "--splits", help="Also tune how sums are split. That can change a seed's text, once."
        ),
    ] = False,
    reset: Annotated[bool, typer.Option("--reset", help="Go back to the defaults.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")] = False,
) -> None:
    """Find the fastest GPU launches for a bundle on this device. Later runs use them."""
    from edgespec.tuner.run import tune_bundle, tuning_path

    context, seconds = check_context(context), check_number("seconds", seconds, 0, 3600)
    opened = Bundle(bundle)
    if reset:
        tuning_path(opened).unlink(missing_ok=True)
        emit(f"{bundle} uses the default launches again.")
        return
    builder, context = require_tunable(backend), resolve_context(context, opened.manifest)
    with progress_display() as show:
        outcome = tune_bundle(opened, context, functools.partial(show, "Tuning"), seconds, splits)
    with contextlib.closing(open_backend(builder, opened, context=context)) as engine:
        costs = row_costs(engine, opened.manifest.known_answer.prompt)
    if as_json:
        emit(json.dumps(dataclasses.asdict(outcome) | {"row_costs": costs}))
        return
    emit(f"{bundle} is tuned for {engine.hardware}.\n{_table(outcome)}")
    listed = ", ".join(f"{rows}: {cost:.2f}" for rows, cost in costs.items())
    emit(f"Relative cost of a step by its rows: {listed}")


def _table(outcome: "Outcome") -> str:
    default, tuned = outcome.default, outcome.tuned
    lines = ["  rows  default ms  tuned ms  changed"]
    for gain in outcome.gains:
        before = default.steps.get(gain.rows)
        changes = _changes(before, tuned.steps[gain.rows]) if before else "a graph of its own"
        rows = "prompt" if gain.rows == MAX_CHUNK_ROWS else gain.rows
        lines.append(f"{rows:>6} {gain.default_ms:11.3f} {gain.tuned_ms:9.3f}  {changes}".rstrip())
    if changes := _changes(default, dataclasses.replace(tuned, steps=default.steps)):
        lines.append(f"For all: {changes}")
    return "\n".join(lines)


def _changes(before: object, after: object) -> str:
    return ", ".join(f"{k} {v}" for k, v in vars(after).items() if v != vars(before)[k])
