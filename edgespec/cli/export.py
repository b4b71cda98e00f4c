import shlex
from pathlib import Path
from typing import Annotated

import typer

from edgespec import loading
from edgespec.cli.flags import WeightsFlag, check_weights
from edgespec.cli.output import emit, note, progress_display
from edgespec.files import format_bytes


def export(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hub id, or a checkpoint's folder.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="BUNDLE", help="The folder to write.")
    ],
    weights: WeightsFlag = "int8",
) -> None:
    """Turn a Hugging Face checkpoint into a bundle."""
    check_weights(weights)
    with progress_display() as progress:
        manifest = loading.export(model, output, weights, progress)
    size = sum(record.bytes for record in manifest.files.values())
    quality = manifest.quality
    emit(f"{output}: {manifest.source.model}, {weights}, {format_bytes(size)}")
    emit(
        f"Against transformers on {quality.tokens} tokens: "
        f"KL divergence {quality.kl_divergence:.2g} nats, "
        f"top-1 agreement {quality.top1_agreement:.1%}"
    )
    note(f'Try it: edgespec run {shlex.quote(str(output))} "Hello"')
