"""The report of `edgespec info`, for people."""

from edgespec.bundle.manifest import Sizes, Source
from edgespec.cli.output import table
from edgespec.sizing.boards import SYSTEM_BYTES, BoardFit
from edgespec.sizing.contents import Contents, Format
from edgespec.sizing.embeddings import EmbeddingReport
from edgespec.sizing.report import Report
from edgespec.storage.disk import format_bytes


def as_text(report: Report) -> str:
    facts = _model_facts(report) | (_bundle_facts(report.bundle) if report.bundle else {})
    return "\n\n".join([_lines(facts), _formats(report.formats), _memory(report), _boards(report)])


def embeddings_as_text(report: EmbeddingReport) -> str:
    pooling, quality = report.pooling, report.quality
    steps = [" and ".join(pooling.modes), *["a dense layer"] * len(pooling.dense)]
    facts = _identity(report.source, report.sizes) | {
        "Weights": report.weights,
        "Embeddings": f"{pooling.dimensions} dimensions, by {', '.join(steps)}"
        + ", normalised" * pooling.normalise,
        "Prompts": ", ".join(f"{name} {text!r}" for name, text in report.prompts.items()) or "none",
        "Exported by": report.exported_by,
        "Files": _files(report.files),
        "Quality": f"cosine {quality.mean_cosine:.5f} on average and at least "
        f"{quality.least_cosine:.5f}, against transformers on {quality.texts} texts",
        "Memory": f"adds about {format_bytes(report.memory_bytes)} on the CPU, or "
        f"{format_bytes(report.gpu_memory_bytes)} on a GPU",
    }
    return _lines(facts)


def _lines(facts: dict[str, str]) -> str:
    width = max(map(len, facts))
    return "\n".join(f"{name:{width}}  {fact}" for name, fact in facts.items())


def _files(sizes: dict[str, int]) -> str:
    return ", ".join(f"{name} {format_bytes(size)}" for name, size in sizes.items())


def _model_facts(report: Report) -> dict[str, str]:
    weights = f"{report.weights}, {_bits(report.formats)} bits per weight"
    facts = _identity(report.source, report.sizes) | {"Weights": weights}
    if vision := report.vision:
        tokens = ", ".join(f"{detail} {count}" for detail, count in vision.image_tokens.items())
        facts["Vision"] = f"{vision.parameters:,} parameters more, {vision.weights}"
        facts["Image tokens"] = f"of a 640x480 frame, by detail: {tokens}"
    return facts


def _identity(source: Source, sizes: Sizes) -> dict[str, str]:
    return {
        "Model": source.model + (f", revision {source.revision}" if source.revision else ""),
        "Family": source.family,
        "Sizes": f"{sizes.parameters:,} parameters, {sizes.layers} layers of width "
        f"{sizes.hidden_size}, vocabulary {sizes.vocab_size}, context up to {sizes.max_context}",
    }


def _bundle_facts(bundle: Contents) -> dict[str, str]:
    quality = bundle.quality
    defaults = [f"{name} {value:g}" for name, value in vars(bundle.sampling).items()]
    if bundle.answer:
        defaults += [f"{name} {value}" for name, value in vars(bundle.answer).items() if value]
    template = "yes" if bundle.has_chat_template else "no"
    return {
        "Exported by": bundle.exported_by,
        "Files": _files(bundle.files),
        "Prior": "yes" if bundle.has_prior else "no",
        "Chat template": template + (", and one for tools" if bundle.has_tool_template else ""),
        "Quality": f"KL divergence {quality.kl_divergence:.2g} nats, top-1 agreement "
        f"{quality.top1_agreement:.1%}, against transformers on {quality.tokens} tokens",
        "Defaults": ", ".join(defaults),
    }


def _bits(formats: list[Format]) -> str:
    return f"{8 * sum(f.bytes for f in formats) / sum(f.parameters for f in formats):.2f}"


def _formats(formats: list[Format]) -> str:
    rows = [["Format", "Matrices", "Parameters", "Size", "Bits"]]
    for each in formats:
        name = each.format + (f", groups of {each.group_size}" if each.group_size else "")
        size = format_bytes(each.bytes)
        rows.append([name, str(each.matrices), f"{each.parameters:,}", size, _bits([each])])
    return table(rows, "<>>>>")


def _memory(report: Report) -> str:
    memory = report.memory
    parts = {
        "weights": memory.weights_bytes,
        "KV cache": memory.kv_cache_bytes,
        "working memory": memory.working_bytes,
        "process": memory.process_bytes,
    } | ({"vision": memory.vision_bytes} if report.vision else {})
    return (
        f"Peak memory here ({report.backend}) with a context of {report.context}: about "
        f"{format_bytes(memory.memory_bytes)}\n  = "
        + " + ".join(f"{name} {format_bytes(size)}" for name, size in parts.items())
    )


def _boards(report: Report) -> str:
    def row(fit: BoardFit) -> list[str]:
        return [
            fit.board + (" (this one)" if fit.is_this_machine else ""),
            "yes" if fit.fits else "no",
            format_bytes(fit.memory_bytes),
            format_bytes(fit.usable_bytes),
            f"{fit.bandwidth_bytes_per_s / 1e9:.0f}",
            f"{fit.max_tokens_per_s:.1f}",
            f"{fit.max_tokens_per_s_at_full_context:.1f}",
        ]

    header = ["Jetson", "Fits", "Needs", "Usable", "GB/s", "Most tokens/s", "At full context"]
    return (
        f"{table([header, *map(row, report.boards)], '<<>>>>>')}\n"
        f"Estimates for the GPU, with {format_bytes(SYSTEM_BYTES)} left to the system. The speeds "
        f"are upper bounds for plain\ndecoding, not measurements: each token reads "
        f"{format_bytes(report.weight_bytes_per_step)} of weights. A drafter can exceed them."
    )
