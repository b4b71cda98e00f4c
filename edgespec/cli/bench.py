import contextlib
import hashlib
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from edgespec.bench.methods import LocalMethod, MemoryMeter, Method
from edgespec.bench.questions import read_questions, select
from edgespec.bundle.manifest import SamplingDefaults
from edgespec.cli import flags
from edgespec.cli.output import emit, note, progress_display
from edgespec.decoding.options import GenerationKeywords, resolve_options
from edgespec.device.host import device_name
from edgespec.device.monitor import Monitor
from edgespec.drafters.select import DRAFTERS
from edgespec.model_factory import DrafterFiles, ModelFactory, fixed_tree_size
from edgespec.opening import open_bundle, open_model
from edgespec.ranges import check_integer
from edgespec.storage.disk import sha256_of
from edgespec.storage.paths import user_path


def bench(
    bundle: Annotated[str, typer.Argument(metavar="BUNDLE", help="A bundle, or a model.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="A new folder, or one to resume.")
    ],
    questions: Annotated[
        Path | None, typer.Option(metavar="FILE", help=flags.QUESTIONS_HELP)
    ] = None,
    drafters: Annotated[
        str | None,
        typer.Option(metavar="A,B", help="NAME, or NAME@ROWS. Default: all that can run."),
    ] = None,
    per_task: Annotated[
        int | None, typer.Option(metavar="N", help="Ask N evenly spaced questions of each task.")
    ] = None,
    turns: Annotated[
        int | None, typer.Option(metavar="N", help="Ask only the first N turns of a question.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(metavar="N", help="New tokens per turn.")] = 1024,
    repeats: Annotated[int, typer.Option(metavar="N", help="Runs, each from a fresh start.")] = 1,
    temperature: Annotated[float, typer.Option(metavar="T", help="0 is greedy.")] = 0.0,
    seed: Annotated[int, typer.Option(metavar="S", help="Of the first repeat.")] = 0,
    against: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help="An OpenAI-compatible server to compare. Repeatable."),
    ] = None,
    against_model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Its model. Default: the first it lists.")
    ] = None,
    backend: flags.BackendFlag = "auto",
    threads: flags.ThreadsFlag = None,
    context: flags.ContextFlag = None,
    tree_size: flags.TreeSizeFlag = "auto",
    drafter_state: flags.DrafterStateFlag = None,
    datastore: flags.DatastoreFlag = None,
    draft_model: flags.DraftModelFlag = None,
    cactus_delta: flags.CactusFlag = None,
) -> None:
    """Compare drafters with plain decoding, on this machine and your prompts."""
    # Imported here, so that no other command waits for them and for an HTTP client.
    from edgespec.bench import page, tables
    from edgespec.bench.client import ServerMethod, base_url
    from edgespec.bench.journal import Journal
    from edgespec.bench.report import write_report
    from edgespec.bench.runner import Runner

    for name, count in (("per_task", per_task), ("turns", turns), ("repeats", repeats)):
        check_integer(name, 1 if count is None else count, 1)
    # The model's own sampling defaults are set aside, so that runs and servers are comparable.
    options = GenerationKeywords(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=0,
        top_p=1.0,
        min_p=0.0,
        repetition_penalty=1.0,
        seed=seed,
        cactus_delta=cactus_delta,
    )
    delta = resolve_options(options, SamplingDefaults()).cactus_delta
    files = DrafterFiles(drafter_state, datastore, draft_model)
    chosen = _choose_drafters(drafters, files, tree_size)
    urls = [base_url(given) for given in against or ()]
    asked = select(read_questions(questions), per_task, turns)

    with contextlib.ExitStack() as stack:
        target = open_model(bundle, backend, threads, context)
        stack.callback(target.backend.close)
        factory, meter = ModelFactory(target, files), MemoryMeter()
        stack.callback(factory.close)
        methods: list[Method] = [
            LocalMethod(name, *c, factory, meter) for name, c in chosen.items()
        ]
        monitor = Monitor(target.backend.gpu_name)
        board = monitor.board
        methods += [
            ServerMethod(number, url, against_model, target.tokenizer, monitor)
            for number, url in enumerate(urls, 1)
        ]
        settings: dict[str, Any] = {
            "model": target.manifest.source.model,
            "weights": target.manifest.weights,
            "weights_sha256": target.manifest.files["weights.bin"].sha256,
            "device": device_name(),
            "l4t": board and board.l4t,
            "power_mode": board and board.power_mode,
            "backend": target.backend.name,
            "hardware": target.backend.hardware,
            "context": target.backend.context,
            "methods": [method.name for method in methods],
            "tree_size": tree_size,
            "question_count": len(asked),
            "questions_sha256": hashlib.sha256(repr(asked).encode()).hexdigest(),
            "max_tokens": max_tokens,
            "repeats": repeats,
            "temperature": temperature,
            "seed": seed,
            "cactus_delta": delta,
            "drafter_state": drafter_state and drafter_state.name,
            "datastore": datastore and datastore.name,
            "draft_model": draft_model and Path(draft_model).name,
            "drafter_files_sha256": [
                *(sha256_of(user_path(path)) for path in (drafter_state, datastore) if path),
                *([open_bundle(draft_model).id] if draft_model else []),
            ],
            "against": ", ".join(urls) or None,
            "against_model": against_model,
        }
        journal = stack.enter_context(contextlib.closing(Journal(output, settings)))
        if journal.answers:
            note(f"Resuming after {len(journal.answers)} of {repeats * len(asked)} questions.")
        costs = factory.row_costs()
        with progress_display() as show:

            def progress(done: int, total: int) -> None:
                if sys.stderr.isatty():
                    show("Questions", done, total)
                else:
                    note(f"Question {done} of {total}")

            Runner(methods, options, journal).run(asked, repeats, progress)
        summary = write_report(output, journal, settings, asked, costs)
    emit("\n".join([*tables.describe(summary), "", tables.markdown_table(summary, "overall")]))
    note(f"The report is in {output / 'report.html'}." if page.can_plot() else page.NO_PLOTS)


def _choose_drafters(
    listed: str | None, files: DrafterFiles, tree_size: str
) -> dict[str, tuple[str, int | None]]:
    """Each method's drafter and rows, by its name. Plain decoding comes first."""
    lacking = {"rest": not files.datastore, "draft-model": not files.draft_model}
    names = [name for name in DRAFTERS if not lacking.get(name)]
    chosen: dict[str, tuple[str, int | None]] = {"none": ("none", 1)}
    for name in names if listed is None else filter(None, map(str.strip, listed.split(","))):
        drafter, has_rows, rows = name.partition("@")
        size = fixed_tree_size(flags.parse_tree_size(rows if has_rows else tree_size))
        chosen.setdefault(name, (drafter, size))
    files.check([drafter for drafter, _ in chosen.values()])
    return chosen
