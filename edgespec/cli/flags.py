"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from edgespec.backends.select import BACKENDS
from edgespec.bundle.tensors import WEIGHT_BITS
from edgespec.drafters.select import DEFAULT_DRAFTER, DRAFTERS
from edgespec.errors import OptionError
from edgespec.ranges import check_number

BundleArgument = Annotated[
    Path, typer.Argument(metavar="BUNDLE", help="A folder from `edgespec export`.")
]
ServiceConfigFlag = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Replaces the service's configuration.")
]
WarmPromptsFlag = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="JSON: system prompts and tools to compute at the start."),
]
ServiceEmbeddingsFlag = Annotated[
    Path | None, typer.Option(metavar="BUNDLE", help="A second model, for /v1/embeddings.")
]
_BACKEND = typer.Option(metavar="|".join(BACKENDS), help="What runs the model.")
BackendFlag = Annotated[str, _BACKEND]
OptionalBackendFlag = Annotated[str | None, _BACKEND]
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
StoredWeightsFlag = Annotated[
    str | None,
    typer.Option(
        metavar="|".join(WEIGHT_BITS),
        help="How the weights are stored. By default int8, or as a quantised model has them.",
    ),
]
BitsFlag = Annotated[
    float | None,
    typer.Option(
        metavar="B",
        help="A size between int4's (4) and int8's (8), spent on the matrices that need it.",
    ),
]
LongContextFlag = Annotated[
    bool, typer.Option("--long-context", help="Use LongRoPE's table for long texts, as in Phi.")
]
AdapterFlag = Annotated[
    str | None, typer.Option(metavar="DIR|HUB_ID", help="A LoRA adapter to merge.")
]
TextOnlyFlag = Annotated[
    bool, typer.Option("--text-only", help="Leave out a vision model's encoder.")
]
RevisionFlag = Annotated[
    str | None, typer.Option(metavar="REV", help="MODEL's branch, tag or commit on the Hub.")
]
DrafterFlag = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help=f"What guesses ahead: {', '.join(DRAFTERS)}. The text is the same, except on "
        f"onnxruntime. Default: {DEFAULT_DRAFTER}.",
    ),
]
ImageDetailFlag = Annotated[
    str | None,
    typer.Option(
        metavar="LEVEL", help="The tokens that a picture gets: low, auto, high or original."
    ),
]
MaxCelsiusFlag = Annotated[
    float | None, typer.Option(metavar="C", help="Slow down as the hottest sensor nears this.")
]
_TREE_SIZE = typer.Option(metavar="N|auto", help="Rows verified per step, 1 to 64.")
TreeSizeFlag = Annotated[str, _TREE_SIZE]
OptionalTreeSizeFlag = Annotated[str | None, _TREE_SIZE]
DenseExpertsFlag = Annotated[
    bool, typer.Option("--dense-experts", help="Compute every expert: slower, with the same text.")
]
DrafterStateFlag = Annotated[
    Path | None, typer.Option(metavar="STATE", help="Start warm, from `edgespec warm`.")
]
DatastoreFlag = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A corpus from `edgespec datastore`.")
]
DraftModelFlag = Annotated[
    str | None, typer.Option(metavar="BUNDLE", help="A small model with the same tokenizer.")
]
DraftHeadFlag = Annotated[
    Path | None,
    typer.Option(
        metavar="HEAD|none",
        help="A trained drafter, from `edgespec train` or `export --for`. "
        "By default the bundle's own, if it has one.",
    ),
]
CactusFlag = Annotated[
    float | None,
    typer.Option(
        metavar="D", help="LOSSY: accept more drafts, within this KL divergence per token."
    ),
]
QUESTIONS_HELP = (
    "Spec-Bench's file, JSON Lines, or a prompt per line. Default: a small built-in set."
)


def parse_tree_size(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def check_weights(weights: str) -> None:
    if weights not in WEIGHT_BITS:
        raise OptionError(
            f"There is no weight format {weights!r}; choose from {', '.join(WEIGHT_BITS)}."
        )


def resolve_weights(weights: str | None, bits: float | None) -> str | None:
    """Below 8 bits a bundle counts as int4, since it has such matrices."""
    if weights is not None:
        check_weights(weights)
    if bits is None:
        return weights
    implied = "int4" if check_number("bits", bits, 4, 8) < 8 else "int8"
    if weights not in (None, "int4", implied):
        raise OptionError(f"--bits {bits:g} mixes int4 and int8; leave out --weights {weights}.")
    return implied
