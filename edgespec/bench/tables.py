"""A summary as text: for the terminal, Markdown and the page alike."""

from typing import Any

from edgespec.plural import counted
from edgespec.storage.disk import format_bytes

COLUMNS = (
    "method",
    "tokens/s",
    "speed-up",
    "decode tokens/s",
    "decode speed-up (quartiles)",
    "accepted",
    "first token",
    "peak memory",
    "same as plain",
    "loops",
    "watts",
    "J/token",
    "throttled",
)


def describe(summary: dict[str, Any]) -> list[str]:
    """The device, the settings, and what is missing from the figures."""
    s = summary["settings"]
    sampling = (
        f"temperature {s['temperature']:g}, seed {s['seed']}" if s["temperature"] else "greedy"
    )
    extras = [
        f"; {key} {s[key]}"
        for key in ("drafter_state", "datastore", "draft_model", "draft_head", "against")
        if s.get(key)
    ]
    lines = [
        f"{s['model']} ({s['weights']}) on {s['backend']} ({s['hardware']}), {s['device']}.",
        f"{counted(s['question_count'], 'question')}, {counted(s['repeats'], 'time')}; "
        f"up to {counted(s['max_tokens'], 'new token')}; "
        f"{sampling}; context {s['context']}; tree size {s['tree_size']}{''.join(extras)}.",
    ]
    if s["l4t"] or s["power_mode"]:
        lines.append(f"L4T {s['l4t'] or 'unknown'}, power mode {s['power_mode'] or 'unknown'}.")
    if s["cactus_delta"]:
        lines.append(f"The drafters use Cactus with delta {s['cactus_delta']:g}, which is lossy.")
    lines += [f"Skipped question {k['question_id']}: {k['reason']}." for k in summary["skipped"]]
    return lines + [f"No figures for {name}: {why}." for name, why in summary["failed"].items()]


def tasks_of(summary: dict[str, Any]) -> list[str]:
    return list(next(iter(summary["methods"].values())))


def rows(summary: dict[str, Any], task: str) -> list[list[str]]:
    return [_row(name, tasks[task]) for name, tasks in summary["methods"].items()]


def markdown_table(summary: dict[str, Any], task: str) -> str:
    table = [list(COLUMNS), *rows(summary, task)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    padded = ([cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in table)
    return "\n".join(f"| {' | '.join(row)} |" for row in padded)


def markdown(summary: dict[str, Any]) -> str:
    parts = ["# edgespec bench", *describe(summary)]
    for task in tasks_of(summary):
        parts += [f"## {' '.join(task.split())}", markdown_table(summary, task)]
    return "\n\n".join(parts) + "\n"


def _row(name: str, f: dict[str, Any]) -> list[str]:
    def shown(key: str, pattern: str, otherwise: str = "-") -> str:
        return otherwise if f[key] is None else pattern.format(f[key])

    return [
        name,
        shown("tokens_per_s", "{:.1f}"),
        shown("speed_up", "{:.2f}") + shown("speed_up_std", " ± {:.2f}", ""),
        shown("decode_tokens_per_s", "{:.1f}"),
        shown("decode_speed_up", "{:.2f}")
        + shown("decode_speed_up_quartiles", " ({0[0]:.2f} to {0[2]:.2f})", ""),
        shown("mean_accepted", "{:.2f}"),
        shown("ttft_s", "{:.2f} s"),
        format_bytes(f["peak_memory_bytes"]) if f["peak_memory_bytes"] else "-",
        f"{f['identical_answers']} of {f['answers']}",
        shown("looping_share", "{:.0%}"),
        shown("watts", "{:.1f}"),
        shown("joules_per_token", "{:.3f}"),
        shown("throttled_share", "{:.0%}"),
    ]
