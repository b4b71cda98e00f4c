from pathlib import Path
from typing import Annotated

import typer

from edgespec.cli.flags import (
    BundleArgument,
    DraftHeadFlag,
    ServiceConfigFlag,
    ServiceEmbeddingsFlag,
    WarmPromptsFlag,
)
from edgespec.cli.output import emit


def kit(
    bundle: BundleArgument,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="A new folder.")],
    jetpack: Annotated[str, typer.Option(metavar="VERSION", help="The board's, such as 6.2 or 7.")],
    config: ServiceConfigFlag = None,
    draft_head: DraftHeadFlag = None,
    embedding_bundle: ServiceEmbeddingsFlag = None,
    warm_prompts: WarmPromptsFlag = None,
    source: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="edgespec's clone. Default: where it was installed from."),
    ] = None,
) -> None:
    """Gather all that a Jetson without a network needs to install the service."""
    from edgespec.service.kit import make_kit

    make_kit(bundle, output, jetpack, source, config, draft_head, embedding_bundle, warm_prompts)
    emit(f"Copy {output} to the board, and there run `sudo ./install.sh` in it.")
