import contextlib
from typing import Annotated

import typer

from edgespec.backends.cache import open_backend
from edgespec.backends.select import choose_builder
from edgespec.bundle.reader import Bundle
from edgespec.cli.flags import BackendFlag, BundleArgument, ContextFlag, ThreadsFlag
from edgespec.cli.output import emit
from edgespec.decoding.row_costs import row_costs
from edgespec.load_options import check_context
from edgespec.opening import resolve_context, resolve_threads


def build(
    bundle: BundleArgument,
    backend: BackendFlag = "auto",
    threads: ThreadsFlag = None,
    context: ContextFlag = None,
    force: Annotated[
        bool, typer.Option("--force", help="Build and measure again, even if cached.")
    ] = False,
) -> None:
    """Check a bundle and prepare it for this device. `run` does so at first use."""
    builder = choose_builder(backend, resolve_threads(threads))
    context = check_context(context)
    opened = Bundle(bundle, recheck=True)
    context = resolve_context(context, opened.manifest)
    engine = open_backend(builder, opened, context=context, rebuild=force)
    with contextlib.closing(engine):
        costs = row_costs(engine, opened.manifest.known_answer.prompt)
    emit(
        f"{bundle} is built for {engine.name} ({engine.hardware}), "
        f"and reproduces the reference logits stored in the bundle."
    )
    listed = ", ".join(f"{rows}: {cost:.2f}" for rows, cost in costs.items())
    emit(f"Relative cost of a step by its rows: {listed}")
