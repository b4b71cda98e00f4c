import contextlib
from typing import Annotated

import typer

from edgespec.backends.select import choose_builder
from edgespec.bundle.embedding_bundle import EmbeddingBundle, is_embedding_bundle
from edgespec.bundle.own_head import chosen_head
from edgespec.bundle.reader import Bundle
from edgespec.cli.flags import BackendFlag, BundleArgument, ContextFlag, DraftHeadFlag, ThreadsFlag
from edgespec.cli.output import emit
from edgespec.decoding.row_costs import row_costs
from edgespec.embeddings.embedder import open_embedder
from edgespec.load_options import LoadOptions
from edgespec.opening import open_model, resolve_threads


def build(
    bundle: BundleArgument,
    backend: BackendFlag = "auto",
    threads: ThreadsFlag = None,
    context: ContextFlag = None,
    draft_head: DraftHeadFlag = None,
    force: Annotated[
        bool, typer.Option("--force", help="Build and measure again, even if cached.")
    ] = False,
) -> None:
    """Check a bundle and prepare it for this device. `run` does so at first use."""
    if is_embedding_bundle(bundle):
        builder = choose_builder(backend, resolve_threads(threads))
        with open_embedder(builder, EmbeddingBundle(bundle, recheck=True), rebuild=force) as built:
            emit(f"{bundle} is built for {built.backend}, and reproduces its reference values.")
        return
    draft_head = chosen_head(draft_head, bundle)
    options = LoadOptions(
        backend=backend, threads=threads, context=context, draft_head=draft_head, rebuild=force
    )
    model = open_model(Bundle(bundle, recheck=True).path, options)
    with contextlib.closing(model.backend) as engine, contextlib.ExitStack() as programs:
        if model.open_head:
            model.open_head(programs)
        if model.open_images:
            model.open_images(programs)
        costs = row_costs(engine, model.manifest.known_answer.prompt)
    emit(
        f"{bundle} is built for {engine.name} ({engine.hardware}), "
        f"and reproduces the reference logits stored in the bundle."
    )
    listed = ", ".join(f"{rows}: {cost:.2f}" for rows, cost in costs.items())
    emit(f"Relative cost of a step by its rows: {listed}")
