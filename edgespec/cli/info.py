import dataclasses
import json
from typing import Annotated

import typer

from edgespec import export_cache
from edgespec.bundle.embedding_bundle import EmbeddingBundle, is_embedding_bundle
from edgespec.bundle.head_bundle import HeadBundle
from edgespec.bundle.own_head import chosen_head
from edgespec.bundle.reader import Bundle
from edgespec.cli.flags import (
    AdapterFlag,
    BitsFlag,
    ContextFlag,
    DraftHeadFlag,
    LongContextFlag,
    RevisionFlag,
    StoredWeightsFlag,
    TextOnlyFlag,
    resolve_weights,
)
from edgespec.cli.output import emit
from edgespec.device.board import JETSONS
from edgespec.errors import OptionError
from edgespec.load_options import check_context
from edgespec.storage.paths import user_path


def info(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL|BUNDLE", help="What `edgespec export` takes, or what it wrote."
        ),
    ],
    weights: StoredWeightsFlag = None,
    bits: BitsFlag = None,
    adapter: AdapterFlag = None,
    revision: RevisionFlag = None,
    long_context: LongContextFlag = False,
    text_only: TextOnlyFlag = False,
    context: ContextFlag = None,
    draft_head: DraftHeadFlag = None,
    board: Annotated[
        str | None, typer.Option(metavar="B", help=f"Only this Jetson: {', '.join(JETSONS)}.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")] = False,
) -> None:
    """Say how much memory a model needs, and which Jetsons it fits. Downloads no weights."""
    # Other commands need not load the GPU backend.
    from edgespec.cli.info_text import as_text, embeddings_as_text
    from edgespec.sizing.boards import named_jetson
    from edgespec.sizing.embeddings import report_on_embeddings
    from edgespec.sizing.report import report_on, report_on_bundle

    weights = resolve_weights(weights, bits)
    context, jetson = check_context(context), None if board is None else named_jetson(board)
    path = user_path(model)
    options = {"bits": bits, "adapter": adapter, "revision": revision, "long_context": long_context}
    options |= {"text_only": text_only}
    if is_embedding_bundle(path):
        others = {"weights": weights, "context": context, "draft_head": draft_head, "board": board}
        for flag in (flag for flag, value in (options | others).items() if value):
            raise OptionError(
                f"--{flag.replace('_', '-')} is not for an embedding bundle; leave it out."
            )
        facts = report_on_embeddings(EmbeddingBundle(path, reads_weights=False))
        emit(json.dumps(dataclasses.asdict(facts)) if as_json else embeddings_as_text(facts))
        return
    if export_cache.is_repository(model) or export_cache.is_exportable(path):
        if chosen_head(draft_head, path):
            raise OptionError(f"A draft head is sized with a bundle; export {model} first.")
        outline = export_cache.outline(model, weights, **options)
        report = report_on(outline, context, jetson)
    else:
        bundle = Bundle(path, reads_weights=False)
        for flag, value in (options | {"weights": weights}).items():
            if value:
                raise OptionError(
                    f"{model} is a bundle, which --{flag.replace('_', '-')} cannot change; "
                    f"omit it, or give the model itself, {bundle.manifest.source.model}."
                )
        draft_head = chosen_head(draft_head, path)
        head = HeadBundle(user_path(draft_head), reads_weights=False) if draft_head else None
        report = report_on_bundle(bundle, context, jetson, head)
    fields = dataclasses.asdict(report)
    memory = fields.pop("memory")
    emit(json.dumps(memory | fields) if as_json else as_text(report))
