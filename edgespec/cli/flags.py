"""Flags that several commands share."""

from typing import Annotated

import typer

from edgespec.backends.select import BACKENDS
from edgespec.bundle.tensors import WEIGHT_BITS
from edgespec.errors import OptionError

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
WeightsFlag = Annotated[
    str, typer.Option(metavar="|".join(WEIGHT_BITS), help="How the weights are stored.")
]


def check_weights(weights: str) -> None:
    if weights not in WEIGHT_BITS:
        raise OptionError(
            f"There is no weight format {weights!r}; choose from {', '.join(WEIGHT_BITS)}."
        )
