import contextlib
import re
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from edgespec import export_cache, opening
from edgespec.backends.cache import open_backend
from edgespec.backends.select import choose_builder
from edgespec.bundle.head_manifest import HeadManifest
from edgespec.bundle.own_head import HEAD_FOLDER
from edgespec.bundle.reader import Bundle
from edgespec.bundle.reading import Reading
from edgespec.cli.flags import (
    AdapterFlag,
    BitsFlag,
    LongContextFlag,
    RevisionFlag,
    StoredWeightsFlag,
    TextOnlyFlag,
    resolve_weights,
)
from edgespec.cli.output import emit, note, progress_display
from edgespec.errors import DataError, EdgespecError, OptionError
from edgespec.head_import import add_own_head, import_head
from edgespec.priming.study import DEFAULT_SECONDS
from edgespec.ranges import check_integer, check_number
from edgespec.storage.disk import format_bytes
from edgespec.storage.paths import user_path
from edgespec.storage.text import read_text

_ONLY_FOR_MODELS = (
    *("bits", "calibration", "adapter", "long_context", "text_only"),
    *("build", "drop_unsupported", "mtp", "prior_seconds"),
)
_NOT_FOR_EMBEDDINGS = ("bits", "adapter", "long_context", "drop_unsupported", "prior_seconds")
_ONLY_FOR_HEADS = ("taps", "norm_output", "rope_base", "original", "trust")


def _head_option(flag: str, metavar: str | None, help_: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=help_, rich_help_panel="Draft heads")


def export(
    context: typer.Context,
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A Hub id, a checkpoint's or an adapter's folder, or a GGUF file. "
            "With --for, a draft head's checkpoint.",
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="BUNDLE|HEAD", help="The folder to write.")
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
    text_only: TextOnlyFlag = False,
    build: Annotated[
        bool, typer.Option(help="Also build it for this machine's GPU, if there is one.")
    ] = True,
    drop_unsupported: Annotated[
        bool,
        typer.Option(
            "--drop-unsupported", help="Do without generation settings that edgespec cannot apply."
        ),
    ] = False,
    mtp: Annotated[
        bool, typer.Option(help="Store the checkpoint's MTP head with it, if there is one.")
    ] = True,
    prior_seconds: Annotated[
        int,
        typer.Option(
            metavar="S", help="How long the model reads for the drafter's prior; 0 for none."
        ),
    ] = DEFAULT_SECONDS,
    target: Annotated[
        str | None,
        _head_option(
            "--for", "BUNDLE", "MODEL is a draft head for this bundle, whose weight format it gets."
        ),
    ] = None,
    taps: Annotated[
        str | None,
        _head_option(
            "--taps",
            "N,N,...",
            "The layers, from 0, whose inputs the head reads. For Kangaroo and CATS, their exits.",
        ),
    ] = None,
    norm_output: Annotated[
        bool | None,
        _head_option(
            "--norm-output/--no-norm-output", None, "Whether EAGLE-3 or MTP reads normed states."
        ),
    ] = None,
    rope_base: Annotated[
        float | None, _head_option("--rope-base", "B", "The RoPE base that it was trained with.")
    ] = None,
    original: Annotated[
        str | None,
        _head_option(
            "--original", "MODEL", "The bundle's checkpoint, if DFlash's mask token needs it."
        ),
    ] = None,
    trust: Annotated[
        bool,
        _head_option("--trust", None, "Try no other reading, and keep a head that agrees poorly."),
    ] = False,
) -> None:
    """Turn a checkpoint or a GGUF file into a bundle, or with --for into a draft head."""
    _check_flags(context, is_head=target is not None)
    if target is not None:
        overrides = Reading(
            None if taps is None else _parse_taps(taps),
            norm_output,
            None if rope_base is None else check_number("rope_base", rope_base, 2, 1e12),
        )
        options = {"revision": revision, "original": original, "trusted": trust}
        weights = resolve_weights(weights, None)
        _import_head(model, target, output, weights=weights, overrides=overrides, **options)
        return
    weights = resolve_weights(weights, bits)
    check_integer("prior_seconds", prior_seconds, 0, 86_400)
    text = None if calibration is None else _read_calibration(calibration, weights)
    if export_cache.is_embedding_model(model, revision):
        _refuse_flags(context, _NOT_FOR_EMBEDDINGS, "is not for an embedding model; leave it out")
        _export_embeddings(model, output, weights=weights, calibration=text, revision=revision)
        return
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
            text_only=text_only,
            report=reports.append,
        )
        findings: list[str] = []
        bundle = Bundle(user_path(output), reads_weights=False)
        head = mtp and add_own_head(model, bundle, progress=progress, report=findings.append)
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
    if manifest.vision:
        emit(f"Its vision encoder, on a test card: relative error {manifest.vision.error:.2g}")
    if head:
        _describe_head(output / HEAD_FOLDER, head, findings)
    if build:
        _build_for_gpu(output)
    question = '"What is this?" --image FILE' if manifest.vision else '"Hello"'
    note(f"Try it: edgespec run {shlex.quote(str(output))} {question}")


def _check_flags(context: typer.Context, is_head: bool) -> None:
    if is_head:
        problem = "is for exporting a model, and not a draft head; leave it out"
        _refuse_flags(context, _ONLY_FOR_MODELS, problem)
    else:
        problem = "is for a draft head; add --for BUNDLE, or leave it out"
        _refuse_flags(context, _ONLY_FOR_HEADS, problem)


def _refuse_flags(context: typer.Context, names: tuple[str, ...], problem: str) -> None:
    for name in names:
        source = context.get_parameter_source(name)
        if source and source.name == "COMMANDLINE":
            flag = f"--{'no-' * (context.params[name] is False)}{name.replace('_', '-')}"
            raise OptionError(f"{flag} {problem}.")


def _export_embeddings(model: str, output: Path, **options: Any) -> None:
    with progress_display() as progress:
        manifest = export_cache.export_embeddings(model, output, progress=progress, **options)
    size, quality = sum(record.bytes for record in manifest.files.values()), manifest.quality
    emit(
        f"{output}: {manifest.source.model}, {manifest.weights}, {format_bytes(size)}, "
        f"{manifest.pooling.dimensions} dimensions, up to {manifest.sizes.max_context} tokens"
    )
    emit(
        f"Against transformers on {quality.texts} texts: cosine {quality.mean_cosine:.5f} "
        f"on average, and at least {quality.least_cosine:.5f}"
    )
    note(f"Try it: edgespec serve BUNDLE --embedding-bundle {shlex.quote(str(output))}")


def _parse_taps(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r" *[0-9]{1,4} *(, *[0-9]{1,4} *)*", text):
        raise OptionError(f"--taps is {text!r}; give layers' numbers with commas, as in 2,15,27.")
    return tuple(map(int, text.split(",")))


def _import_head(checkpoint: str, bundle: str, output: Path, **options: Any) -> None:
    reports: list[str] = []
    with progress_display() as progress:
        manifest = import_head(
            checkpoint, bundle, output, progress=progress, report=reports.append, **options
        )
    _describe_head(output, manifest, reports)
    paths = f"{shlex.quote(bundle)} --draft-head {shlex.quote(str(output))}"
    note(f'Try it: edgespec run {paths} "Hello"')


def _describe_head(output: Path, manifest: HeadManifest, findings: list[str]) -> None:
    size = format_bytes(sum(record.bytes for record in manifest.files.values()))
    emit(f"{output}: {manifest.source} for {manifest.target.model}, {manifest.weights}, {size}")
    for line in findings:
        emit(line)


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
