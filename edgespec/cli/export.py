import contextlib
import shlex
from pathlib import Path
from typing import Annotated

import typer

from edgespec import export_cache, opening
from edgespec.backends.cache import open_backend
from edgespec.backends.select import choose_builder
from edgespec.bundle.reader import Bundle
from edgespec.cli.flags import (
    AdapterFlag,
    BitsFlag,
    LongContextFlag,
    RevisionFlag,
    StoredWeightsFlag,
    resolve_weights,
)
from edgespec.cli.output import emit, note, progress_display
from edgespec.errors import DataError, EdgespecError, OptionError
from edgespec.priming.study import DEFAULT_SECONDS
from edgespec.ranges import check_integer
from edgespec.storage.disk import format_bytes
from edgespec.storage.paths import user_path
from edgespec.storage.text import read_text


def export(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A Hub id, a checkpoint's or an adapter's folder, or a GGUF file.",
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="BUNDLE", help="The folder to write.")
    ],
    weights: StoredWeightsFlag = None,
    bits: BitsFlag = None,
    calibration: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Text like that which the model will read and write."),
    ] = None,
    adapter: AdapterFlag = None,
    revision: RevisionFlag = None,
    long_context: LongContextFlag = False,
    build: Annotated[
        bool, typer.Option(help="Also build it for this machine's GPU, if there is one.")
    ] = True,
    drop_unsupported: Annotated[
        bool,
        typer.Option(
            "--drop-unsupported", help="Do without generation settings that edgespec cannot apply."
        ),
    ] = False,
    prior_seconds: Annotated[
        int,
        typer.Option(
            metavar="S", help="How long the model reads for the drafter's prior; 0 for none."
        ),
    ] = DEFAULT_SECONDS,
) -> None:
    """Turn a Hugging Face checkpoint or a GGUF file into a bundle."""
    weights = resolve_weights(weights, bits)
    check_integer("prior_seconds", prior_seconds, 0, 86_400)
    text = None if calibration is None else _read_calibration(calibration, weights)
    reports: list[str] = []
    with progress_display() as progress:
        manifest = export_cache.export(
            model,
            output,
            weights,
            progress,
            drop_unsupported,
            prior_seconds,
            bits=bits,
            calibration=text,
            long_context=long_context,
            revision=revision,
            adapter=adapter,
            report=reports.append,
        )
    for report in reports:
        emit(report)
    size = sum(record.bytes for record in manifest.files.values())
    quality = manifest.quality
    emit(f"{output}: {manifest.source.model}, {manifest.weights}, {format_bytes(size)}")
    emit(
        f"Against transformers on {quality.tokens} tokens: "
        f"KL divergence {quality.kl_divergence:.2g} nats, "
        f"top-1 agreement {quality.top1_agreement:.1%}"
    )
    if build:
        _build_for_gpu(output)
    note(f'Try it: edgespec run {shlex.quote(str(output))} "Hello"')


def _read_calibration(path: Path, weights: str | None) -> str:
    if weights in ("fp16", "fp32"):
        raise OptionError(f"{weights} weights are not calibrated; leave out --calibration.")
    text = read_text(user_path(path))
    if not text.strip():
        raise DataError(f"{path} is empty; give --calibration a file with some pages of text.")
    return text


def _build_for_gpu(path: Path) -> None:
    """A failure is only a warning, since the bundle is sound and may be meant for another GPU."""
    try:
        builder = choose_builder("auto", opening.resolve_threads(None))
        if builder.name != "cpu":
            bundle = Bundle(path)
            context = opening.resolve_context(None, bundle.manifest)
            with contextlib.closing(open_backend(builder, bundle, context=context)) as engine:
                emit(f"Built for {engine.name} ({engine.hardware}); other devices build their own.")
    except EdgespecError as error:
        note(f"The bundle is complete, but was not built for this machine's GPU. {error}")
