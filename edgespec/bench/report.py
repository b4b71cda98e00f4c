"""The files of a finished run."""

import dataclasses
import json
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from edgespec.bench import journal as journals
from edgespec.bench.journal import Journal
from edgespec.bench.metrics import Runs, figures
from edgespec.bench.page import html_page
from edgespec.bench.questions import Question
from edgespec.bench.tables import markdown
from edgespec.errors import DataError
from edgespec.storage.atomic import replacing_file


def write_report(
    folder: Path,
    journal: Journal,
    settings: dict[str, Any],
    questions: Sequence[Question],
    row_costs: dict[int, float],
) -> dict[str, Any]:
    """Returns the summary."""
    asked = [q for q in questions if q.question_id not in journal.skipped]
    if not asked:
        raise DataError("Every question was skipped; shorten them, or raise --context.")
    names = [name for name in settings["methods"] if name not in journal.failed]
    tasks = {"overall": asked} | {q.task: [p for p in asked if p.task == q.task] for q in asked}

    def runs(name: str, some: Sequence[Question]) -> Runs:
        repeats = range(settings["repeats"])
        return [[journal.answers[repeat, q.question_id][name] for q in some] for repeat in repeats]

    results: dict[str, dict[str, Any]] = {name: {} for name in names}
    for task, some in tasks.items():
        by_method = {name: runs(name, some) for name in names}
        for name, own in by_method.items():
            results[name][task] = dataclasses.asdict(figures(own, by_method[names[0]]))
    summary = {
        "format": journals.FORMAT,
        "format_version": journals.FORMAT_VERSION,
        "settings": settings,
        "methods": results,
        "row_costs": row_costs,
        "skipped": [{"question_id": n, "reason": why} for n, why in journal.skipped.items()],
        "failed": journal.failed,
    }
    by_id = sorted(asked, key=lambda question: question.question_id)
    texts = {
        f"{name}.jsonl": "".join(_answer_line(journal, settings, name, q) for q in by_id)
        for name in names
    }
    texts["summary.json"] = json.dumps(summary, indent=1) + "\n"
    texts["report.md"] = markdown(summary)
    texts["report.html"] = html_page(
        summary, [(q, journal.answers[0, q.question_id]) for q in by_id]
    )
    for name, text in texts.items():
        with replacing_file(folder / name) as file:
            file.write(text.encode())
    return summary


def _answer_line(journal: Journal, settings: dict[str, Any], name: str, question: Question) -> str:
    """In Spec-Bench's format, with a choice per repeat."""
    choices = []
    for repeat in range(settings["repeats"]):
        turns = journal.answers[repeat, question.question_id][name]
        choices.append(
            {
                "index": repeat,
                "turns": [turn.text for turn in turns],
                "decoding_steps": [len(turn.accept_lengths) for turn in turns],
                "new_tokens": [turn.new_tokens for turn in turns],
                "wall_time": [turn.wall_time for turn in turns],
                "accept_lengths": [length for turn in turns for length in turn.accept_lengths],
            }
        )
    line = {
        "question_id": question.question_id,
        "category": question.category,
        "answer_id": uuid.uuid4().hex,
        "model_id": f"{settings['model']}-{name}",
        "choices": choices,
        "tstamp": journal.times[question.question_id],
    }
    return json.dumps(line) + "\n"
