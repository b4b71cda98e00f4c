import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from edgespec.backends.select import GPU_BACKENDS, choose_builder
from edgespec.cli.flags import BackendFlag, ThreadsFlag, WeightsFlag, check_weights
from edgespec.cli.output import emit, note
from edgespec.errors import BackendError, OptionError
from edgespec.opening import resolve_threads
from edgespec.selftest.report import run_selftest, working_builder
from edgespec.selftest.shapes import SHAPES


def selftest(
    backend: BackendFlag = "auto",
    threads: ThreadsFlag = None,
    shape: Annotated[
        str | None,
        typer.Option(
            metavar="|".join(SHAPES),
            help="Whose sizes to test. Default: qwen3-8b on our GPU kernels, or else smollm2-135m.",
        ),
    ] = None,
    weights: WeightsFlag = "int4",
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="Where the report goes.")
    ] = Path("edgespec-selftest.json"),
    as_json: Annotated[bool, typer.Option("--json", help="Also print the report.")] = False,
) -> None:
    """Check every kernel on random weights, and time steps of 1 to 64 rows."""
    check_weights(weights)
    if shape is not None and shape not in SHAPES:
        raise OptionError(f"There is no shape {shape!r}; choose from {', '.join(SHAPES)}.")
    if output.is_dir() or not os.access(output if output.exists() else output.parent, os.W_OK):
        raise OptionError(f"The report cannot be written to {output}; choose another --output.")
    builder = working_builder(choose_builder(backend, resolve_threads(threads)))
    shape = shape or ("qwen3-8b" if builder.name in GPU_BACKENDS else "smollm2-135m")
    note(f"Testing {builder.target} on the sizes of {shape}.")
    report = run_selftest(builder, shape, weights, lambda check: note(_check_line(check)))

    text = json.dumps(report, indent=1, allow_nan=False)
    output.write_text(text + "\n")
    if as_json:
        emit(text)
    elif report["timing"]:
        emit(_timing_table(report))
    if failed := [check for check in report["checks"] if not check["passed"]]:
        raise BackendError(
            f"{len(failed)} of {len(report['checks'])} checks failed, first {_subject(failed[0])}: "
            f"{failed[0]['problem']}; attach {output} to a bug report."
        )
    if report["timing_problem"]:
        note(f"Nothing was timed, so try a smaller --shape. {report['timing_problem']}")
    note(f"All {len(report['checks'])} checks passed. The report is in {output}.")


def _subject(check: dict[str, Any]) -> str:
    return f"{check['operator']} ({check['weights']}, {check['shape']})"


def _check_line(check: dict[str, Any]) -> str:
    line = f"{'ok    ' if check['passed'] else 'FAILED'} {_subject(check)}"
    if check["error"] is not None:
        line += f": error {check['error']:.1e}, limit {check['limit']:.1e}"
    return f"{line}: {check['problem']}" if check["problem"] else line


def _timing_table(report: dict[str, Any]) -> str:
    timing = report["timing"]
    lines = [
        f"{report['shape']} with random {report['weights']} weights, "
        f"at {timing['context']} tokens of context",
        "rows        ms   cost  greedy ms",
        *(
            "{rows:4} {milliseconds:9.3f} {cost:6.2f} {greedy_milliseconds:10.3f}".format(**step)
            for step in timing["steps"]
        ),
        f"Prefill: {timing['prefill_tokens_per_s']:.0f} tokens/s, or "
        f"{timing['drafter_prefill_tokens_per_s']:.0f} with the head on every row",
    ]
    if timing["bandwidth_share"]:
        lines.append(
            f"One row reads its weights at {timing['bandwidth_share']:.0%} of the measured "
            f"{timing['bandwidth_bytes_per_s'] / 1e9:.0f} GB/s"
        )
    if timing["tuned"]:
        lines.append("These figures are tuned, by `edgespec tune` on a bundle of these sizes")
    elif report["backend"].startswith(GPU_BACKENDS):
        lines.append("These figures are not tuned; run `edgespec tune` on a bundle of these sizes")
    return "\n".join(lines)
