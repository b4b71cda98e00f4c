"""From a draft head's checkpoint to a head for a bundle. The exporter reads it, and we try it."""

import contextlib
import dataclasses
import importlib.metadata
import logging
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from edgespec.backends.cache import builds_folder
from edgespec.bundle.head_bundle import HeadBundle, target_record
from edgespec.bundle.head_manifest import HeadManifest
from edgespec.bundle.manifest import MANIFEST_FILE, WEIGHTS_FILE, FileRecord
from edgespec.bundle.own_head import HEAD_FOLDER
from edgespec.bundle.reader import Bundle
from edgespec.bundle.reading import Reading
from edgespec.bundle.replacing import OTHER_OUTPUT, check_replaceable
from edgespec.bundle.target import Target
from edgespec.errors import EdgespecError, ExportError
from edgespec.export_cache import require_exporter
from edgespec.heads.agreement import Agreement, Text, measure_agreement
from edgespec.load_options import LoadOptions, Location
from edgespec.opening import open_bundle, open_model, open_tokenizer
from edgespec.priming.dialogues import read_dialogues
from edgespec.priming.study import Progress
from edgespec.storage.atomic import replacing_folder
from edgespec.storage.cache_lock import using_cache
from edgespec.storage.disk import require_disk, sha256_of
from edgespec.storage.hub_names import hub_name
from edgespec.storage.paths import cache_home, user_path

logger = logging.getLogger(__name__)

_CONTEXT = 512
_SCORED_TOKENS = 384
_TOKENS_PER_ANSWER = 64
_LOW_SHARE = 0.25
_NO_OVERRIDES = Reading()
_CAUSES = (
    "it was made for another model or fine-tune, the target's quantiser rotated its residual "
    "stream, or the head reads other layers (--taps)"
)


def import_head(
    checkpoint: str,
    bundle: Location,
    output: Path,
    *,
    weights: str | None = None,
    progress: Progress = lambda *_: None,
    revision: str | None = None,
    overrides: Reading = _NO_OVERRIDES,
    original: str | None = None,
    trusted: bool = False,
    threads: int | None = None,
    report: Callable[[str], None] = lambda _: None,
) -> HeadManifest:
    """The head appears only when it is whole and has been tried.

    A `trusted` checkpoint is read as it says, and is kept however seldom it agrees. `original` is
    the target's checkpoint. `report` gets what was found, a line at a time.
    """
    output = user_path(output).resolve()
    check_replaceable(output, "draft head")
    require_exporter(checkpoint)
    from edgespec_export.heads.export import plan_head

    with using_cache(cache_home()):
        opened = open_bundle(bundle)
        target, weights = Target(opened), weights or opened.manifest.weights
        progress(f"Reading {checkpoint}", 0, 0)
        plan = plan_head(
            checkpoint,
            target,
            weights,
            revision=revision,
            overrides=overrides,
            original=original,
            has_doubts=not trusted,
        )
        stated = next(iter(plan.designs))
        with replacing_folder(output, OTHER_OUTPUT) as folder:
            # The trials pack both the head and its target.
            packed = plan.store.bytes + opened.weights.path.stat().st_size
            require_disk(folder, plan.store.bytes + packed, OTHER_OUTPUT)
            plan.store.write(folder / WEIGHTS_FILE, progress)
            manifest = HeadManifest(
                exported_by=f"edgespec {importlib.metadata.version('edgespec')}",
                source=plan.name,
                weights=weights,
                target=target_record(opened.manifest, open_tokenizer(opened).fingerprint),
                design=plan.designs[stated],
                agreement=0.0,
                files={
                    WEIGHTS_FILE: FileRecord(plan.store.bytes, sha256_of(folder / WEIGHTS_FILE))
                },
            )
            with _trials(opened, folder, threads) as try_out:

                def measure(reading: Reading) -> Agreement:
                    progress(f"Trying it with {reading}", 0, 0)
                    return try_out(dataclasses.replace(manifest, design=plan.designs[reading]))

                best, tried = choose_reading(plan.designs, measure)
            if not trusted:
                _refuse_near_chance(plan.name, target.name, tried[best])
            design, share = plan.designs[best], tried[best].share
            manifest = dataclasses.replace(manifest, design=design, agreement=share)
            (folder / MANIFEST_FILE).write_text(manifest.to_json())
            check_replaceable(output, "draft head")
    for line in (*_findings(plan.layout, stated, best, tried), *plan.notes):
        report(line)
    return manifest


