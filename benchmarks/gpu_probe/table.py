"""The closing table: each stage's outcome, and the figures beside their targets."""

import operator
import textwrap
from typing import Any

_EMULATOR = "Emulated GPU"
_SIGNS = {"<=": operator.le, ">=": operator.ge}
_REASON_WIDTH = 150


def table(report: dict[str, Any]) -> str:
    stages = report["stages"]
    gpu = _at(stages, "build", "figures", "gpu")
    name = gpu["name"] if gpu else None
    lines = [
        f"{name}, sm_{gpu['capability']}, {gpu['multiprocessors']} SMs" if gpu else "Unknown GPU"
    ]
    if name == _EMULATOR:
        lines.append("This is the emulator, on a CPU. Its times mean nothing.")
    elif report["is_rehearsal"]:
        lines.append("This is a rehearsal at tiny sizes. Its times mean nothing.")
    lines.append("")
    for stage, done in stages.items():
        reason = textwrap.shorten(done["reason"] or "", _REASON_WIDTH)
        lines.append(f"{stage:13} {done['seconds']:4.0f} s  {done['status']:10}  {reason}".rstrip())

    target = _at(stages, "speed", "figures", "target") or {}
    subject = "{model}, int4, {context} tokens of context".format(**target) if target else ""
    is_judged = name not in (None, _EMULATOR) and not report["is_rehearsal"]
    rows = [(subject, "Found", "Target", ""), *_check_rows(stages)]
    rows += [_figure_row(*row, is_judged) for row in _figures(stages)]
    lines += ["", *(f"{a:50} {b:>12}  {c:8}  {d}".rstrip() for a, b, c, d in rows)]
    return "\n".join(lines)


def _check_rows(stages: dict[str, Any]) -> list[tuple[str, str, str, str]]:
    rows = []
    for label, stage, prefix in [
        ("Tensor cores behave as assumed", "instructions", ""),
        ("Kernels match their definitions", "correctness", "Definition"),
        ("Equal bits at any rows, and over replays", "correctness", "Equal bits"),
        ("Equal bits with Qwen3.5, Gemma and LFM2", "families", "Equal bits"),
        ("compute-sanitizer is clean", "tools", "compute-sanitizer"),
    ]:
        checks = [c for c in _at(stages, stage, "checks") or [] if c["name"].startswith(prefix)]
        passed = sum(not check["problem"] for check in checks)
        if passed < len(checks):
            verdict = "FAILED"
        elif not checks:
            verdict = "not run"
        else:
            verdict = "met" if stages[stage]["ran_to_end"] else "unfinished"
        rows.append((label, f"{passed} of {len(checks)}" if checks else "-", "all", verdict))
    return rows


def _figures(stages: dict[str, Any]) -> list[tuple[str, float | None, str, float | None]]:
    """Each has a label, a value, a sign and a bound."""

    def steps(stage: str, *keys: str) -> Any:
        figures = _at(stages, stage, "figures")
        model, context = (_at(figures, "target", key) for key in ("model", "context"))
        return _at(figures, "models", model, "contexts", str(context), *keys)

    def against_torch(rows: str) -> Any:
        figures = _at(stages, "rival", "figures")
        if _at(figures, "torch_device") != "cuda":
            return None
        return _at(figures, "models", figures["model"], "int4_products", rows, "speed_ratio")

    return [
        ("Cost of 16 rows / 1", steps("speed", "rows", "16", "cost"), "<=", 1.2),
        ("Cost of 64 rows / 1", steps("speed", "rows", "64", "cost"), "<=", 1.7),
        ("Speed of int4 products / PyTorch's, 1 row", against_torch("1"), ">=", 1.0),
        ("Speed of int4 products / PyTorch's, 16 rows", against_torch("16"), ">=", 1.2),
        (
            "Share of bandwidth at 1 row, weights and cache",
            steps("speed", "bandwidth_share"),
            ">=",
            0.6,
        ),
        ("Milliseconds of 1 row", steps("speed", "rows", "1", "ms"), "", None),
        (
            "With Orin's launches and SMs: 16 rows / 1",
            steps("as_orin", "rows", "16", "cost"),
            "",
            None,
        ),
        (
            "With Orin's launches and SMs: 64 rows / 1",
            steps("as_orin", "rows", "64", "cost"),
            "",
            None,
        ),
    ]


def _figure_row(
    label: str, value: float | None, sign: str, bound: float | None, is_judged: bool
) -> tuple[str, str, str, str]:
    target = f"{sign} {bound}" if bound else ""
    if value is None:
        return label, "-", target, "not run"
    if not (bound and is_judged):
        return label, f"{value:.2f}", target, ""
    return label, f"{value:.2f}", target, "met" if _SIGNS[sign](value, bound) else "MISSED"


def _at(tree: Any, *keys: str) -> Any:
    """None where a stage did not get so far."""
    for key in keys:
        tree = (tree or {}).get(key)
    return tree
