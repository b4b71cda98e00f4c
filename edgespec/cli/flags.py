"""Flags that several commands share."""

from typing import Annotated

import typer

from edgespec.backends.select import BACKENDS

BackendFlag = Annotated[str, typer.Option(metavar="|".join(BACKENDS), help="What runs the model.")]
ThreadsFlag = Annotated[
    int | None, typer.Option(metavar="N", help="CPU threads. Default: the cores available.")
]
ContextFlag = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        help="Tokens of prompt and answer together. Default: 4096, or the model's limit if lower.",
    ),
]