def add_own_head(model: str, bundle: Bundle, **options: Any) -> HeadManifest | None:
    """Puts the model's MTP head into its bundle's folder, if it has one that guesses well."""
    source = bundle.manifest.source
    if not source.family.startswith("qwen3_5"):
        return None
    revision = source.revision if hub_name(model) else None
    try:
        require_exporter(model)
        from edgespec_export.heads.export import has_own_head

        if has_own_head(model, revision):
            output = bundle.path / HEAD_FOLDER
            return import_head(model, bundle.path, output, revision=revision, **options)
    except EdgespecError as error:
        logger.warning("The bundle is complete, but lacks the model's MTP head. %s", error)
    return None


def choose_reading(
    readings: Collection[Reading], measure: Callable[[Reading], Agreement]
) -> tuple[Reading, dict[Reading, Agreement]]:
    """One fact after another. The first reading is the stated one, and yields only to evidence."""
    best = next(iter(readings))
    tried = {best: measure(best)}
    for fact in dataclasses.fields(Reading):
        for value in dict.fromkeys(getattr(reading, fact.name) for reading in readings):
            other = dataclasses.replace(best, **{fact.name: value})
            if other not in tried:
                tried[other] = measure(other)
                best = other if tried[other].beats(tried[best]) else best
    return best, tried


@contextlib.contextmanager
def _trials(
    bundle: Bundle, folder: Path, threads: int | None
) -> Iterator[Callable[[HeadManifest], Agreement]]:
    """On the CPU, which needs no compiling, and with a cache that goes when they end."""
    context = min(_CONTEXT, bundle.manifest.sizes.max_context)
    texts = list(_texts(bundle, context))

    def try_out(manifest: HeadManifest) -> Agreement:
        (folder / MANIFEST_FILE).write_text(manifest.to_json())
        with contextlib.ExitStack() as closing:
            model = open_model(bundle.path, options, head=HeadBundle(folder, cache=options.cache))
            closing.callback(model.backend.close)
            assert model.open_head
            agreement = measure_agreement(model.backend, model.open_head(closing), texts)
        for build in builds_folder(bundle.id, options.cache).glob("*-head-*"):
            shutil.rmtree(build)
        return agreement

    # "Building, once" would be said of every trial.
    builds = logging.getLogger("edgespec.backends.cache")
    with tempfile.TemporaryDirectory(dir=folder) as scratch, contextlib.ExitStack() as restoring:
        restoring.callback(builds.setLevel, builds.level)
        builds.setLevel(logging.WARNING)
        options = LoadOptions(backend="cpu", threads=threads, context=context, cache=Path(scratch))
        yield try_out


def _texts(bundle: Bundle, context: int) -> Iterator[Text]:
    scored = 0
    for dialogue in read_dialogues(bundle.path, bundle.manifest, context):
        # A prompt that fills a short context would leave nothing to score.
        prompt = min(dialogue.prompt_tokens, max(context // 2, 1))
        tokens = dialogue.tokens[: prompt + _TOKENS_PER_ANSWER + 1]
        yield tokens, prompt
        scored += len(tokens) - prompt - 1
        if scored >= _SCORED_TOKENS:
            return


def _refuse_near_chance(head: str, target: str, best: Agreement) -> None:
    if best.is_near_chance:
        raise ExportError(
            f"The first guess of {head} agrees with {target} on {best.share:.1%} of "
            f"tokens, which is near chance ({best.chance:.1%}), so probably {_CAUSES}; give its "
            "own target's bundle, make a head with `edgespec train`, or add --trust to keep it."
        )


def _findings(
    layout: str, stated: Reading, best: Reading, tried: dict[Reading, Agreement]
) -> Iterator[str]:
    yield f"Read as {layout}, with {best}"
    yield f"Its first guess agrees with the target on {tried[best]}"
    if best != stated:
        yield f"That beat what the checkpoint implies, {stated}: {tried[stated]}"
    for reading, agreement in tried.items():
        if reading not in (best, stated):
            yield f"Not clearly better with {reading}: {agreement}"
    if tried[best].share < _LOW_SHARE:
        yield f"That is low. Unless its training was short, {_CAUSES}."
