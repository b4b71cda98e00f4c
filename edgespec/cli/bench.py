import sys
from pathlib import Path
from typing import Annotated

import typer

from edgespec.bench.questions import read_questions, select
from edgespec.bundle.head_bundle import HeadBundle
from edgespec.bundle.manifest import SamplingDefaults
from edgespec.bundle.own_head import chosen_head
from edgespec.cli import flags
from edgespec.cli.output import emit, note, progress_display
from edgespec.decoding.options import GenerationKeywords, resolve_options
from edgespec.drafters.select import DRAFTERS, drafters_for
from edgespec.errors import OptionError
from edgespec.load_options import LoadOptions, fixed_tree_size, needed_head
from edgespec.ranges import check_integer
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
    draft_head: flags.DraftHeadFlag = None,
    cactus_delta: flags.CactusFlag = None,
) -> None:
    """Compare drafters with plain decoding, on this machine and your prompts."""
    # Imported here, so that no other command waits for them and for an HTTP client.
    from edgespec.bench import page, tables
    from edgespec.bench.benchmark import Benchmark
    from edgespec.bench.client import base_url

    for name, count in (("per_task", per_task), ("turns", turns), ("repeats", repeats)):
        check_integer(name, 1 if count is None else count, 1)
    if against_model is not None and not against:
        raise OptionError("--against-model names a server's model; add --against URL, or omit it.")
    # The model's own sampling defaults are set aside, so that runs and servers are comparable.
    keywords = GenerationKeywords(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=0,
        top_p=1.0,
        min_p=0.0,
        repetition_penalty=1.0,
        seed=seed,
        cactus_delta=cactus_delta,
    )
    resolve_options(keywords, SamplingDefaults())
    files = {"datastore": datastore, "draft_model": draft_model}
    names = [name for name, kind in DRAFTERS.items() if all(map(files.get, kind.needs))]
    if draft_head or drafters is None:
        draft_head = chosen_head(draft_head, bundle)
    else:
        draft_head = needed_head(bundle, (n.partition("@")[0].strip() for n in drafters.split(",")))
    if draft_head:
        names += drafters_for(HeadBundle(user_path(draft_head)).manifest.design.method)
    chosen = _choose_drafters(names if drafters is None else drafters.split(","), tree_size)
    options = LoadOptions(
        backend=backend,
        threads=threads,
        context=context,
        drafter="none",
        other_drafters=tuple(drafter for drafter, _ in chosen.values()),
        drafter_state=drafter_state,
        datastore=datastore,
        draft_model=draft_model,
        draft_head=draft_head,
        record=False,
    )
    benchmark = Benchmark(
        options=options,
        drafters=chosen,
        tree_size=tree_size,
        servers=[base_url(given) for given in against or ()],
        server_model=against_model,
        questions=select(read_questions(questions), per_task, turns),
        keywords=keywords,
        repeats=repeats,
    )
    with progress_display() as show:

        def progress(done: int, total: int) -> None:
            if sys.stderr.isatty():
                show("Questions", done, total)
            else:
                note(f"Question {done} of {total}")

        summary = benchmark.run(bundle, output, progress)
    emit("\n".join([*tables.describe(summary), "", tables.markdown_table(summary, "overall")]))
    note(f"The report is in {output / 'report.html'}." if page.can_plot() else page.NO_PLOTS)


def _choose_drafters(names: list[str], tree_size: str) -> dict[str, tuple[str, int | None]]:
    """Each method's drafter and rows, by its name. Plain decoding comes first."""
    chosen: dict[str, tuple[str, int | None]] = {"none": ("none", 1)}
    for name in filter(None, map(str.strip, names)):
        drafter, has_rows, rows = name.partition("@")
        size = fixed_tree_size(flags.parse_tree_size(rows if has_rows else tree_size))
        chosen.setdefault(name, (drafter, size))
    return chosen
