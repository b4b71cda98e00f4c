"""The steps of an export. The bundle appears only when it is whole and has been checked."""

import dataclasses
import functools
import importlib.metadata
from collections.abc import Callable
from pathlib import Path

from edgespec.bundle import manifest as names
from edgespec.bundle.known_answer import record_known_answer
from edgespec.bundle.manifest import FileRecord, Manifest
from edgespec.bundle.onnx_graph import format_version_of, read_graph, write_graph
from edgespec.bundle.reference import run_graph
from edgespec.bundle.replacing import OTHER_OUTPUT, check_replaceable
from edgespec.bundle.tensors import WeightFile
from edgespec.device.host import require_memory
from edgespec.errors import ExportError
from edgespec.storage.atomic import replacing_folder
from edgespec.storage.disk import require_disk, sha256_of
from edgespec.storage.paths import user_path
from edgespec.tree import MAX_CHUNK_ROWS
from edgespec_export.allocation import budget_bytes, check_improvable
from edgespec_export.blocks.rope import mention_long_table
from edgespec_export.copying import CopyPlan
from edgespec_export.description import describe
from edgespec_export.original import OriginalModel, quiet_transformers
from edgespec_export.quality import check_quality, compare
from edgespec_export.refusals import Spelling
from edgespec_export.report import describe_outcomes
from edgespec_export.sample_texts import SampleTexts
from edgespec_export.sources.folding import FoldedSource
from edgespec_export.survey import check_tensors
from edgespec_export.vision.decoder import add_image_inputs, row_of_embedding
from edgespec_export.vision.export import find_tower, write_encoder
from edgespec_export.weights import Progress, WeightExport


@quiet_transformers()
def export_bundle(
    model: str,
    output: Path,
    weights: str | None = None,
    progress: Progress = lambda *_: None,
    drop_unsupported: bool = False,
    add_files: Callable[[Path, Manifest], None] = lambda *_: None,
    *,
    long_context: bool = False,
    bits: float | None = None,
    calibration: str | None = None,
    revision: str | None = None,
    adapter: str | None = None,
    text_only: bool = False,
    report: Callable[[str], None] = lambda _: None,
) -> Manifest:
    """`progress` gets a stage's name, the work done and its total, which is 0 if unknown.

    `add_files` gets the checked bundle's folder, before its files are listed. `report` gets what
    became of a quantised checkpoint's matrices, which are copied unless `weights` says otherwise.
    `bits` is a budget for int4, and `calibration` a text.
    """
    output = user_path(output).resolve()
    check_replaceable(output, "bundle")
    progress(f"Reading {model}", 0, 0)
    known = describe(model, revision, adapter, long_context)
    source, family, config = known.source, known.family, known.config
    tokenizer, vocab_size = known.tokenizer, known.vocab_size
    generation = source.generation(drop_unsupported)
    sampling, end_ids = generation.sampling(), generation.end_ids(config, tokenizer.original)
    answer_defaults = generation.answer_defaults(vocab_size)

    tower = None if text_only else find_tower(source, tokenizer.original, vocab_size)

    as_stored = source.open_weights(config)
    blueprint = family.blueprint(config, vocab_size, as_stored)
    blueprint.skipped |= as_stored.spare
    if tower:
        add_image_inputs(blueprint, tower)
    with source.in_own_words():
        check_tensors(blueprint, as_stored.shapes, Spelling(family.spellings))
    checkpoint = FoldedSource(as_stored, config, family.folds)
    plan = CopyPlan(blueprint, checkpoint, weights)
    weights = plan.weights
    size = blueprint.bytes(plan.schemes) if bits is None else budget_bytes(blueprint, bits)
    if bits is not None:
        check_improvable(model, plan.copied)
    if calibration is not None and not (plan.to_int4 or plan.smooth_groups()):
        raise ExportError(
            f"{model} is quantised already, so no text would change its weights; "
            "leave out --calibration."
        )

    texts = SampleTexts(tokenizer.original, vocab_size, blueprint, calibration)
    original = functools.partial(OriginalModel, family.load_original, config)
    export = WeightExport(
        blueprint, checkpoint, plan, lambda: original(checkpoint), texts, progress
    )
    require_memory(export.memory_bytes(), "The export's buffers", "export on a larger machine")
    if not long_context:
        mention_long_table(config)

    with replacing_folder(output, OTHER_OUTPUT) as folder:
        require_disk(folder, size + len(tokenizer.definition), OTHER_OUTPUT)
        progress("Running the original in transformers", 0, 0)
        tokens = texts.comparison(MAX_CHUNK_ROWS)
        expected = original(as_stored).logits(tokens)[:, :vocab_size]
        if bits is not None and plan.to_int4:
            export.spend(bits)
        places = export.write(folder / names.WEIGHTS_FILE)
        write_graph(blueprint.graph(places, weights), folder / names.GRAPH_FILE)
        (folder / names.TOKENIZER_FILE).write_text(tokenizer.definition, "utf-8")
        if tokenizer.chat_template is not None:
            (folder / names.TEMPLATE_FILE).write_text(tokenizer.chat_template, "utf-8")
        if tokenizer.tool_template is not None:
            (folder / names.TOOL_TEMPLATE_FILE).write_text(tokenizer.tool_template, "utf-8")

        progress("Comparing the bundle with the original", 0, 0)
        graph = read_graph(folder / names.GRAPH_FILE)
        stored = WeightFile(folder / names.WEIGHTS_FILE)
        logits = run_graph(graph, stored, tokens)
        quality = compare(expected, logits)
        check_quality(quality, weights)
        vision = None
        if tower:
            progress("Writing the vision encoder, and comparing it with the original", 0, 0)
            embedding = row_of_embedding(graph, stored, tower.vision.stand_in)
            vision = write_encoder(tower, source.tensors(), folder, weights, embedding)
        manifest = Manifest(
            exported_by=f"edgespec {importlib.metadata.version('edgespec')}",
            source=known.origin,
            weights=weights,
            sizes=known.sizes(blueprint),
            end_ids=end_ids,
            special_tokens=tokenizer.special_tokens,
            sampling=sampling,
            answer=answer_defaults,
            quality=quality,
            known_answer=record_known_answer(graph, stored, tokens, logits),
            files={},
            scales=blueprint.scales,
            vision=vision,
        )
        add_files(folder, manifest)
        files = {
            path.name: FileRecord(path.stat().st_size, sha256_of(path))
            for path in sorted(folder.iterdir())
        }
        manifest = dataclasses.replace(manifest, files=files)
        (folder / names.MANIFEST_FILE).write_text(manifest.to_json(format_version_of(graph)))
        check_replaceable(output, "bundle")
    if checkpoint.is_quantised:
        report(describe_outcomes(plan.outcomes()))
    return manifest
