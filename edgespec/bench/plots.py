"""A summary's plots, as SVG."""

import io
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from edgespec.bench.tables import tasks_of

_LONGEST_SHOWN = 12
# Tasks are named by the user, so a dollar sign is no formula.
_STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "edgespec"}


def all_plots(summary: dict[str, Any]) -> dict[str, bytes]:
    """By title."""
    plots = {}
    for title, draw in [
        ("Decoding speed-up by task", _speed_ups),
        ("Accepted lengths", _accepted_lengths),
        ("Cost of a step by its rows", _row_costs),
    ]:
        with matplotlib.rc_context(_STYLE):
            figure, file = Figure(figsize=(9, 3.4), layout="constrained"), io.BytesIO()
            axes = figure.subplots()
            axes.set_title(title)
            axes.spines[["top", "right"]].set_visible(False)
            draw(axes, summary)
            if axes.get_legend_handles_labels()[0]:
                axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
            figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
        plots[title] = file.getvalue()
    return plots


def _drafted(summary: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    return list(summary["methods"].items())[1:]


def _speed_ups(axes: Any, summary: dict[str, Any]) -> None:
    tasks, methods = tasks_of(summary), _drafted(summary)
    for index, (name, results) in enumerate(methods):
        places = np.arange(len(tasks)) + 0.8 * ((index + 0.5) / len(methods) - 0.5)
        heights = [results[task]["decode_speed_up"] or 0 for task in tasks]
        axes.bar(places, heights, 0.8 / len(methods), label=name)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(tasks)), ["".join(filter(str.isprintable, t))[:24] for t in tasks])
    axes.tick_params(axis="x", labelsize=9)
    axes.set_ylabel("tokens/s over plain decoding's")


def _accepted_lengths(axes: Any, summary: dict[str, Any]) -> None:
    lengths = range(1, _LONGEST_SHOWN + 1)
    for index, (name, results) in enumerate(_drafted(summary)):
        counts = {int(k): n for k, n in results["overall"]["accept_lengths"].items()}
        if total := sum(counts.values()):
            shares = [sum(n for k, n in counts.items() if k >= least) / total for least in lengths]
            axes.plot(lengths, shares, f"C{index}.-", label=name)
    axes.set(xlabel="tokens", ylabel="share of steps with at least so many", xticks=lengths)


def _row_costs(axes: Any, summary: dict[str, Any]) -> None:
    rows = list(map(int, summary["row_costs"]))
    axes.plot(rows, list(summary["row_costs"].values()), "k.-")
    axes.set(xlabel="rows", ylabel="time over one row's", xticks=rows, ylim=(0, None))
